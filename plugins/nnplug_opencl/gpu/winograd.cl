// The two ends of a 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3). A work item takes one channel
// of one block. Between the ends lie 36 matrix products, one for each point of a 6 x 6 transform.
#define BLOCKS (BATCH * BLOCKS_H * BLOCKS_W)
const uint channel = (uint)id0 % WIDTH, block = (uint)id0 / WIDTH;
if (block >= BLOCKS) return;
const int image = block / (BLOCKS_H * BLOCKS_W);
// A block's pixels lie the dilation apart, and its neighbours fill the gaps.
#define START(number, gap) ((number) / (gap) * 4 * (gap) + (number) % (gap))
const int top = START(block / BLOCKS_W % BLOCKS_H, DILATION_H);
const int edge = START(block % BLOCKS_W, DILATION_W);
#define ROW(i) (top + (i) * DILATION_H)
#define COLUMN(j) (edge + (j) * DILATION_W)
#define POINT(i, j) points[((i) * 6 + (j)) * BLOCKS * WIDTH + id0]

// Each transform works in place, on six values that lie `step` apart.
#define SPREAD(v, step) {                                                        \
    const float d0 = (v)[0], d1 = (v)[step], d2 = (v)[2 * step];                 \
    const float d3 = (v)[3 * step], d4 = (v)[4 * step], d5 = (v)[5 * step];      \
    (v)[0] = 4 * d0 - 5 * d2 + d4;                                               \
    (v)[step] = (d4 - 4 * d2) + (d3 - 4 * d1);                                   \
    (v)[2 * step] = (d4 - 4 * d2) - (d3 - 4 * d1);                               \
    (v)[3 * step] = (d4 - d2) + 2 * (d3 - d1);                                   \
    (v)[4 * step] = (d4 - d2) - 2 * (d3 - d1);                                   \
    (v)[5 * step] = 4 * d1 - 5 * d3 + d5;                                        \
}
#define COLLECT(v, step) {                                                                  \
    const float near_sum = (v)[step] + (v)[2 * step], near_gap = (v)[step] - (v)[2 * step]; \
    const float far_sum = (v)[3 * step] + (v)[4 * step];                                    \
    const float far_gap = (v)[3 * step] - (v)[4 * step];                                    \
    (v)[0] += near_sum + far_sum;                                                           \
    (v)[step] = near_gap + 2 * far_gap;                                                     \
    (v)[2 * step] = near_sum + 4 * far_sum;                                                 \
    (v)[3 * step] = near_gap + 8 * far_gap + (v)[5 * step];                                 \
}

float values[36];
#if IS_INPUT
UNROLL for (int n = 0; n < 36; n++) {
    const int in_y = ROW(n / 6) - PAD_H, in_x = COLUMN(n % 6) - PAD_W;
    const bool inside = ((uint)in_y < IN_H) & ((uint)in_x < IN_W);
    values[n] = inside ? x[((image * IN_H + in_y) * IN_W + in_x) * CHANNELS + channel] : 0;
}
UNROLL for (int j = 0; j < 6; j++) SPREAD(values + j, 6)
UNROLL for (int i = 0; i < 6; i++) SPREAD(values + i * 6, 1)
UNROLL for (int n = 0; n < 36; n++) POINT(n / 6, n % 6) = values[n];
#else
UNROLL for (int n = 0; n < 36; n++) values[n] = POINT(n / 6, n % 6);
UNROLL for (int j = 0; j < 6; j++) COLLECT(values + j, 6)
UNROLL for (int i = 0; i < 4; i++) COLLECT(values + i * 6, 1)
#define PIXEL(n) \
    ((image * OUT_H + min(ROW(n / 4), OUT_H - 1)) * OUT_W + min(COLUMN(n % 4), OUT_W - 1))
Y_TYPE results[16];
UNROLL for (int n = 0; n < 16; n++)
    results[n] = FINISH(values[n / 4 * 6 + n % 4], PIXEL(n), channel);
UNROLL for (int n = 0; n < 16; n++)
    if (ROW(n / 4) < OUT_H && COLUMN(n % 4) < OUT_W)
        y[PIXEL(n) * FILTERS + channel] = results[n];
#endif
