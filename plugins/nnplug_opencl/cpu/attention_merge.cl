// Joins the splits of one head of one query, each scaled to the highest of their peaks.
#define EACH_SPLIT NO_UNROLL for (int split = 0; split < SPLITS; split++)
const int query = row % QUERIES, head = row / QUERIES % HEADS, batch = row / QUERIES / HEADS;

float peak = -INFINITY, total = 0.0f, sums[WIDTH];
EACH_SPLIT peak = MAX(PART(head, query, split, WIDTH), peak);
EACH(j) sums[j] = 0.0f;
EACH_SPLIT {
    const float decay = POWER(PART(head, query, split, WIDTH), peak);
    total += decay * PART(head, query, split, WIDTH + 1);
    EACH(j) sums[j] += decay * PART(head, query, split, j);
}
EACH(j) Y(head, query, j) = total == 0.0f ? 0.0f : sums[j] / total;
