// A band of output rows, for a slab of channel vectors.
//
// Each input row is copied once into a ring of lines, padded, aligned and converted, so that the
// loop over pixels has no edge to mind and keeps one vector's weights in registers.
#define REACH_H ((WINDOW_H - 1) * DILATION_H + 1)
#define PITCH (SLAB * WIDTH)
#define EACH_LANE VECTORIZE(WIDTH) for (int lane = 0; lane < WIDTH; lane++)

// Where the channels are not whole vectors, the last one steps back and does some again.
#define FIRST_CHANNEL(vector) \
    (CHANNELS % WIDTH ? MIN((id0 * SLAB + vector) * WIDTH, CHANNELS - WIDTH) \
                      : (id0 * SLAB + vector) * WIDTH)

#ifndef FILL_LINE
#define FILL_LINE(to, row) \
    global const X_TYPE *from = x + (row) * (IN_W * CHANNELS); \
    NO_UNROLL for (int at = 0; at < COPIED_W; at++, from += CHANNELS, to += PITCH) \
        for (int vector = 0; vector < SLAB; vector++) EACH_LANE \
            to[vector * WIDTH + lane] = (from + FIRST_CHANNEL(vector))[lane] - X_ZERO;
#endif

SUM lines[REACH_H][LINE_W * PITCH] __attribute__((aligned(64)));
const int image = id2, first_row = id1 * BAND, end_row = MIN(first_row + BAND, OUT_H);

NO_UNROLL for (int line = 0; line < REACH_H; line++) {
    VECTORIZE(WIDTH) for (int i = 0; i < MIN(PAD_W, LINE_W) * PITCH; i++) lines[line][i] = 0;
    VECTORIZE(WIDTH) for (int i = (PAD_W + COPIED_W) * PITCH; i < LINE_W * PITCH; i++)
        lines[line][i] = 0;
}

int next_line = first_row * STRIDE_H;
NO_UNROLL for (int row = first_row; row < end_row; row++) {
    const int top = row * STRIDE_H;
    NO_UNROLL for (next_line = MAX(next_line, top); next_line < top + REACH_H; next_line++) {
        const uint at_y = next_line - PAD_H;
        SUM *to = lines[(uint)next_line % REACH_H] + MIN(PAD_W, LINE_W) * PITCH;
        if (at_y < IN_H) {
            FILL_LINE(to, image * IN_H + at_y)
        } else {
            VECTORIZE(WIDTH) for (int i = 0; i < COPIED_W * PITCH; i++) to[i] = 0;
        }
    }

    const SUM *window[WINDOW_H];
    UNROLL for (int down = 0; down < WINDOW_H; down++)
        window[down] = lines[(uint)(top + down * DILATION_H) % REACH_H];

    NO_UNROLL for (int vector = 0; vector < SLAB; vector++) {
        const int channel = FIRST_CHANNEL(vector);
        NO_UNROLL for (int at = 0; at < OUT_W; at++) EACH_LANE {
            const long first = at * STRIDE_W * PITCH + vector * WIDTH + lane;
            SUM sum = 0;
            UNROLL for (int down = 0; down < WINDOW_H; down++)
                UNROLL for (int across = 0; across < WINDOW_W; across++)
                    sum += window[down][first + across * DILATION_W * PITCH] *
                           (weights + channel)[(down * WINDOW_W + across) * CHANNELS + lane];
            STORE((TOTAL)sum, (image * OUT_H + row) * OUT_W + at, channel + lane);
        }
    }
}
