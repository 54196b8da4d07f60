// Runs steps `start` to `end` of a table in one launch. CALLS has a case for each step's function.
//
// A work group is a worker, and takes its share of a step's own work groups. Steps that do not
// depend on each other make a phase, and run side by side. Before a worker starts on a phase, it
// waits until all who worked on the one before have signed off. That would never end if one of them
// had yet to be started, so the workers are only those groups that enrol while the door is open:
// they are running, however few the device has room for. This is Sorensen's occupancy discovery.

typedef struct {
    ulong offset;
    uint buffer, early_bytes;  // So much of a constant is asked for before the wait.
} Argument;

typedef struct {
    ushort function, groups;
    uint before;  // The work groups of the phase's earlier steps.
} Header;

typedef struct {
    Header header;
    Argument arguments[MOST_ARGUMENTS];
} Step;

// Each counter has a cache line to itself, as many work groups watch it.
typedef struct {
    uint value, rest_of_line[LINE_WORDS - 1];
} Counter;

// A launch counts in one of two banks, and clears the other for the next launch.
typedef struct {
    uint arrivals[UNIT_SLOTS];
    Counter door, workers, signed_off[STEP_COUNT];
} Bank;

#if PTX_LEVEL >= 70
// Whoever peeks at a count also sees what was written before it was signed. OpenCL C's own fences
// promise that within a work group only, so the portable forms are for a simulator.
FUNCTION void sign_off(global Counter *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"((ulong)counter) : "memory");
}
FUNCTION uint peek(global Counter *counter) {
    uint value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(value) : "l"((ulong)counter) : "memory");
    return value;
}
// A peek empties the compute unit's cache, which another worker is using. So it comes only once.
FUNCTION void await(global Counter *counter, uint count) {
    while (*(volatile global uint *)counter < count);
    peek(counter);
}
FUNCTION uint compute_unit(void) {
    uint number;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
    return number;
}
#else
FUNCTION void sign_off(global Counter *counter) { atomic_inc(&counter->value); }
FUNCTION uint peek(global Counter *counter) { return atomic_or(&counter->value, 0); }
FUNCTION void await(global Counter *counter, uint count) { while (peek(counter) < count); }
FUNCTION uint compute_unit(void) { return get_group_id(0); }
#endif

// Starts to bring one of so many shares of an array into the cache.
FUNCTION void fetch_early(global const char *array, uint bytes, uint share, uint shares) {
    const uint lines = bytes / 128, each = (lines + shares - 1) / shares, first = share * each;
    if (first >= lines) return;
    const uint size = min(each, lines - first) * 128;
#if PTX_LEVEL >= 90
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :: "l"((ulong)(array + first * 128) & ~15ul), "r"(size));
#else
    prefetch(array + first * 128, size);
#endif
}

// The door counts groups that are first on their compute unit, and above them the others.
#define OTHER 0x8000u
#define CLOSED 0x40000000u
#define ENTERED(door) ((door) % OTHER + (door) / OTHER)
#define PATIENCE 128  // Looks at the door, with nobody arriving, before it is closed.

// Returns this group's number among the workers, and their count, which is 0 if it came too late.
// Those that are first on their units get the low numbers, which spreads a small step evenly.
FUNCTION uint2 enrol(global Bank *bank) {
    const bool is_first = atomic_inc(bank->arrivals + compute_unit() % UNIT_SLOTS) == 0;
    const uint before = atomic_add(&bank->door.value, is_first ? 1 : OTHER);
    if (before & CLOSED) return 0;
    if (before == 0) {
        for (uint seen = 1, waited = 0; seen < get_num_groups(0) && waited < PATIENCE;) {
            const uint door = peek(&bank->door);
            waited = ENTERED(door) == seen ? waited + 1 : 0;
            seen = ENTERED(door);
        }
        const uint door = atomic_or(&bank->door.value, CLOSED);
        atomic_xchg(&bank->workers.value, ENTERED(door));
    }
    uint workers;
    while (!(workers = peek(&bank->workers)));
    return (uint2)(is_first ? before % OTHER : workers - 1 - before / OTHER, workers);
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void run_chain(global const Step *restrict table, global Bank *banks, uint4 range, PARAMETERS) {
    LOCAL_MEMORY(LOCAL_QUADS);
    global char *local buffers[BUFFERS];
    global char *local pointers[MOST_ARGUMENTS];
    local Header headers[GROUP];
    local uint2 enrolled;
    const uint item = get_local_id(0), start = range.x, end = range.y;
    global Bank *bank = banks + range.z;

    if (item == 0) enrolled = enrol(bank);
    if (item == GROUP - 1) { LIST_BUFFERS }
    for (uint word = get_global_id(0); word < sizeof(Bank) / 4; word += get_global_size(0))
        ((global uint *)(banks + 1 - range.z))[word] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint worker = enrolled.x, workers = enrolled.y;
    if (!workers) return;

    // A phase is signed off in the counter of its first step.
    uint phase = start, signatures = 0, last_phase = start, due = 0;
    for (uint index = start; index < end; index++) {
        if ((index - start) % GROUP == 0) {
            barrier(CLK_LOCAL_MEM_FENCE);
            headers[item] = table[min(index + item, end - 1)].header;
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        const Header step = headers[(index - start) % GROUP];
        if (step.before == 0) last_phase = phase, due = signatures, phase = index, signatures = 0;
        const uint busy = min((uint)step.groups, workers);
        const uint place = (worker + workers - step.before % workers) % workers;
        signatures += busy;
        if (place >= busy) continue;

        if (item < MOST_ARGUMENTS) {
            const Argument own = table[index].arguments[item];
            pointers[item] = buffers[own.buffer] + own.offset;
            if (own.early_bytes) fetch_early(pointers[item], own.early_bytes, place, busy);
        }
        if (item == GROUP - 1 && due) await(bank->signed_off + last_phase, due);
        due = 0;
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        for (uint group = place; group < step.groups; group += workers) {
            switch (step.function) { CALLS }
            barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        }
        if (item == GROUP - 1) sign_off(bank->signed_off + phase);
    }
}
