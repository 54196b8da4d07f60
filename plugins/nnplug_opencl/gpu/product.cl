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

// A stage holds left[SLABS][TILE_ROWS][4], then right[SLABS][PANELS][128], in quads.
#define LEFT_QUADS (SLABS * TILE_ROWS * 4)
#define RIGHT_QUADS (SLABS * PANELS * 128)
#define STAGE_QUADS (LEFT_QUADS + RIGHT_QUADS)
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

// Eight neighbouring work items fetch two rows of a slab, which cover the 32 banks once.
#define PASS_ROWS (ITEMS / 4 / SLABS)
#define PASSES ((TILE_ROWS + PASS_ROWS - 1) / PASS_ROWS)
const uint fetched_slab = item / 8 % SLABS, fetched_row = item / 8 / SLABS * 2 + item / 4 % 2;
int4 origins[PASSES];
UNROLL for (int pass = 0; pass < PASSES; pass++) {
    const uint row = first_row + fetched_row + pass * PASS_ROWS;
    origins[pass] = ORIGIN(ROWS % TILE_ROWS ? min(row, ROWS - 1u) : row);
}

#define IS_PRESENT(origin, k) ((DEPTH_IS_EXACT || (k) < DEPTH) && HAS_LEFT(origin, k))
#if LEFT_FETCH == 4
#define FETCH_LEFT(to, origin, k) COPY_LEFT(to, &LEFT(origin, k), IS_PRESENT(origin, k))
#elif LEFT_FETCH == 2
#define FETCH_LEFT(to, origin, k)         \
    UNROLL for (int e = 0; e < 4; e += 2) \
        COPY_PAIR((local WORD *)(to) + e, &LEFT(origin, k + e), IS_PRESENT(origin, k + e))
#elif LEFT_FETCH == 1
#define FETCH_LEFT(to, origin, k)      \
    UNROLL for (int e = 0; e < 4; e++) \
        COPY_WORD((local WORD *)(to) + e, &LEFT(origin, k + e), IS_PRESENT(origin, k + e))
#else
#define LEFT_OR_PADDING(origin, k) (IS_PRESENT(origin, k) ? LEFT(origin, k) : PADDING)
#define FETCH_LEFT(to, origin, k)                                               \
    *(to) = (QUAD)(LEFT_OR_PADDING(origin, k), LEFT_OR_PADDING(origin, k + 1),  \
                   LEFT_OR_PADDING(origin, k + 2), LEFT_OR_PADDING(origin, k + 3))
#endif

#ifdef RIGHT
#ifdef RIGHT_IS_COMPUTED
#define FETCH_WORD(to, present) *(to) = (present) ? RIGHT(k, column) : 0
#else
#define FETCH_WORD(to, present) COPY_WORD(to, &RIGHT(k, column), present)
#endif
#define FETCH_RIGHT(right, step)                                                          \
    UNROLL for (uint word = item; word < RIGHT_QUADS * 4; word += ITEMS) {                \
        const uint k = (step) * STEP + word / (PANELS * 512) * 16 + PANEL_TERM(word);     \
        const uint column = first_column + word / 512 % PANELS * 32 + PANEL_COLUMN(word); \
        FETCH_WORD((local WORD *)(right) + word, k < DEPTH && column < COLUMNS);          \
    }
#else
const uint strip = batch * TILES_ACROSS + tile_across;
global const QUAD *packed = (global const QUAD *)weights + strip * SPLITS * STEPS * RIGHT_QUADS;
#define FETCH_RIGHT(right, step)                                                          \
    UNROLL for (int start = 0; start < RIGHT_QUADS; start += ITEMS)                       \
        if (RIGHT_QUADS % ITEMS == 0 || start + item < RIGHT_QUADS)                       \
            COPY_RIGHT(right + item + start,                                              \
                       (global const WORD *)(packed + ((step) * RIGHT_QUADS + item) + start), 1);
#endif

#define FETCH(stage, step) {                                                              \
    local QUAD *left = stages + (stage) * STAGE_QUADS;                                    \
    const uint left_k = (step) * STEP + fetched_slab * 16 + item % 4 * 4;                 \
    local QUAD *to = left + (fetched_slab * TILE_ROWS + fetched_row) * 4 + item % 4;      \
    UNROLL for (int pass = 0; pass < PASSES; pass++)                                      \
        if (TILE_ROWS % PASS_ROWS == 0 || fetched_row + pass * PASS_ROWS < TILE_ROWS) {   \
            FETCH_LEFT(to + pass * PASS_ROWS * 4, origins[pass], left_k);                 \
        }                                                                                 \
    FETCH_RIGHT(left + LEFT_QUADS, step)                                                  \
}

SUM sums[ITEM_ROWS][ITEM_QUADS];
UNROLL for (int i = 0; i < ITEM_ROWS; i++)
    UNROLL for (int j = 0; j < ITEM_QUADS; j++) sums[i][j] = 0;

UNROLL for (int step = 0; step < STAGES - 1; step++) {
    if (step < STEPS) FETCH(step, split * STEPS + step)
    END_OF_STAGE;
}
uint ready = 0, spent = STAGES - 1;
_Pragma("unroll 1") for (uint step = 0; step < STEPS; step++) {
    AWAIT_ALL_STAGES_BUT(STAGES - 2);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (step + STAGES - 1 < STEPS) FETCH(spent, split * STEPS + step + STAGES - 1)
    END_OF_STAGE;
    UNROLL for (int turn = 0; turn < SLABS / SLICES; turn++) {
        const uint slab = turn * SLICES + slice;
        local const QUAD *stage = stages + ready * STAGE_QUADS;
        local const QUAD *left = stage + (slab * TILE_ROWS + warp_row) * 4;
        local const QUAD *right = stage + LEFT_QUADS + (slab * PANELS + warp_panel) * 128;
        MULTIPLY_SLAB
    }
    spent = ready;
    ready = ready == STAGES - 1 ? 0 : ready + 1;
}

// Positions past the edges are finished as their nearest neighbours, and not stored. With no
// branches in the way, the epilogue's loads for several quads are in flight together.
#define ROW(i) (first_row + warp_row + ITEM_ROW(i))
#define COLUMN(j) (first_column + (warp_panel + (j)) * 32 + ITEM_QUAD * 4)
#define FINISH_AT(sum, i, j) \
    FINISH_QUAD(sum, OUT_ROW(ROWS % TILE_ROWS ? min(ROW(i), ROWS - 1u) : ROW(i)), COLUMN(j))
#define STORE_AT(result, i, j) \
    if (ROWS % TILE_ROWS == 0 || ROW(i) < ROWS) STORE_QUAD(result, OUT_ROW(ROW(i)), COLUMN(j))

#if SLICES == 1
#define TOGETHER (SUMS % 8 ? 4 : 8)
UNROLL for (int first = 0; first < SUMS; first += TOGETHER) {
    Y_QUAD results[TOGETHER];
    UNROLL for (int n = first; n < first + TOGETHER; n++)
        results[n - first] =
            FINISH_AT(sums[n / ITEM_QUADS][n % ITEM_QUADS], n / ITEM_QUADS, n % ITEM_QUADS);
    UNROLL for (int n = first; n < first + TOGETHER; n++)
        STORE_AT(results[n - first], n / ITEM_QUADS, n % ITEM_QUADS);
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
    results[turn] = FINISH_AT(total, n / ITEM_QUADS, n % ITEM_QUADS);
}
UNROLL for (int turn = 0; turn < SUMS / SLICES; turn++) {
    const uint n = turn * SLICES + slice;
    STORE_AT(results[turn], n / ITEM_QUADS, n % ITEM_QUADS);
}
#endif
