// Walks a table of steps, with every worker helping in each. CALLS has the functions' cases.
//
// A worker claims work items one by one, starting at its own share so that it meets the same rows
// in step after step, then waits for those that others have claimed. It never waits for an item
// that nobody is running, so the first alone can finish. The counters only grow, so a worker that
// starts late, even after the run has ended, finds the finished steps claimed and passes them by.

typedef struct {
    ulong length, function, sizes[3], addresses[];
} Step;

typedef struct {
    ulong finished, entry, rest_of_line[6];
    Crew crew;
    ulong rest_of_crews_line;
    ulong claims[];  // For each work item, what `finished` is after the last step that took it.
} Progress;

typedef struct {
    ulong table, progress, workers;
    Run run;
} Range;

static __attribute__((noinline)) void run_item(global const Step *step, uint item) {
    const uint across = step->sizes[0], down = step->sizes[1];
    const int id0 = item % across, id1 = item / across % down, id2 = item / across / down;
    global const ulong *addresses = step->addresses;
    switch (step->function) { CALLS }
}

static __attribute__((noinline)) void work(const Range *range, uint worker) {
    global Progress *progress = (global Progress *)range->progress;
    ulong due = range->run.finished;
    for (ulong row = range->run.start; row < range->run.end;) {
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
            if (last < due && SWAP(progress->claims[item], last, due)) {
                run_item(step, item);
                done++;
            }
        }
        if (done) __atomic_fetch_add(&progress->finished, done, __ATOMIC_RELEASE);
        for (uint spins = 0; READ(progress->finished) < due; spins++) relax(spins);
        row += step->length;
    }
}

// The first worker does one run. It returns false, having done nothing, if the crew of earlier runs
// has left. Without a new crew's help it goes on alone. The others do as many runs as they meet.
__attribute__((noinline, used, visibility("hidden"))) bool serve(const Range *given, uint worker) {
    Range range = *given;
    global Crew *crew = &((global Progress *)range.progress)->crew;
    if (worker) {
        range.run.serial--;
        while (await_run(crew, &range.run)) work(&range, worker);
        return true;
    }
    const bool is_new = range.run.crew == range.run.serial;
    if (range.workers > 1 && !announce(crew, &range.run) && !is_new) return false;
    work(&range, 0);
    return true;
}

// The driver's threads are the workers from 1 on. The first is the thread that runs the network.
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void run_steps(Range range) {
    // That thread calls `entry(range, 0, stack)`, which is `serve` on a stack that is large enough.
    ulong entry;
    __asm__ volatile("lea 1f(%%rip), %0; jmp 2f\n"
                     "1: push %%rbp; mov %%rsp, %%rbp; mov %%rdx, %%rsp; call serve; leave; ret\n"
                     "2:"
                     : "=r"(entry));
    if (range.run.serial) serve(&range, get_global_id(0) + 1);
    else ((global Progress *)range.progress)->entry = entry;
}
