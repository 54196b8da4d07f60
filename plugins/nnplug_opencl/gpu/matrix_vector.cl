// The products of a few ROWS with a matrix, whose weights are each read once, where they lie.
//
// A slot is one of the matrix's rows, and makes one column of the result. A team of work items goes
// along ITEM_SLOTS of them together, each member taking a chunk of CHUNK terms at a turn. The reads
// of BURST turns are all in flight at once.
//
// WEIGHTS(slot) is where a slot starts. Its weights are floats, or codes of so many BITS. If the
// rows are NORMALIZED, they are scaled by `gain` as they are read, and the sums by their size.
// FINISH_SLOTS(total, row, slot) stores the results of TOGETHER neighbouring slots.
#define CHUNKS (DEPTH / CHUNK)
#define TURNS ((CHUNKS + TEAM - 1) / TEAM)
#define IS_EXACT (CHUNKS % (BURST * TEAM) == 0)
#define GROUP_SLOTS (ITEMS / TEAM * ITEM_SLOTS)
const uint member = get_local_id(0) % TEAM, team = get_local_id(0) / TEAM;
const uint first_slot = group0 * GROUP_SLOTS + team * ITEM_SLOTS;
#define SLOT(n) (min(first_slot / TOGETHER + (n) / TOGETHER, SLOTS / TOGETHER - 1u) * TOGETHER \
                 + (n) % TOGETHER)

#define TERM_WORDS (CHUNK / (1 + HALVES))
#define READ_TERMS(to, from)                              \
    UNROLL for (int at = 0; at < TERM_WORDS; at += 4)     \
        vstore4(READ_QUAD((from) + at * (1 + HALVES)), 0, to + at)
#define VALUE(words, k) (!HALVES ? as_float(words[k]) \
                         : (k) % 2 ? pair_values(words[(k) / 2]).y : pair_values(words[(k) / 2]).x)

#if BITS
// Under the right exponent, a code is a float's units wherever it lies in the low half of a word.
// One subtraction then takes off both that power of two and a zero point that is whole.
#define RAISED(word, at) as_float(masked_over(word, CODE_MASK << (at), (150u - (at)) << 23))
#define CENTRED(word, at)                                                         \
    (WHOLE_ZEROS ? RAISED(word, at) - ((0x800000 >> (at)) + REAL(zeros[turn][n])) \
                 : RAISED(word, at) - (0x800000 >> (at)) - REAL(zeros[turn][n]))
#define WEIGHT(words, k) \
    CENTRED(words[(k) * BITS / 32] >> (k) * BITS % 32 / 16 * 16, (k) * BITS % 16)
#else
#define WEIGHT VALUE
#endif

float sums[ROWS][ITEM_SLOTS + NORMALIZED];
UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int n = 0; n < ITEM_SLOTS + NORMALIZED; n++) sums[row][n] = 0;

_Pragma("unroll 1") for (uint burst = 0; burst < TURNS; burst += BURST) {
#define OWN_CHUNK(turn) ((burst + (turn)) * TEAM + member)
    uint words[BURST][ITEM_SLOTS][CHUNK_WORDS];
    ELEMENT scales[BURST][ITEM_SLOTS], zeros[BURST][ITEM_SLOTS];
    uint terms[BURST][ROWS][TERM_WORDS], gains[BURST][TERM_WORDS];
    UNROLL for (int turn = 0; turn < BURST; turn++) {
        const uint chunk = IS_EXACT ? OWN_CHUNK(turn) : min(OWN_CHUNK(turn), CHUNKS - 1u);
        const uint k = chunk * CHUNK;
        UNROLL for (int n = 0; n < ITEM_SLOTS; n++) {
            READ_CHUNK(words[turn][n], WEIGHTS(SLOT(n)), chunk);
#if BITS
            scales[turn][n] = SCALE(SLOT(n), k / BLOCK);
            zeros[turn][n] = ZERO(SLOT(n), k / BLOCK);
#endif
        }
        UNROLL for (int row = 0; row < ROWS; row++)
            READ_TERMS(terms[turn][row], x + row * DEPTH + k);
#if NORMALIZED
        READ_TERMS(gains[turn], gain + k);
#endif
    }
    UNROLL for (int turn = 0; turn < BURST; turn++)
        UNROLL for (int row = 0; row < ROWS; row++) {
            float own[CHUNK], squares = 0;
            UNROLL for (int k = 0; k < CHUNK; k++) {
                own[k] = VALUE(terms[turn][row], k);
                squares += own[k] * own[k];
                if (NORMALIZED) own[k] *= VALUE(gains[turn], k);
            }
            const bool counts = IS_EXACT || OWN_CHUNK(turn) < CHUNKS;
#if NORMALIZED
            sums[row][ITEM_SLOTS] += counts ? squares : 0;
#endif
            UNROLL for (int n = 0; n < ITEM_SLOTS; n++) {
                float sum = 0;
                UNROLL for (int k = 0; k < CHUNK; k++) sum += own[k] * WEIGHT(words[turn][n], k);
                sums[row][n] += counts ? (BITS ? sum * REAL(scales[turn][n]) : sum) : 0;
            }
        }
}

// The members' sums meet in local memory, in lines whose padding spreads them over its banks.
#define LINE(team, row, n) (local_memory + (TEAM / 4 + 1) * \
    (((row) * (ITEMS / TEAM) + (team)) * (ITEM_SLOTS + NORMALIZED) + (n)))
UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int n = 0; n < ITEM_SLOTS + NORMALIZED; n++)
        ((local float *)LINE(team, row, n))[member] = sums[row][n];
barrier(CLK_LOCAL_MEM_FENCE);

for (uint task = get_local_id(0) * TOGETHER; task < ROWS * GROUP_SLOTS; task += ITEMS * TOGETHER) {
    const uint row = task / GROUP_SLOTS, own = task % GROUP_SLOTS;
    const uint slot = group0 * GROUP_SLOTS + own;
    float total[TOGETHER + NORMALIZED];
    UNROLL for (int n = 0; n < TOGETHER + NORMALIZED; n++) {
        local const float4 *line =
            LINE(own / ITEM_SLOTS, row, n < TOGETHER ? own % ITEM_SLOTS + n : ITEM_SLOTS);
        float4 quad = 0;
        UNROLL for (int other = 0; other < TEAM / 4; other++) quad += line[other];
        total[n] = sum_of_quad(quad);
    }
#if NORMALIZED
    UNROLL for (int n = 0; n < TOGETHER; n++) total[n] *= rsqrt(total[TOGETHER] / DEPTH + EPSILON);
#endif
    if (slot < SLOTS) FINISH_SLOTS(total, row, slot)
}
