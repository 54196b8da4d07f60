// A block of rows times one panel, which is TILE_VECTORS vectors of columns. Each tile's sums stay
// in registers over the whole depth.
#define AHEAD_BYTES ((PANEL_STEP_BYTES + BLOCK_TILES - 1) / BLOCK_TILES)
#ifndef TAPS
#define TAPS 1
#define BEFORE_TILE(tile)
#define BEFORE_TAP(tap)
#endif

NO_UNROLL for (int tile = 0; tile < tiles; tile++) {
    BEFORE_TILE(tile)
    VECTOR sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int i = 0; i < TILE_ROWS; i++)
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = FIRST_SUM(j);

    NO_UNROLL for (int tap = 0; tap < TAPS; tap++) {
        BEFORE_TAP(tap)
        NO_UNROLL for (long k = 0; k < STEPS / TAPS; k++) {
            const long step = tap * (STEPS / TAPS) + k;
#if PREFETCHES
            // Between them the tiles fetch the next panel, so that it never has to be waited for.
            UNROLL for (int line = 0; line < AHEAD_BYTES; line += 64)
                PREFETCH((global const char *)(NEXT_PANEL) +
                         ((long)tile * STEPS + step) * AHEAD_BYTES + line);
#endif
            UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                const VECTOR factor = (VECTOR)(LEFT(tile, i, k));
                UNROLL for (int j = 0; j < TILE_VECTORS; j++)
                    MULTIPLY_ADD(sums[i][j], factor, RIGHT(j, step));
            }
        }
    }

    // Through memory, so that the epilogue is compiled once and not for every register.
    union {
        VECTOR vectors[TILE_ROWS][TILE_VECTORS];
        WORD elements[TILE_ROWS][PANEL_COLUMNS];
    } done;
    UNROLL for (int i = 0; i < TILE_ROWS; i++)
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) done.vectors[i][j] = sums[i][j];

    const int tile_row = first_row + tile * TILE_ROWS, skipped = tile_row - TILE_START(tile);
    NO_UNROLL for (int i = 0; i < MIN(TILE_ROWS, ROWS - tile_row); i++)
        VECTORIZE(STORE_WIDTH) for (int j = 0; j < columns; j++)
            STORE(done.elements[skipped + i][j], OUTPUT_ROW(tile_row + i),
                  OUTPUT_COLUMN(first_column + j));
}
