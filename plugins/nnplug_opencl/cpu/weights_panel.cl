// Finds a panel of packed weights. Each vector of columns lies whole before the next, so one
// packing serves tiles of any width. Vectors beyond the last repeat it.
#define VECTOR_NUMBER(j) \
    (id2 * VECTORS + (VECTORS % TILE_VECTORS ? MIN(panel * TILE_VECTORS + (j), VECTORS - 1) \
                                             : panel * TILE_VECTORS + (j)))
#define RIGHT(j, step) ((global const VECTOR *)weights + (long)VECTOR_NUMBER(j) * STEPS)[step]
