// Reads each pixel's patch where it lies, one tap of the window at a time. Padding reads `zeros`.
#define TAPS (WINDOW_H * WINDOW_W)
#define LEFT(tile, i, step) taps[i][step]
#define TILE_START(tile) (first_row + (tile) * TILE_ROWS)

// Rows beyond the last pixel repeat it.
#define BEFORE_TILE(tile) \
    int tops[TILE_ROWS], lefts[TILE_ROWS]; \
    long corners[TILE_ROWS]; \
    NO_UNROLL for (int i = 0; i < TILE_ROWS; i++) { \
        const uint pixel = MIN(TILE_START(tile) + i, PIXELS - 1); \
        const long image = pixel / (OUT_H * OUT_W); \
        tops[i] = pixel / OUT_W % OUT_H * STRIDE_H - PAD_H; \
        lefts[i] = pixel % OUT_W * STRIDE_W - PAD_W; \
        corners[i] = ((image * IN_H + tops[i]) * IN_W + lefts[i]) * CHANNELS; \
        corners[i] += id2 * (CHANNELS / GROUPS); \
    }

#define BEFORE_TAP(tap) \
    const int down = tap / WINDOW_W * DILATION_H, across = tap % WINDOW_W * DILATION_W; \
    global const float *taps[TILE_ROWS]; \
    UNROLL for (int i = 0; i < TILE_ROWS; i++) \
        taps[i] = ((uint)(tops[i] + down) < IN_H) & ((uint)(lefts[i] + across) < IN_W) \
                      ? x + (corners[i] + ((long)down * IN_W + across) * CHANNELS) \
                      : zeros;
