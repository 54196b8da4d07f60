// Finds a panel of weights that were packed as bfloat16, which is the high half of a float.
#define STORED_RIGHT(j, step) \
    ((global const HALVES *)weights + (long)VECTOR_NUMBER(j) * STEPS)[step]
#define WIDENED(j, step) REINTERPRET(VECTOR, CONVERT(WHOLES, STORED_RIGHT(j, step)) << 16)
#define NEXT_PANEL &STORED_RIGHT(0, STEPS * TILE_VECTORS)

#if BLOCK_TILES <= 2
#define RIGHT(j, step) WIDENED(j, step)
#else
// Many tiles will read it, so widen it once.
VECTOR widened[STEPS][TILE_VECTORS];
NO_UNROLL for (long step = 0; step < STEPS; step++)
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) widened[step][j] = WIDENED(j, step);
#define RIGHT(j, step) widened[step][j]
#endif
