// Add up the SPLITS of a product for one quad of a few rows, reading for all before storing any.
const int batch = i0, column = i2 * 4;
Y_QUAD results[TURNS];
UNROLL for (int turn = 0; turn < TURNS; turn++) {
    const int row = min(i1 * TURNS + turn, ROWS - 1);
    SUM total = 0;
    UNROLL for (int split = 0; split < SPLITS; split++)
        total += LOAD_QUAD(sums + ((batch * SPLITS + split) * ROWS + row) * WIDTH + column);
    results[turn] = FINISH_QUAD(total, OUT_ROW(row), column);
}
UNROLL for (int turn = 0; turn < TURNS; turn++)
    if (i1 * TURNS + turn < ROWS) STORE_QUAD(results[turn], OUT_ROW(i1 * TURNS + turn), column)
