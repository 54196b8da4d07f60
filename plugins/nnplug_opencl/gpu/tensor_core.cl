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
#define WEIGHTS(pair, lane) as_uint4((right + (lane))[j * 128 + (pair) * 64 + columns * 32])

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
    c = WARP_PRODUCT(EACH_OF_4(A, WEIGHTS(pair, lane)), EACH_OF_2(B, TERMS(own[i], pair)), c);
#else
// Each lane reads for itself what the others would have brought.
#define ADD_TWO(a, b, sum) ADD_PRODUCTS((a).y, (b).y, ADD_PRODUCTS((a).x, (b).x, sum))
#define ADD_PAIR(c, pair, A, B)                                                        \
    _Pragma("unroll 1") for (int t = 0; t < 4; t++) {                                  \
        const uint4 a = EACH_OF_4(A, WEIGHTS(pair, lane / 4 * 4 + t));                 \
        const uint2 even = EACH_OF_2(B, TERMS(left[ITEM_ROW(2 * i) * 4 + t], pair));   \
        const uint2 odd = EACH_OF_2(B, TERMS(left[ITEM_ROW(2 * i + 1) * 4 + t], pair)); \
        c = (float4)(ADD_TWO(a.xz, even, c.x), ADD_TWO(a.xz, odd, c.y),                \
                     ADD_TWO(a.yw, even, c.z), ADD_TWO(a.yw, odd, c.w));               \
    }
#endif

#if COMPENSATED
// Two more products bring back the bits that TF32 drops. Tensor cores truncate their sums, so each
// slab's starts from zero. The corrections are a NaN only where the main product is not finite,
// and fmax keeps that from hiding an infinity.
#define TURNS 1
#define ADD_TURN(c) {                                                    \
    float4 part = 0;                                                     \
    ADD_PAIR(part, 0, WHOLE, REMAINDER) ADD_PAIR(part, 0, REMAINDER, WHOLE) \
    ADD_PAIR(part, 1, WHOLE, REMAINDER) ADD_PAIR(part, 1, REMAINDER, WHOLE) \
    part = fmax(part, -FLT_MAX);                                         \
    ADD_PAIR(part, 0, WHOLE, WHOLE) ADD_PAIR(part, 1, WHOLE, WHOLE)      \
    c += part;                                                           \
}
#elif HALVES
#define TURNS 2
#define ADD_TURN(c) ADD_PAIR(c, pair, WHOLE, WHOLE)
#else
#define TURNS 2
#define ADD_TURN(c) ADD_PAIR(c, pair, WHOLE, ROUNDED)
#endif

#define MULTIPLY_SLAB                                                                \
    QUAD own[ITEM_ROWS / 2];                                                         \
    UNROLL for (int i = 0; i < ITEM_ROWS / 2; i++) own[i] = (left + lane)[i * 32];   \
    UNROLL for (int pair = 0; pair < TURNS; pair++)                                  \
        UNROLL for (int j = 0; j < ITEM_QUADS; j++)                                  \
            UNROLL for (int columns = 0; columns < 2; columns++)                     \
                UNROLL for (int i = 0; i < ITEM_ROWS / 2; i++) {                     \
                    const float4 even = sums[2 * i][j], odd = sums[2 * i + 1][j];    \
                    float4 c = columns ? (float4)(even.z, odd.z, even.w, odd.w)      \
                                       : (float4)(even.x, odd.x, even.y, odd.y);     \
                    ADD_TURN(c)                                                      \
                    if (columns) sums[2 * i][j].hi = c.even, sums[2 * i + 1][j].hi = c.odd; \
                    else sums[2 * i][j].lo = c.even, sums[2 * i + 1][j].lo = c.odd;  \
                }

