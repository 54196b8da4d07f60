// A few rows times a range of block-quantized columns, whose codes are read once and in order.
//
// A chunk is a vector of one column's words. Step `i` takes code `i` of each word, so the input is
// first put in that order. A code is masked but not shifted down: its input is scaled instead.
#define CHUNKS ((WORDS + LANES - 1) / LANES)
#define EACH_ROW UNROLL for (int row = 0; row < ROWS; row++)
#define SHIFT(i) ((i) == WORD_CODES - 1 ? 0 : (i) * BITS)  // The last would reach the sign.
#define AHEAD_BYTES 4096

// The last chunk steps back to end with the column. Its input is 0 where it overlaps.
#define FIRST_WORD(chunk) MIN((chunk) * LANES, WORDS - LANES)

union {
    float lanes[LANES];
    VECTOR vector;
} inputs[CHUNKS][ROWS][WORD_CODES], input_sums[CHUNKS][ROWS];

NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
    NO_UNROLL for (int row = 0; row < ROWS; row++) {
        global const float *from = x + row * DEPTH + FIRST_WORD(chunk) * WORD_CODES;
        VECTORIZE(LANES) for (int lane = 0; lane < LANES; lane++) {
            const bool is_new = FIRST_WORD(chunk) + lane >= chunk * LANES;
            float sum = 0.0f;
            UNROLL for (int i = 0; i < WORD_CODES; i++) {
                const float read = from[lane * WORD_CODES + i], input = is_new ? read : 0.0f;
                inputs[chunk][row][i].lanes[lane] = input / (1 << SHIFT(i));
                sum += input;
            }
            input_sums[chunk][row].lanes[lane] = sum;
        }
    }

// Each sum is a chain of dependent steps, so ABREAST columns go together to keep the units busy.
#define EACH_COLUMN UNROLL for (int j = 0; j < ABREAST; j++)
#define COLUMN(j) (COLUMNS % ABREAST ? MIN(column + (j), COLUMNS - 1) : column + (j))

const int end = MIN((id0 + 1) * EACH, COLUMNS);
NO_UNROLL for (int first = id0 * EACH; first < end; first += STRIP) {
    const int columns = COLUMNS % STRIP ? MIN(STRIP, end - first) : STRIP;
    float done[ROWS][STRIP];
    NO_UNROLL for (long column = first; column < first + columns; column += ABREAST) {
        VECTOR totals[ABREAST][ROWS];
        EACH_COLUMN EACH_ROW totals[j][row] = 0.0f;
        NO_UNROLL for (long chunk = 0; chunk < CHUNKS; chunk++) {
            const long block = FIRST_WORD(chunk) / BLOCK_WORDS;
            INTEGERS words[ABREAST];
            VECTOR sums[ABREAST][ROWS];
            EACH_COLUMN {
                global const uchar *at = codes + 4 * (COLUMN(j) * WORDS + FIRST_WORD(chunk));
                words[j] = UNALIGNED(INTEGERS, at);
                PREFETCH(at + AHEAD_BYTES);
                const VECTOR zero = BY_LANE(ZERO, COLUMN(j), block);
                EACH_ROW sums[j][row] = -zero * input_sums[chunk][row].vector;
            }
            UNROLL for (int i = 0; i < WORD_CODES; i++) EACH_COLUMN {
                const INTEGERS code = words[j] >> (i * BITS - SHIFT(i)) & CODE_MASK << SHIFT(i);
                EACH_ROW sums[j][row] += CONVERT(VECTOR, code) * inputs[chunk][row][i].vector;
            }
            EACH_COLUMN EACH_ROW totals[j][row] += sums[j][row] * BY_LANE(SCALE, COLUMN(j), block);
        }
        EACH_COLUMN EACH_ROW done[row][column - first + j] = SUM_LANES(LANES, totals[j][row]);
    }
    NO_UNROLL for (int row = 0; row < ROWS; row++)
        VECTORIZE(STORE_WIDTH) for (int j = 0; j < columns; j++) STORE(done[row][j], row, first + j);
}
