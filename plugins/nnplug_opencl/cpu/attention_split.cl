// The few rows that share one group's keys, over one split of those keys, with an online softmax.
// A row is one head of one query. A key's elements lie along the lanes. Each row leaves its sums of
// values in `parts`, followed by its peak and its total.
#define ROWS (QUERIES * SHARE)
#define EACH_ROW NO_UNROLL for (int row = 0; row < ROWS; row++)
#define EACH_VECTOR(size) UNROLL for (int j = 0; j < (size) / LANES; j++)
#define HEAD (group * SHARE + row / QUERIES)

const int split = id0, group = id1, batch = id2;
const int first_key = FIRST_KEY(0), seen = MAX(END_KEY(QUERIES - 1) - first_key, 0);
const int start = first_key + (long)seen * split / SPLITS;
const int end = first_key + (long)seen * (split + 1) / SPLITS;

VECTOR scaled[ROWS][DEPTH / LANES], results[ROWS][WIDTH / LANES];
float peak[ROWS], total[ROWS], scores[BLOCK] __attribute__((aligned(64)));
EACH_ROW {
    EACH_VECTOR(DEPTH)
        scaled[row][j] = UNALIGNED(VECTOR, &QUERY(HEAD, row % QUERIES, j * LANES)) * SCALE;
    EACH_VECTOR(WIDTH) results[row][j] = 0.0f;
    peak[row] = -INFINITY, total[row] = 0.0f;
}

NO_UNROLL for (int block = start; block < end; block += BLOCK) EACH_ROW {
    const int query = row % QUERIES, first = MAX(block, FIRST_KEY(query));
    const int count = MIN(MIN(block + BLOCK, end), END_KEY(query)) - first;

    float higher = peak[row];
    VECTORIZE(LANES) for (int i = 0; i < BLOCK; i++) scores[i] = -INFINITY;
    NO_UNROLL for (int i = 0; i < count; i++) {
        // Between them the rows fetch the next block.
        const long ahead = block + BLOCK + (row * BLOCK + i) / ROWS;
        EACH_VECTOR(DEPTH) PREFETCH(&KEY(group, ahead, j * LANES));
        EACH_VECTOR(WIDTH) PREFETCH(&VALUE(group, ahead, j * LANES));

        VECTOR products = 0.0f;
        EACH_VECTOR(DEPTH)
            products += scaled[row][j] * UNALIGNED(VECTOR, &KEY(group, first + i, j * LANES));
        scores[i] = MASKED(SUM_LANES(LANES, products), HEAD, query, first + i);
        higher = MAX(scores[i], higher);
    }

    const float decay = POWER(peak[row], higher);
    float powers = 0.0f;
    VECTORIZE(LANES) for (int i = 0; i < BLOCK; i++) powers += scores[i] = POWER(scores[i], higher);
    peak[row] = higher, total[row] = total[row] * decay + powers;

    VECTOR sums[WIDTH / LANES];
    EACH_VECTOR(WIDTH) sums[j] = results[row][j] * decay;
    NO_UNROLL for (int i = 0; i < count; i++) EACH_VECTOR(WIDTH)
        sums[j] += scores[i] * UNALIGNED(VECTOR, &VALUE(group, first + i, j * LANES));
    EACH_VECTOR(WIDTH) results[row][j] = sums[j];
}

EACH_ROW {
    global float *part = &PART(HEAD, row % QUERIES, split, 0);
    EACH_VECTOR(WIDTH) UNALIGNED(VECTOR, part + j * LANES) = results[row][j];
    part[WIDTH] = peak[row], part[WIDTH + 1] = total[row];
}
