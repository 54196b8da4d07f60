// Fills a line of `depthwise.cl` with a row of the pointwise convolution that comes before it.
// The last tile of pixels overlaps its neighbour.
#define EACH_SUM UNROLL for (int i = 0; i < TILE; i++) UNROLL for (int j = 0; j < SLAB; j++)
#define FILL_LINE(to, row) \
    global const VECTOR *slab = (global const VECTOR *)first_weights + id0 * SLAB * FIRST_DEPTH; \
    NO_UNROLL for (int tile = 0; tile < COPIED_W; tile += TILE) { \
        const int at = MIN(tile, COPIED_W - TILE); \
        global const float *from = x + ((long)(row) * IN_W + at) * FIRST_DEPTH; \
        VECTOR sums[TILE][SLAB]; \
        EACH_SUM sums[i][j] = UNALIGNED(VECTOR, first_bias + FIRST_CHANNEL(j)); \
        NO_UNROLL for (long k = 0; k < FIRST_DEPTH; k++) \
            EACH_SUM sums[i][j] += from[i * FIRST_DEPTH + k] * slab[j * FIRST_DEPTH + k]; \
        EACH_SUM ((VECTOR *)to)[(at + i) * SLAB + j] = sums[i][j]; \
    } \
    VECTORIZE(WIDTH) for (int i = 0; i < COPIED_W * PITCH; i++) to[i] = ACTIVATE(to[i]);
