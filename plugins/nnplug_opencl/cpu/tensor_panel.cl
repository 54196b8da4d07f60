// Packs a panel of the right matrix, which is known only at run time.
union {
    float elements[STEPS][PANEL_COLUMNS];
    VECTOR vectors[STEPS][TILE_VECTORS];
} packed;
#define RIGHT(j, step) packed.vectors[step][j]
NO_UNROLL for (int step = 0; step < STEPS; step++)
    VECTORIZE(LANES) for (int j = 0; j < PANEL_COLUMNS; j++)
        packed.elements[step][j] = j < columns ? B(id2, step, first_column + j) : 0.0f;
