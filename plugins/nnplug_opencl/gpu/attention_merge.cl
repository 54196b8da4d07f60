// One element of an attention, from the PARTS that attention.cl left of it.
const uint batch = i0, row = (batch * HEADS + i1) * QUERIES + i2;
#define PART(n, column) parts[(row * PARTS + (n)) * (WIDTH + 2) + (column)]
float peak = -INFINITY, sum = 0, total = 0;
_Pragma("unroll 32") for (int n = 0; n < PARTS; n++) peak = fmax(peak, PART(n, WIDTH));
_Pragma("unroll 32") for (int n = 0; n < PARTS; n++) {
    const float share = POWER(PART(n, WIDTH), peak);
    sum += share * PART(n, i3);
    total += share * PART(n, WIDTH + 1);
}
Y(i1, i2, i3) = STORED(total == 0 ? 0 : sum / total);
