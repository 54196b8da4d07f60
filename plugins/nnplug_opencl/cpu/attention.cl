// A tile of the rows that share one group's keys, with an online softmax. A row is one head of one
// query. Rows lie along the lanes, so keys and values are read where they are, one element at a
// time, and the softmax never has to sum across a vector.
#define TILE (TILE_VECTORS * LANES)
#define EACH_ROW VECTORIZE(LANES) for (int row = 0; row < TILE; row++)
#define EACH_SUM \
    UNROLL for (int i = 0; i < STRIP; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++)
#define WHOLE_WIDTH ((WIDTH + STRIP - 1) / STRIP * STRIP)
#define QUERY_OF(row) (MIN(first_row + (row), QUERIES * SHARE - 1) / SHARE)
#define HEAD_OF(row) (group * SHARE + MIN(first_row + (row), QUERIES * SHARE - 1) % SHARE)

typedef union {
    float rows[TILE];
    VECTOR vectors[TILE_VECTORS];
} Line;

const int first_row = id0 * TILE, group = id1, batch = id2;
const int rows = MIN(TILE, QUERIES * SHARE - first_row);
Line scaled[DEPTH], scores[BLOCK], results[WHOLE_WIDTH], peak, higher, decay, total;
int first_key[TILE], end_key[TILE];

NO_UNROLL for (int row = 0; row < TILE; row++) {
    first_key[row] = FIRST_KEY(QUERY_OF(row)), end_key[row] = END_KEY(QUERY_OF(row));
    global const float *query = &QUERY(HEAD_OF(row), QUERY_OF(row), 0);
    VECTORIZE(1) for (int k = 0; k < DEPTH; k++) scaled[k].rows[row] = query[k] * SCALE;
}
EACH_ROW peak.rows[row] = higher.rows[row] = -INFINITY, total.rows[row] = 0.0f;
NO_UNROLL for (int k = 0; k < WHOLE_WIDTH; k++) EACH_ROW results[k].rows[row] = 0.0f;

NO_UNROLL for (int block = first_key[0]; block < end_key[TILE - 1]; block += BLOCK) {
    const int count = MIN(BLOCK, end_key[TILE - 1] - block);
    VECTOR sums[STRIP][TILE_VECTORS];

    NO_UNROLL for (int first = 0; first < count; first += STRIP) {
        global const float *key[STRIP];
        UNROLL for (int i = 0; i < STRIP; i++)
            key[i] = &KEY(group, block + MIN(first + i, count - 1), 0);
        EACH_SUM sums[i][j] = 0.0f;
        NO_UNROLL for (long k = 0; k < DEPTH; k++)
            EACH_SUM sums[i][j] += key[i][k] * scaled[k].vectors[j];
        EACH_SUM scores[first + i].vectors[j] = sums[i][j];
    }

    NO_UNROLL for (int key = block; key < block + count; key++) EACH_ROW {
        float score = MASKED(scores[key - block].rows[row], HEAD_OF(row), QUERY_OF(row), key);
        if (HIDES_KEYS && ((key < first_key[row]) | (key >= end_key[row]))) score = -INFINITY;
        scores[key - block].rows[row] = score;
        higher.rows[row] = MAX(score, higher.rows[row]);
    }
    EACH_ROW {
        decay.rows[row] = POWER(peak.rows[row], higher.rows[row]);
        total.rows[row] *= decay.rows[row];
        peak.rows[row] = higher.rows[row];
    }
    NO_UNROLL for (int key = 0; key < count; key++) EACH_ROW
        total.rows[row] += scores[key].rows[row] = POWER(scores[key].rows[row], peak.rows[row]);

    NO_UNROLL for (int first = 0; first < WIDTH; first += STRIP) {
        EACH_SUM sums[i][j] = results[first + i].vectors[j] * decay.vectors[j];
        NO_UNROLL for (long key = 0; key < count; key++) {
            global const float *value = &VALUE(group, block + key, first);
            EACH_SUM sums[i][j] +=
                value[WIDTH % STRIP ? MIN(i, WIDTH - 1 - first) : i] * scores[key].vectors[j];
        }
        EACH_SUM results[first + i].vectors[j] = sums[i][j];
    }
}

NO_UNROLL for (int row = 0; row < rows; row++) {
    const float inverse = 1.0f / total.rows[row];
    global float *result = &Y(HEAD_OF(row), QUERY_OF(row), 0);
    VECTORIZE(STORE_WIDTH) for (int k = 0; k < WIDTH; k++)
        result[k] = total.rows[row] == 0.0f ? 0.0f : results[k].rows[row] * inverse;
}
