// The heart of product.cl for tensor cores. A word is two HALVES, or a float. That is rounded to
// TF32, unless the product is COMPENSATED.
//
// The product is taken transposed, with the weights as the warp product's `a`, since they can be
// packed to suit it. Terms and columns are numbered so that every operand is one 128-bit read: lane
// (g, t) brings words 4t to 4t + 3 of row g, two at a time, and ends with columns 4g to 4g + 3 of
// rows 2t and 2t + 1. A panel is [2 pairs of words][2 pairs of columns][32 lanes].
#define ITEM_ROW(i) ((i) / 2 * 8 + lane % 4 * 2 + (i) % 2)
#define ITEM_QUAD (lane / 4)
#define PANEL_TERM(word) ((word) / 4 % 4 * 4 + (word) / 256 % 2 * 2 + (word) / 2 % 2)
#define PANEL_COLUMN(word) ((word) / 16 % 8 * 4 + (word) / 128 % 2 * 2 + (word) % 2)

#define TERMS(quad, pair) ((pair) ? as_uint4(quad).hi : as_uint4(quad).lo)
#define PANEL_QUAD(pair) (j * 128 + (pair) * 64 + columns * 32)
#define WEIGHTS(pair, lane) as_uint4((right + (lane))[PANEL_QUAD(pair)])

// Weights that are read directly are held in registers. Each is replaced by the next step's as soon
// as it has been used.
#if DIRECT
#define HELD(pair) held[turn][j][pair][columns]
#define HOLD(wanted, from, pair) \
    HELD(pair) = reload(wanted, (global const uint4 *)(from) + lane + PANEL_QUAD(pair), HELD(pair));
#define HOLD_FIRST_WEIGHTS                                                 \
    uint4 held[TURNS][ITEM_QUADS][2][2] = {0};                             \
    UNROLL for (int turn = 0; turn < TURNS; turn++)                        \
        UNROLL for (int n = 0; n < ITEM_QUADS * 4; n++) {                  \
            const int j = n / 4, columns = n % 2;                          \
            HOLD(true, own_weights + PANEL_AT(turn), n / 2 % 2)            \
        }
#define HOLD_NEXT(pair) HOLD(step + 1 < STEPS, right + RIGHT_QUADS, pair)
#else
#define HELD(pair) WEIGHTS(pair, lane)
#define HOLD_NEXT(pair)
#endif

// Each of these makes a warp product's operand from a word.
#define WHOLE(word) (word)
#define ROUNDED(word) round_to_tf32(as_float(word))
#define REMAINDER(word) remainder_bits(word)
#define EACH_OF_2(F, words) (uint2)(F((words).x), F((words).y))
#define EACH_OF_4(F, words) (uint4)(EACH_OF_2(F, (words).lo), EACH_OF_2(F, (words).hi))

#if HALVES
#define WARP_PRODUCT half_warp_product
#define ADD_PRODUCTS add_half_products
#else
#define WARP_PRODUCT tf32_warp_product
#define ADD_PRODUCTS(a, b, sum) (as_float((a) & TF32_BITS) * as_float((b) & TF32_BITS) + (sum))
#endif

#if PTX_LEVEL >= 80
#define ADD_PAIR(c, pair, A, B) \
    c = WARP_PRODUCT(EACH_OF_4(A, HELD(pair)), EACH_OF_2(B, TERMS(own[i], pair)), c);
#else
// Each lane reads for itself what the others would have brought.
#define ADD_TWO(a, b, sum) ADD_PRODUCTS((a).y, (b).y, ADD_PRODUCTS((a).x, (b).x, sum))
#define ADD_PAIR(c, pair, A, B)                                                        \
    _Pragma("unroll 1") for (int t = 0; t < 4; t++) {                                  \
        const uint4 a = EACH_OF_4(A, WEIGHTS(pair, lane / 4 * 4 + t));                 \
        const uint2 even = EACH_OF_2(B, TERMS(LEFT_LINE(ITEM_ROW(2 * i))[t], pair));   \
        const uint2 odd = EACH_OF_2(B, TERMS(LEFT_LINE(ITEM_ROW(2 * i + 1))[t], pair)); \
        c = (float4)(ADD_TWO(a.xz, even, c.x), ADD_TWO(a.xz, odd, c.y),                \
                     ADD_TWO(a.yw, even, c.z), ADD_TWO(a.yw, odd, c.w));               \
    }
#endif

#if COMPENSATED
// Two more products bring back the bits that TF32 drops. Tensor cores truncate their sums, so each
// slab's starts from zero. The corrections are a NaN only where the main product is not finite,
// and fmax keeps that from hiding an infinity.
#define PAIRS_AT_ONCE 2
#define ADD_PAIRS(c) {                                                   \
    float4 part = 0;                                                     \
    ADD_PAIR(part, 0, WHOLE, REMAINDER) ADD_PAIR(part, 0, REMAINDER, WHOLE) \
    ADD_PAIR(part, 1, WHOLE, REMAINDER) ADD_PAIR(part, 1, REMAINDER, WHOLE) \
    part = fmax(part, -FLT_MAX);                                         \
    ADD_PAIR(part, 0, WHOLE, WHOLE) ADD_PAIR(part, 1, WHOLE, WHOLE)      \
    c += part;                                                           \
}
#elif HALVES
#define PAIRS_AT_ONCE 1
#define ADD_PAIRS(c) ADD_PAIR(c, pair, WHOLE, WHOLE)
#else
#define PAIRS_AT_ONCE 1
#define ADD_PAIRS(c) ADD_PAIR(c, pair, WHOLE, ROUNDED)
#endif

#define MULTIPLY_SLAB                                                                       \
    QUAD own[ITEM_ROWS / 2];                                                                \
    UNROLL for (int i = 0; i < ITEM_ROWS / 2; i++)                                          \
        own[i] = (LEFT_LINE(lane / 4) + lane % 4)[i * 8 * PITCH];                           \
    UNROLL for (int pair = 0; pair < 2; pair += PAIRS_AT_ONCE)                              \
        UNROLL for (int n = 0; n < ITEM_QUADS * 2; n++) {                                   \
            const int j = n / 2, columns = n % 2;                                           \
            UNROLL for (int i = 0; i < ITEM_ROWS / 2; i++) {                                \
                float4 *even = &sums[2 * i][j], *odd = &sums[2 * i + 1][j];                 \
                const float4 rows = columns ? (float4)((*even).hi, (*odd).hi)               \
                                            : (float4)((*even).lo, (*odd).lo);              \
                float4 c = rows.xzyw;                                                       \
                ADD_PAIRS(c)                                                                \
                if (columns) (*even).hi = c.even, (*odd).hi = c.odd;                        \
                else (*even).lo = c.even, (*odd).lo = c.odd;                                \
            }                                                                               \
            UNROLL for (int used = 0; used < PAIRS_AT_ONCE; used++) { HOLD_NEXT(pair + used) } \
        }

