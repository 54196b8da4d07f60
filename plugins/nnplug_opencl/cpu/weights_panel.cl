// Finds a panel of packed weights.
#define RIGHT(j, step) ((global const VECTOR *)weights + (long)VECTOR_NUMBER(j) * STEPS)[step]
#define NEXT_PANEL &RIGHT(0, STEPS * TILE_VECTORS)
