// Walks a table of steps, with every worker helping in each. CALLS has the functions' cases.
//
// A worker claims work items one by one, starting at its own share so that it meets the same rows
// in step after step, then waits for those that others have claimed. It never waits for an item
// that nobody is running, so the first alone can finish. The counters only grow, so a worker that
// starts late, even after the run has ended, finds the finished steps claimed and passes them by.

#define PATIENCE 1000
#define MOST_SPINS_FOR_START 30000
#define LINUX_SCHED_YIELD 24
#define READ(counter) __atomic_load_n(&(counter), __ATOMIC_ACQUIRE)

typedef struct {
    ulong length, function, sizes[3], addresses[];
} Step;

typedef struct {
    ulong finished, entry, started, rest_of_line[5];
    ulong claims[];  // For each work item, what `finished` is after the last step that took it.
} Progress;

typedef struct {
    ulong table, progress, start, end, finished, workers, serial;
} Range;

static __attribute__((noinline)) void run_item(global const Step *step, uint item) {
    const uint across = step->sizes[0], down = step->sizes[1];
    const int id0 = item % across, id1 = item / across % down, id2 = item / across / down;
    global const ulong *addresses = step->addresses;
    switch (step->function) { CALLS }
}

// Spins briefly. After that the worker that we wait for may have lost its core, so offer it ours.
FUNCTION void relax(uint spins) {
    long call = LINUX_SCHED_YIELD;
    if (spins < PATIENCE) __builtin_ia32_pause();
    else __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
}

// Only the first worker starts a run. An exception may keep it away after the others are launched.
FUNCTION bool joins(global Progress *progress, ulong serial, uint worker) {
    if (!worker) __atomic_store_n(&progress->started, serial, __ATOMIC_RELEASE);
    for (uint spins = 0; READ(progress->started) < serial && spins < MOST_SPINS_FOR_START; spins++)
        relax(spins);
    return READ(progress->started) == serial;
}

__attribute__((noinline, used, visibility("hidden"))) void work(const Range *range, uint worker) {
    global Progress *progress = (global Progress *)range->progress;
    if (!joins(progress, range->serial, worker)) return;
    ulong due = range->finished;
    for (ulong row = range->start; row < range->end;) {
        global const Step *step = (global const Step *)((global const ulong *)range->table + row);
        const uint items = step->sizes[0] * step->sizes[1] * step->sizes[2];
        const uint first = (ulong)worker * items / range->workers;
        const uint own = (ulong)(worker + 1) * items / range->workers - first;
        due += items;

        uint done = 0;
        // A step of one item is left to the first worker, whose cache has the steps before it.
        NO_UNROLL for (uint i = 0; i < (items == 1 && worker ? 0 : items); i++) {
            // Beyond its own share a worker goes backwards, to meet the owner and not to chase it.
            const uint item = i < own ? first + i : (first + items - 1 - (i - own)) % items;
            ulong last = __atomic_load_n(&progress->claims[item], __ATOMIC_RELAXED);
            if (last < due && __sync_bool_compare_and_swap(&progress->claims[item], last, due)) {
                run_item(step, item);
                done++;
            }
        }
        if (done) __atomic_fetch_add(&progress->finished, done, __ATOMIC_RELEASE);
        for (uint spins = 0; READ(progress->finished) < due; spins++) relax(spins);
        row += step->length;
    }
}

// The driver's threads are the workers from 1 on. The first is the thread that runs the network.
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void run_steps(Range range) {
    // That thread calls `entry(range, 0, stack)`, which is `work` on a stack that is large enough.
    ulong entry;
    __asm__ volatile("lea 1f(%%rip), %0; jmp 2f\n"
                     "1: push %%rbp; mov %%rsp, %%rbp; mov %%rdx, %%rsp; call work; leave; ret\n"
                     "2:"
                     : "=r"(entry));
    if (range.start == range.end) ((global Progress *)range.progress)->entry = entry;
    work(&range, get_global_id(0) + 1);
}
