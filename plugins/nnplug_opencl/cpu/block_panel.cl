// Unpacks a panel of block-quantized weights into floats. Each lane takes words from its own row.
union {
    float elements[STEPS][TILE_VECTORS][LANES];
    VECTOR vectors[STEPS][TILE_VECTORS];
} packed;
#define RIGHT(j, step) packed.vectors[step][j]
#define NEXT_PANEL codes + 4L * (first_column + PANEL_COLUMNS) * WORDS
#define EACH_LANE VECTORIZE(LANES) for (int lane = 0; lane < LANES; lane++)
#define COLUMN MIN(first_column + j * LANES + lane, COLUMNS - 1)

NO_UNROLL for (int j = 0; j < TILE_VECTORS; j++)
    NO_UNROLL for (int block = 0; block < WORDS / BLOCK_WORDS; block++) {
        float scale[LANES], zero[LANES];
        EACH_LANE scale[lane] = SCALE(COLUMN, block), zero[lane] = ZERO(COLUMN, block);
        NO_UNROLL for (int word = block * BLOCK_WORDS; word < (block + 1) * BLOCK_WORDS; word++)
            EACH_LANE {
                const int bits = UNALIGNED(int, codes + 4L * (COLUMN * WORDS + word));
                UNROLL for (int i = 0; i < WORD_CODES; i++)
                    packed.elements[word * WORD_CODES + i][j][lane] =
                        ((bits >> i * BITS & CODE_MASK) - zero[lane]) * scale[lane];
            }
    }
