// Unpacks a panel of block-quantized weights into floats. Each lane takes words from its own row.
VECTOR packed[STEPS][TILE_VECTORS];
#define RIGHT(j, step) packed[step][j]
#define NEXT_PANEL codes + 4L * (first_column + PANEL_COLUMNS) * WORDS
#define BLOCKS (WORDS / BLOCK_WORDS)

NO_UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
    // The rows are transposed one word at a time, since many processors gather slowly.
    union {
        int lanes[LANES];
        INTEGERS vector;
    } words[WORDS];
    union {
        float lanes[LANES];
        VECTOR vector;
    } factors[BLOCKS], offsets[BLOCKS];
    NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        const long column = MIN(first_column + j * LANES + lane, COLUMNS - 1);
        NO_UNROLL for (long block = 0; block < BLOCKS; block++) {
            factors[block].lanes[lane] = SCALE(column, block);
            offsets[block].lanes[lane] = ZERO(column, block);
            FEW_AT_ONCE for (long i = 0; i < BLOCK_WORDS; i++) {
                const long word = block * BLOCK_WORDS + i;
                words[word].lanes[lane] = UNALIGNED(int, codes + 4 * (column * WORDS + word));
            }
        }
    }
    NO_UNROLL for (long word = 0; word < WORDS; word++) {
        const VECTOR scale = factors[word / BLOCK_WORDS].vector;
        const VECTOR zero = offsets[word / BLOCK_WORDS].vector;
        const INTEGERS bits = words[word].vector;
        UNROLL for (int i = 0; i < WORD_CODES; i++)
            packed[word * WORD_CODES + i][j] =
                (CONVERT(VECTOR, bits >> i * BITS & CODE_MASK) - zero) * scale;
    }
}
