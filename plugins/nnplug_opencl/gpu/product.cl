// A batch of matrix products, [ROWS, DEPTH] by [DEPTH, COLUMNS].
//
// A work group makes one tile of a result, over one of SPLITS parts of the depth. It walks the
// depth in steps, fetching STAGES - 1 steps ahead into local memory. A step is SLABS slabs of 16
// terms. Warps, of 4 x 8 work items, form a grid over the tile, and SLICES such grids share out the
// slabs. A work item sums ITEM_ROWS x ITEM_QUADS quads, which are four neighbouring columns.
//
// The caller defines ORIGIN(row), an int4, and with it LEFT(origin, k) and HAS_LEFT(origin, k). The
// right matrix is RIGHT(k, column), or else `weights`, packed as it will lie in local memory. A
// term is a WORD, which may hold several elements, and SUM is the type of a quad of sums. The core
// defines MULTIPLY_SLAB, where a work item's sums lie, and the order of a panel's words.
#define TILE_ROWS (WARPS_DOWN * 4 * ITEM_ROWS)
#define PANELS (WARPS_ACROSS * ITEM_QUADS)  // of 32 columns
#define SLICE_ITEMS (WARPS_DOWN * WARPS_ACROSS * 32)
#define ITEMS (SLICES * SLICE_ITEMS)
#define STEP (SLABS * 16)
#define DEPTH_IS_EXACT (DEPTH == SPLITS * STEPS * STEP)

// A stage holds the left matrix's part in lines of one slab, or two if there are so many. Odd rows
// have those in reverse, so that any slab of two rows covers the 32 banks once. Then comes
// right[SLABS][PANELS][128], in quads, unless the core reads the weights DIRECTly into registers.
#define PITCH (MIN(SLABS, 2) * 4)
#define LEFT_AT(slab, row) \
    (((slab) / 2 * TILE_ROWS + (row)) * PITCH + (SLABS > 1 ? ((slab) ^ (row)) % 2 * 4 : 0))
#define LEFT_QUADS (SLABS * TILE_ROWS * 4)
#define RIGHT_QUADS (SLABS * PANELS * 128)
#define STAGE_QUADS (LEFT_QUADS + (DIRECT ? 0 : RIGHT_QUADS))
#define SUMS (ITEM_ROWS * ITEM_QUADS)
local QUAD *stages = (local QUAD *)local_memory;

const uint item = get_local_id(0), lane = item % 32, warp = item % SLICE_ITEMS / 32;
const uint slice = SLICES > 1 ? item / SLICE_ITEMS : 0;
const uint warp_row = warp / WARPS_ACROSS * 4 * ITEM_ROWS;
const uint warp_panel = warp % WARPS_ACROSS * ITEM_QUADS;

const uint tile_across = group0 % TILES_ACROSS;
const uint first_column = tile_across * PANELS * 32;
const uint first_row = group0 / TILES_ACROSS % TILES_DOWN * TILE_ROWS;
const uint split = group0 / (TILES_ACROSS * TILES_DOWN) % SPLITS;
const uint batch = BATCHES > 1 ? group0 / (TILES_ACROSS * TILES_DOWN * SPLITS) : 0;

#define PASS_ROWS (ITEMS / 4 / SLABS)
#define PASSES ((TILE_ROWS + PASS_ROWS - 1) / PASS_ROWS)
const uint fetched_slab = item / 4 % SLABS, fetched_row = item / 4 / SLABS;
// Rows beyond the last are left as they are, since nothing is stored of their sums.
#define IS_FETCHED(row) ((TILE_ROWS % PASS_ROWS == 0 || (row) < TILE_ROWS) \
                         & (ROWS % TILE_ROWS == 0 || first_row + (row) < ROWS))
int4 origins[PASSES];
UNROLL for (int pass = 0; pass < PASSES; pass++)
    origins[pass] = ORIGIN(first_row + fetched_row + pass * PASS_ROWS);

#define IS_PRESENT(origin, k) ((DEPTH_IS_EXACT || (k) < DEPTH) && HAS_LEFT(origin, k))
#define FETCH_PARTS(COPY, wanted, to, origin, k)   \
    UNROLL for (int e = 0; e < 4; e += LEFT_FETCH) \
        COPY(wanted, (local WORD *)(to) + e, &LEFT(origin, k + e), IS_PRESENT(origin, k + e))
#if LEFT_FETCH == 4
#define FETCH_LEFT(wanted, to, origin, k) \
    COPY_QUAD(wanted, to, &LEFT(origin, k), IS_PRESENT(origin, k))
#elif LEFT_FETCH == 2
#define FETCH_LEFT(wanted, to, origin, k) FETCH_PARTS(COPY_PAIR, wanted, to, origin, k)
#elif LEFT_FETCH == 1
#define FETCH_LEFT(wanted, to, origin, k) FETCH_PARTS(COPY_WORD, wanted, to, origin, k)
#else
#define LEFT_OR_PADDING(origin, k) (IS_PRESENT(origin, k) ? LEFT(origin, k) : PADDING)
#define FETCH_LEFT(wanted, to, origin, k)                                                  \
    if (wanted) *(to) = (QUAD)(LEFT_OR_PADDING(origin, k), LEFT_OR_PADDING(origin, k + 1), \
                               LEFT_OR_PADDING(origin, k + 2), LEFT_OR_PADDING(origin, k + 3))
#endif

#ifdef RIGHT
#ifdef RIGHT_IS_COMPUTED
#define FETCH_WORD(to, present) *(to) = (present) ? RIGHT(k, column) : 0
#else
#define FETCH_WORD(to, present) COPY_WORD(1, to, &RIGHT(k, column), present)
#endif
#define FETCH_RIGHT(wanted, right, step)                                                  \
    if (wanted) UNROLL for (uint word = item; word < RIGHT_QUADS * 4; word += ITEMS) {    \
        const uint k = (step) * STEP + word / (PANELS * 512) * 16 + PANEL_TERM(word);     \
        const uint column = first_column + word / 512 % PANELS * 32 + PANEL_COLUMN(word); \
        FETCH_WORD((local WORD *)(right) + word, k < DEPTH && column < COLUMNS);          \
    }
#else
const uint strip = batch * TILES_ACROSS + tile_across;
global const QUAD *packed = (global const QUAD *)weights + strip * SPLITS * STEPS * RIGHT_QUADS;
#define FETCH_RIGHT(wanted, right, step)                                                  \
    UNROLL for (int start = 0; start < (DIRECT ? 0 : RIGHT_QUADS); start += ITEMS)        \
        COPY_QUAD((wanted) & (RIGHT_QUADS % ITEMS == 0 || start + item < RIGHT_QUADS),    \
                  right + item + start,                                                   \
                  (global const WORD *)(packed + ((step) * RIGHT_QUADS + item) + start), 1);
#endif

#define FETCH(stage, step) {                                                              \
    local QUAD *left = stages + (stage) * STAGE_QUADS;                                    \
    const bool is_due = (step) < STEPS;                                                   \
    const uint left_k = (split * STEPS + (step)) * STEP + item % (SLABS * 4) * 4;         \
    local QUAD *to = left + LEFT_AT(fetched_slab, fetched_row) + item % 4;                \
    UNROLL for (int pass = 0; pass < PASSES; pass++) {                                    \
        FETCH_LEFT(is_due & IS_FETCHED(fetched_row + pass * PASS_ROWS),                   \
                   to + pass * PASS_ROWS * PITCH, origins[pass], left_k);                 \
    }                                                                                     \
    FETCH_RIGHT(is_due, left + LEFT_QUADS, split * STEPS + (step))                        \
    END_OF_STAGE;                                                                         \
}

#define TURNS (SLABS / SLICES)
#define PANEL_AT(turn) ((((turn) * SLICES + slice) * PANELS + warp_panel) * 128)
#if DIRECT
global const QUAD *own_weights = packed + split * STEPS * RIGHT_QUADS;
HOLD_FIRST_WEIGHTS
#endif
_Pragma("unroll 1") for (uint step = 0; step < STAGES - 1; step++) FETCH(step, step)

SUM sums[ITEM_ROWS][ITEM_QUADS];
UNROLL for (int i = 0; i < ITEM_ROWS; i++)
    UNROLL for (int j = 0; j < ITEM_QUADS; j++) sums[i][j] = 0;

uint ready = 0, spent = STAGES - 1;
_Pragma("unroll 1") for (uint step = 0; step < STEPS; step++) {
    AWAIT_ALL_STAGES_BUT(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);
    FETCH(spent, step + STAGES - 1)
    local const QUAD *stage = stages + ready * STAGE_QUADS;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
#define LEFT_LINE(row) (stage + warp_row * PITCH + LEFT_AT(turn * SLICES + slice, row))
#if DIRECT
        global const QUAD *right = own_weights + step * RIGHT_QUADS + PANEL_AT(turn);
#else
        local const QUAD *right = stage + LEFT_QUADS + PANEL_AT(turn);
#endif
        MULTIPLY_SLAB
        if (DIRECT) start_reads();
    }
    spent = ready;
    ready = ready == STAGES - 1 ? 0 : ready + 1;
}

// Positions past the edges are finished as their nearest neighbours, and not stored. With no
// branches in the way, the epilogue's loads for several quads are in flight together.
#define ROW(i) (first_row + warp_row + (i))
#define COLUMN(j) (first_column + (warp_panel + (j)) * 32 + ITEM_QUAD * 4)
#define FINISH_AT(sum, i, j) \
    FINISH_QUAD(sum, OUT_ROW(ROWS % TILE_ROWS ? min(ROW(i), ROWS - 1u) : ROW(i)), COLUMN(j))
#define STORE_AT(result, i, j) \
    if (ROWS % TILE_ROWS == 0 || ROW(i) < ROWS) STORE_QUAD(result, OUT_ROW(ROW(i)), COLUMN(j))

#if SLICES == 1
// The sums move up a few rows at a time, so that the epilogue's code is not repeated for each.
#define TOGETHER (ITEM_QUADS == 1 && ITEM_ROWS % 8 == 0 ? 8 : 4)
_Pragma("unroll 1") for (uint first = 0; first < ITEM_ROWS; first += TOGETHER) {
    Y_QUAD results[TOGETHER][ITEM_QUADS];
    UNROLL for (int i = 0; i < TOGETHER; i++)
        UNROLL for (int j = 0; j < ITEM_QUADS; j++)
            results[i][j] = FINISH_AT(sums[i][j], first * 4 + ITEM_ROW(i), j);
    UNROLL for (int i = 0; i < TOGETHER; i++)
        UNROLL for (int j = 0; j < ITEM_QUADS; j++)
            STORE_AT(results[i][j], first * 4 + ITEM_ROW(i), j);
    UNROLL for (int i = TOGETHER; i < ITEM_ROWS; i++)
        UNROLL for (int j = 0; j < ITEM_QUADS; j++) sums[i - TOGETHER][j] = sums[i][j];
}
#else
// The slices trade their sums, and each finishes a share of the quads.
local SUM *traded = (local SUM *)local_memory;
barrier(CLK_LOCAL_MEM_FENCE);
UNROLL for (int n = 0; n < SUMS; n++)
    traded[n * ITEMS + item] = sums[n / ITEM_QUADS][n % ITEM_QUADS];
barrier(CLK_LOCAL_MEM_FENCE);
Y_QUAD results[SUMS / SLICES];
UNROLL for (int turn = 0; turn < SUMS / SLICES; turn++) {
    const uint n = turn * SLICES + slice;
    SUM total = 0;
    UNROLL for (int other = 0; other < SLICES; other++)
        total += traded[n * ITEMS + other * SLICE_ITEMS + item % SLICE_ITEMS];
    results[turn] = FINISH_AT(total, ITEM_ROW(n / ITEM_QUADS), n % ITEM_QUADS);
}
UNROLL for (int turn = 0; turn < SUMS / SLICES; turn++) {
    const uint n = turn * SLICES + slice;
    STORE_AT(results[turn], ITEM_ROW(n / ITEM_QUADS), n % ITEM_QUADS);
}
#endif
