// Attention in one pass over the keys, with a softmax that is corrected as larger scores turn up.
// `codegen/attention.py` defines the operands, and which keys a query sees.
//
// The queries of all the heads that share their keys are the ROWS of one problem, by query and then
// by head. A warp takes 16 rows, and lane (g, t) holds parts of rows g and g + 8. A work group
// walks the keys and values in tiles, fetching the next into local memory as it works on one.
//
// With few rows, SLICES warps share out a tile's keys, and SPLITS work groups share out the tiles.
// Each of these PARTS then leaves its sums, peak and total for `attention_merge.cl`.
#define ROWS (SHARE * QUERIES)
#define ITEMS (WARPS_DOWN * SLICES * 32)
#define TILE_ROWS (WARPS_DOWN * 16)
#define TILES_DOWN ((ROWS + TILE_ROWS - 1) / TILE_ROWS)
#define TILE_KEYS (SLICES * WARP_KEYS)
#define PER_WORD (1 + HALVES)

// A line of a tile is an odd number of quads, so that eight lines cover the banks.
#define KEY_PITCH (KEY_QUADS + 1)
#define VALUE_PITCH (VALUE_QUADS + 1)
#define STAGE_QUADS (TILE_KEYS * (KEY_PITCH + VALUE_PITCH))
local uint4 *stages = (local uint4 *)local_memory, *exchange = stages + 2 * STAGE_QUADS;

const uint item = get_local_id(0), g = item % 32 / 4, t = item % 4;
const uint slice = item / 32 / WARPS_DOWN, split = group0 % SPLITS;
// Causal tiles have more to do the later they are, so those start first.
const uint first_row = (TILES_DOWN - 1 - group0 / (SPLITS * BATCH * GROUPS)) * TILE_ROWS;
const uint group = group0 / SPLITS % GROUPS, batch = group0 / (SPLITS * GROUPS) % BATCH;

#define ROW(r) (first_row + item / 32 % WARPS_DOWN * 16 + g + (r) * 8)
#define HEAD(r) (group * SHARE + min(ROW(r), ROWS - 1u) % SHARE)
#define PLACE(r) (min(ROW(r), ROWS - 1u) / SHARE)

// The tile's queries together see the keys up to `end`, and each of them the `common` ones.
const uint first_query = first_row / SHARE;
const uint last_query = min(first_row + TILE_ROWS - 1, ROWS - 1u) / SHARE;
const int first_key = FIRST_KEY(first_query) + split * TILE_KEYS, end = END_KEY(last_query);
const int2 common = (int2)(FIRST_KEY(last_query), END_KEY(first_query));
const int2 seen[2] = {(int2)(FIRST_KEY(PLACE(0)), END_KEY(PLACE(0))),
                      (int2)(FIRST_KEY(PLACE(1)), END_KEY(PLACE(1)))};

// Zeros stand for all that lies beyond the keys, or beyond the end of a line.
#if WHOLE_QUADS
#define FETCH_QUAD(to, from, key, k, size) \
    COPY_QUAD(1, to, (global const uint *)&from(group, key, k), (key) < end && (k) < size);
#else
#define FETCH_QUAD(to, from, key, k, size)  \
    for (int e = 0; e < 4 * PER_WORD; e++) \
        ((local ELEMENT *)(to))[e] = (key) < end && (k) + e < size ? from(group, key, (k) + e) : 0;
#endif
#define FETCH_LINES(to, from, start, quads, size)                                            \
    UNROLL for (uint pass = 0; pass < TILE_KEYS * quads; pass += ITEMS) {                    \
        const int line = (pass + item) / quads, quad = (pass + item) % quads;                \
        const int k = quad * 4 * PER_WORD;                                                   \
        if (TILE_KEYS * quads % ITEMS == 0 || line < TILE_KEYS)                              \
            FETCH_QUAD(to + line * (quads + 1) + quad, from, start + line, k, size)          \
    }
#define FETCH(stage, start)                                                                  \
    if (start < end) {                                                                       \
        FETCH_LINES(stages + (stage) * STAGE_QUADS, KEY, start, KEY_QUADS, DEPTH)            \
        FETCH_LINES(stages + (stage) * STAGE_QUADS + TILE_KEYS * KEY_PITCH, VALUE, start,    \
                    VALUE_QUADS, WIDTH)                                                      \
    }                                                                                        \
    END_OF_STAGE;
FETCH(0, first_key)

#define TERM(r, k) (ELEMENT)((k) < DEPTH ? QUERY(HEAD(r), PLACE(r), k) : 0)
#if !HALVES
#define QUERY_WORD(r, word) as_uint(TERM(r, word))
#elif WHOLE_QUADS
#define QUERY_WORD(r, word) \
    ((word) * 2 < DEPTH ? *(global const uint *)&QUERY(HEAD(r), PLACE(r), (word) * 2) : 0)
#else
#define QUERY_WORD(r, word) as_uint((ushort2)(TERM(r, (word) * 2), TERM(r, (word) * 2 + 1)))
#endif
uint4 own_queries[KEY_QUADS / 2];
UNROLL for (int k = 0; k < KEY_QUADS / 2; k++)
    own_queries[k] = (uint4)(QUERY_WORD(0, k * 8 + t), QUERY_WORD(1, k * 8 + t),
                         QUERY_WORD(0, k * 8 + t + 4), QUERY_WORD(1, k * 8 + t + 4));

// Scores and sums are blocks of eight columns: two of row g, then the same two of row g + 8.
#define KEY_BLOCKS (WARP_KEYS / 8)
#define VALUE_BLOCKS (VALUE_QUADS * PER_WORD / 2)
#define MULTIPLY_ADD(a, b, c) c = multiply_in_warp(a, b, c, HALVES, exchange)
#define POOL_ROWS(both, OPERATION)                                                           \
    WARP_UNROLL for (uint bit = 1; bit <= 2; bit++) {                                        \
        const float upper = from_other_lane(both.x, bit, exchange);                          \
        both = OPERATION(both, (float2)(upper, from_other_lane(both.y, bit, exchange)));     \
    }
float4 sums[VALUE_BLOCKS];
UNROLL for (int n = 0; n < VALUE_BLOCKS; n++) sums[n] = 0;
float2 peak = -INFINITY, total = 0;

uint stage = 0;
_Pragma("unroll 1") for (int tile = first_key; tile < end; tile += SPLITS * TILE_KEYS) {
    AWAIT_ALL_STAGES_BUT(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    local const uint4 *key_tile = stages + stage * STAGE_QUADS + slice * WARP_KEYS * KEY_PITCH;
    local const uint4 *value_tile =
        stages + stage * STAGE_QUADS + TILE_KEYS * KEY_PITCH + slice * WARP_KEYS * VALUE_PITCH;
    stage ^= 1;
    FETCH(stage, tile + SPLITS * TILE_KEYS)
    if (WARPS_ARE_FREE && ROW(0) - g >= ROWS) continue;

    float4 scores[KEY_BLOCKS];
    UNROLL for (int n = 0; n < KEY_BLOCKS; n++) scores[n] = 0;
    WARP_UNROLL for (int k = 0; k < KEY_QUADS / 2; k++)
        WARP_UNROLL for (int n = 0; n < KEY_BLOCKS; n += 2) {
            const uint4 b =
                load_matrices(key_tile + n * 8 * KEY_PITCH + k * 2, KEY_PITCH, 1, 8 * KEY_PITCH);
            MULTIPLY_ADD(own_queries[k], b.lo, scores[n]);
            MULTIPLY_ADD(own_queries[k], b.hi, scores[n + 1]);
        }

#define OWN_KEY(n, e) (int)(tile + slice * WARP_KEYS + (n) * 8 + t * 2 + (e))
#define EACH_SCORE(F) UNROLL for (int n = 0; n < KEY_BLOCKS; n++) scores[n] = (float4)( \
    F(scores[n].x, 0, OWN_KEY(n, 0)), F(scores[n].y, 0, OWN_KEY(n, 1)),                 \
    F(scores[n].z, 1, OWN_KEY(n, 0)), F(scores[n].w, 1, OWN_KEY(n, 1)));
#define SCORE(sum, r, key) MASKED((sum) * (SCALE * UNIT), HEAD(r), PLACE(r), min(key, KEYS - 1))
#define IF_SEEN(score, r, key) ((key) >= seen[r].x && (key) < seen[r].y ? (score) : -INFINITY)
    EACH_SCORE(SCORE)
    if (tile < common.x || tile + TILE_KEYS > common.y) {
        EACH_SCORE(IF_SEEN)
    }

    float2 highest = peak;
    UNROLL for (int n = 0; n < KEY_BLOCKS; n++)
        highest = fmax(highest, fmax(scores[n].even, scores[n].odd));
    POOL_ROWS(highest, fmax)
    const float2 decay = (float2)(POWER(peak.x, highest.x), POWER(peak.y, highest.y));
#define WEIGHT(score, r, key) POWER(score, (r) ? highest.y : highest.x)
    EACH_SCORE(WEIGHT)
    peak = highest;
    total *= decay;
    UNROLL for (int n = 0; n < KEY_BLOCKS; n++) total += scores[n].even + scores[n].odd;
    UNROLL for (int n = 0; n < VALUE_BLOCKS; n++) sums[n] *= decay.xxyy;

#if HALVES
#define COLUMN(n, e) ((n) * 8 + t * 2 + (e))
    WARP_UNROLL for (int k = 0; k < KEY_BLOCKS; k += 2) {
        const float4 early = scores[k], late = scores[k + 1];
        const uint4 a = (uint4)(pair_bits(early.x, early.y), pair_bits(early.z, early.w),
                                pair_bits(late.x, late.y), pair_bits(late.z, late.w));
        local const uint4 *lines = value_tile + k * 8 * VALUE_PITCH;
        WARP_UNROLL for (int n = 0; n < VALUE_BLOCKS; n += 2) {
            const uint4 b = load_transposed(lines + n, VALUE_PITCH, 8 * VALUE_PITCH, 1);
            MULTIPLY_ADD(a, b.lo, sums[n]);
            MULTIPLY_ADD(a, b.hi, sums[n + 1]);
        }
    }
#else
    // Keys and columns are numbered so that the weights stay in their lanes, and values are quads.
#define COLUMN(n, e) ((n) / 4 * 32 + t * 8 + (e) * 4 + (n) % 4)
    WARP_UNROLL for (int k = 0; k < KEY_BLOCKS; k++)
        WARP_UNROLL for (int n = 0; n < VALUE_BLOCKS; n += 4) {
            local const uint4 *line = value_tile + (k * 8 + t * 2) * VALUE_PITCH + n * 2 + g;
            const uint4 a = as_uint4(scores[k].xzyw), even = line[0], odd = line[VALUE_PITCH];
            MULTIPLY_ADD(a, (uint2)(even.x, odd.x), sums[n]);
            MULTIPLY_ADD(a, (uint2)(even.y, odd.y), sums[n + 1]);
            MULTIPLY_ADD(a, (uint2)(even.z, odd.z), sums[n + 2]);
            MULTIPLY_ADD(a, (uint2)(even.w, odd.w), sums[n + 3]);
        }
#endif
}
#define PLUS(a, b) ((a) + (b))
POOL_ROWS(total, PLUS)

UNROLL for (int r = 0; r < 2; r++) {
    if (ROW(r) >= ROWS) continue;
    const float own_total = r ? total.y : total.x;
#if PARTS > 1
    const uint row = (batch * HEADS + HEAD(r)) * QUERIES + PLACE(r);
    global float *part = parts + (row * PARTS + split * SLICES + slice) * (WIDTH + 2);
    if (t == 0) part[WIDTH] = r ? peak.y : peak.x, part[WIDTH + 1] = own_total;
#define STORE(column, sum) part[column] = sum
#else
    const float inverse = own_total == 0 ? 0 : 1 / own_total;
#define STORE(column, sum) Y(HEAD(r), PLACE(r), column) = STORED((sum) * inverse)
#endif
    UNROLL for (int n = 0; n < VALUE_BLOCKS; n++) {
        const float2 pair = r ? sums[n].hi : sums[n].lo;
#if PARTS == 1 && HALVES && WHOLE_QUADS
        if (COLUMN(n, 0) < WIDTH)
            *(global uint *)&Y(HEAD(r), PLACE(r), COLUMN(n, 0)) =
                pair_bits(pair.x * inverse, pair.y * inverse);
#else
        if (COLUMN(n, 0) < WIDTH) STORE(COLUMN(n, 0), pair.x);
        if (COLUMN(n, 1) < WIDTH) STORE(COLUMN(n, 1), pair.y);
#endif
    }
}
