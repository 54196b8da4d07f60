// Up to PART elements of one query's result, key by key with an online softmax.
#define PARTS ((WIDTH + PART - 1) / PART)
if (id0 >= ITEMS) return;
const int first = id0 % PARTS * PART, query = id0 / PARTS % QUERIES;
const int head = id0 / PARTS / QUERIES % HEADS, batch = id0 / PARTS / QUERIES / HEADS;

float peak = -INFINITY, total = 0.0f, sums[PART];
for (int i = 0; i < PART; i++) sums[i] = 0.0f;
for (int key = FIRST_KEY(query), end = END_KEY(query); key < end; key++) {
    float score = 0.0f;
    for (int i = 0; i < DEPTH; i++)
        score += REAL(QUERY(head, query, i)) * REAL(KEY(head / SHARE, key, i));
    score = MASKED(score * SCALE, head, query, key);

    const float higher = MAX(score, peak);
    const float decay = POWER(peak, higher), power = POWER(score, higher);
    peak = higher, total = total * decay + power;
    for (int i = 0; i < PART; i++) {
        const float value = REAL(VALUE(head / SHARE, key, MIN(first + i, WIDTH - 1)));
        sums[i] = sums[i] * decay + power * value;
    }
}
for (int i = 0; i < PART && first + i < WIDTH; i++)
    Y(head, query, first + i) = STORED(total == 0.0f ? 0.0f : sums[i] / total);
