// The heart of product.cl for ordinary arithmetic units. A panel is [16 terms][8 quads].

// Lanes that differ in bit 0 read the same left quad, and those that differ in bit 1 the same right
// one. Local memory then serves a warp's 128-bit reads in two cycles instead of four.
#define ITEM_ROW(i) ((i) * 4 + lane / 16 * 2 + lane / 2 % 2)
#define ITEM_QUAD (lane / 4 % 4 * 2 + lane % 2)
#define PANEL_TERM(word) ((word) / 32 % 16)
#define PANEL_COLUMN(word) ((word) % 32)

#define ADD_TERM(k, component)                                              \
    UNROLL for (int j = 0; j < ITEM_QUADS; j++) {                           \
        const QUAD b = (right + ITEM_QUAD)[j * 128 + (k) * 8];              \
        UNROLL for (int i = 0; i < ITEM_ROWS; i++)                          \
            sums[i][j] = MULTIPLY_ADD(a[i].component, b, sums[i][j]);       \
    }

#define MULTIPLY_SLAB                                                       \
    UNROLL for (int quad = 0; quad < 4; quad++) {                           \
        QUAD a[ITEM_ROWS];                                                  \
        UNROLL for (int i = 0; i < ITEM_ROWS; i++)                          \
            a[i] = LEFT_LINE(ITEM_ROW(0))[i * 4 * PITCH + quad];            \
        ADD_TERM(quad * 4, x)                                               \
        ADD_TERM(quad * 4 + 1, y)                                           \
        ADD_TERM(quad * 4 + 2, z)                                           \
        ADD_TERM(quad * 4 + 3, w)                                           \
    }

