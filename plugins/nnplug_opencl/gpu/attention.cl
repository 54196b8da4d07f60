// Attention in one pass over the keys, with a softmax that is corrected as larger scores turn up.
// `codegen/attention.py` defines the operands, and which keys a query sees.
//
// The queries of all the heads that share their keys are the ROWS of one problem, by query and then
// by head. A warp takes BLOCKS of 16 rows, and lane (g, t) holds parts of their rows g and g + 8.
// A work group walks the keys and values in tiles, fetching the next as it works on one.
//
// With few rows, SLICES warps share out a tile's keys, and SPLITS work groups share out the tiles.
// Each of these PARTS then leaves its sums, peak and total for `attention_merge.cl`.
#define ROWS (SHARE * QUERIES)
#define ITEMS (WARPS_DOWN * SLICES * 32)
#define TILE_ROWS (WARPS_DOWN * BLOCKS * 16)
#define TILES_DOWN ((ROWS + TILE_ROWS - 1) / TILE_ROWS)
#define TILE_KEYS (SLICES * WARP_KEYS)
#define PER_WORD (1 + HALVES)
#define EACH_BLOCK UNROLL for (int b = 0; b < BLOCKS; b++)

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

#define ROW(r) (first_row + item / 32 % WARPS_DOWN * BLOCKS * 16 + g + (r) * 8)
#define HEAD(r) (group * SHARE + min(ROW(r), ROWS - 1u) % SHARE)
#define PLACE(r) (min(ROW(r), ROWS - 1u) / SHARE)

// The tile's queries together see the keys up to `end`, and each of them the `common` ones.
const uint first_query = first_row / SHARE;
const uint last_query = min(first_row + TILE_ROWS - 1, ROWS - 1u) / SHARE;
const int first_key = FIRST_KEY(first_query) + split * TILE_KEYS, end = END_KEY(last_query);
const int2 common = (int2)(FIRST_KEY(last_query), END_KEY(first_query));
int2 seen[2 * BLOCKS];
UNROLL for (int r = 0; r < 2 * BLOCKS; r++)
    seen[r] = (int2)(FIRST_KEY(PLACE(r)), END_KEY(PLACE(r)));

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
#define OF_BOTH_ROWS(word) QUERY_WORD(2 * b, word), QUERY_WORD(2 * b + 1, word)
uint4 own_queries[BLOCKS][KEY_QUADS / 2];
EACH_BLOCK UNROLL for (int k = 0; k < KEY_QUADS / 2; k++)
    own_queries[b][k] = (uint4)(OF_BOTH_ROWS(k * 8 + t), OF_BOTH_ROWS(k * 8 + t + 4));

// Scores and sums come in octets of columns: two of row g, then the same two of row g + 8.
#define KEY_OCTETS (WARP_KEYS / 8)
#define VALUE_OCTETS (VALUE_QUADS * PER_WORD / 2)
#define MULTIPLY_ADD(left, right, c)             \
    WARP_UNROLL for (int b = 0; b < BLOCKS; b++) \
        c = multiply_in_warp(left, right, c, HALVES, exchange)
#define POOL_ROWS(both, OPERATION)                                                           \
    WARP_UNROLL for (uint bit = 1; bit <= 2; bit++) {                                        \
        const float upper = from_other_lane(both.x, bit, exchange);                          \
        both = OPERATION(both, (float2)(upper, from_other_lane(both.y, bit, exchange)));     \
    }
float4 sums[BLOCKS][VALUE_OCTETS];
float2 peak[BLOCKS], total[BLOCKS];
EACH_BLOCK {
    UNROLL for (int n = 0; n < VALUE_OCTETS; n++) sums[b][n] = 0;
    peak[b] = -INFINITY, total[b] = 0;
}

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

    float4 scores[BLOCKS][KEY_OCTETS];
    EACH_BLOCK UNROLL for (int n = 0; n < KEY_OCTETS; n++) scores[b][n] = 0;
    WARP_UNROLL for (int k = 0; k < KEY_QUADS / 2; k++)
        WARP_UNROLL for (int n = 0; n < KEY_OCTETS; n += 2) {
            const uint4 both =
                load_matrices(key_tile + n * 8 * KEY_PITCH + k * 2, KEY_PITCH, 1, 8 * KEY_PITCH);
            MULTIPLY_ADD(own_queries[b][k], both.lo, scores[b][n]);
            MULTIPLY_ADD(own_queries[b][k], both.hi, scores[b][n + 1]);
        }

#define OWN_KEY(e) (int)(tile + slice * WARP_KEYS + n * 8 + t * 2 + (e))
#define EACH_SCORE(F) UNROLL for (int n = 0; n < KEY_OCTETS; n++) scores[b][n] = (float4)( \
    F(scores[b][n].x, 2 * b, OWN_KEY(0)), F(scores[b][n].y, 2 * b, OWN_KEY(1)),            \
    F(scores[b][n].z, 2 * b + 1, OWN_KEY(0)), F(scores[b][n].w, 2 * b + 1, OWN_KEY(1)));
#define SCORE(sum, r, key) MASKED((sum) * (SCALE * UNIT), HEAD(r), PLACE(r), min(key, KEYS - 1))
#define IF_SEEN(score, r, key) ((key) >= seen[r].x && (key) < seen[r].y ? (score) : -INFINITY)
#define WEIGHT(score, r, key) POWER(score, (r) % 2 ? highest.y : highest.x)
    EACH_BLOCK EACH_SCORE(SCORE)
    if (tile < common.x || tile + TILE_KEYS > common.y) {
        EACH_BLOCK EACH_SCORE(IF_SEEN)
    }
    EACH_BLOCK {
        float2 highest = peak[b];
        UNROLL for (int n = 0; n < KEY_OCTETS; n++)
            highest = fmax(highest, fmax(scores[b][n].even, scores[b][n].odd));
        POOL_ROWS(highest, fmax)
        const float2 decay = (float2)(POWER(peak[b].x, highest.x), POWER(peak[b].y, highest.y));
        EACH_SCORE(WEIGHT)
        peak[b] = highest;
        total[b] *= decay;
        UNROLL for (int n = 0; n < KEY_OCTETS; n++)
            total[b] += scores[b][n].even + scores[b][n].odd;
        UNROLL for (int n = 0; n < VALUE_OCTETS; n++) sums[b][n] *= decay.xxyy;
    }

#if HALVES
#define COLUMN(n, e) ((n) * 8 + t * 2 + (e))
#define IN_PAIRS(quad) pair_bits((quad).x, (quad).y), pair_bits((quad).z, (quad).w)
    WARP_UNROLL for (int k = 0; k < KEY_OCTETS; k += 2) {
        uint4 weights[BLOCKS];
        EACH_BLOCK weights[b] = (uint4)(IN_PAIRS(scores[b][k]), IN_PAIRS(scores[b][k + 1]));
        local const uint4 *lines = value_tile + k * 8 * VALUE_PITCH;
        WARP_UNROLL for (int n = 0; n < VALUE_OCTETS; n += 2) {
            const uint4 both = load_transposed(lines + n, VALUE_PITCH, 8 * VALUE_PITCH, 1);
            MULTIPLY_ADD(weights[b], both.lo, sums[b][n]);
            MULTIPLY_ADD(weights[b], both.hi, sums[b][n + 1]);
        }
    }
#else
    // Keys and columns are numbered so that the weights stay in their lanes, and values are quads.
#define COLUMN(n, e) ((n) / 4 * 32 + t * 8 + (e) * 4 + (n) % 4)
    WARP_UNROLL for (int k = 0; k < KEY_OCTETS; k++)
        WARP_UNROLL for (int n = 0; n < VALUE_OCTETS; n += 4) {
            local const uint4 *line = value_tile + (k * 8 + t * 2) * VALUE_PITCH + n * 2 + g;
            const uint4 even = line[0], odd = line[VALUE_PITCH];
            MULTIPLY_ADD(as_uint4(scores[b][k].xzyw), (uint2)(even.x, odd.x), sums[b][n]);
            MULTIPLY_ADD(as_uint4(scores[b][k].xzyw), (uint2)(even.y, odd.y), sums[b][n + 1]);
            MULTIPLY_ADD(as_uint4(scores[b][k].xzyw), (uint2)(even.z, odd.z), sums[b][n + 2]);
            MULTIPLY_ADD(as_uint4(scores[b][k].xzyw), (uint2)(even.w, odd.w), sums[b][n + 3]);
        }
#endif
}
#define PLUS(a, b) ((a) + (b))
EACH_BLOCK POOL_ROWS(total[b], PLUS)

UNROLL for (int r = 0; r < 2 * BLOCKS; r++) {
    if (ROW(r) >= ROWS) continue;
    const float own_total = r % 2 ? total[r / 2].y : total[r / 2].x;
#if PARTS > 1
    const uint row = (batch * HEADS + HEAD(r)) * QUERIES + PLACE(r);
    global float *part = parts + (row * PARTS + split * SLICES + slice) * (WIDTH + 2);
    if (t == 0) part[WIDTH] = r % 2 ? peak[r / 2].y : peak[r / 2].x, part[WIDTH + 1] = own_total;
#define STORE(column, sum) part[column] = sum
#else
    const float inverse = own_total == 0 ? 0 : 1 / own_total;
#define STORE(column, sum) Y(HEAD(r), PLACE(r), column) = STORED((sum) * inverse)
#endif
    UNROLL for (int n = 0; n < VALUE_OCTETS; n++) {
        const float2 pair = r % 2 ? sums[r / 2][n].hi : sums[r / 2][n].lo;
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
