// How the driver's threads come to a run. One launch makes a crew, which bears its first run's serial.
//
// Launching and waking threads is a tenth of a tiny network's run. So after a run the crew waits briefly
// for the next. The first worker opens the door for each run, and a helper that gives up closes it.
// Both do so atomically, so the first worker always knows whether it needs a new crew.

#define PATIENCE 1000
#define CYCLES_FOR_FIRST_RUN (1ul << 25)
#define CYCLES_FOR_NEXT_RUN (1ul << 20)
#define LINUX_SCHED_YIELD 24
#define READ(counter) __atomic_load_n(&(counter), __ATOMIC_ACQUIRE)
#define WRITE(counter, value) __atomic_store_n(&(counter), value, __ATOMIC_RELEASE)
#define SWAP(counter, old, new) __sync_bool_compare_and_swap(&(counter), old, new)

// Some rows of the table, to be run once. `finished` is the count of work items before them.
typedef struct {
    ulong serial, crew, start, end, finished;
} Run;

typedef struct {
    ulong door;  // Twice the latest run's serial, and 1 more once it is closed.
    ulong is_dismissed;  // Another network wants the driver's threads.
    Run latest;
} Crew;

#define HAS_LEFT(crew, door) ((door) % 2 && (door) / 2 >= (crew))

FUNCTION ulong cycles(void) {
    uint low, high;
    __asm__ volatile("rdtsc" : "=a"(low), "=d"(high));
    return (ulong)high << 32 | low;
}

// Spins briefly. After that the worker that we wait for may have lost its core, so offer it ours.
FUNCTION void relax(uint spins) {
    long call = LINUX_SCHED_YIELD;
    if (spins < PATIENCE) __builtin_ia32_pause();
    else __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
}

// Offers a run to its crew, and returns false if that has left.
FUNCTION bool announce(global Crew *shared, const Run *run) {
    WRITE(shared->latest.serial, run->serial);  // It goes first, to spoil a copy that is being made.
    WRITE(shared->latest.crew, run->crew);
    WRITE(shared->latest.start, run->start);
    WRITE(shared->latest.end, run->end);
    WRITE(shared->latest.finished, run->finished);
    for (;;) {
        const ulong door = READ(shared->door);
        if (HAS_LEFT(run->crew, door)) return false;
        if (SWAP(shared->door, door, 2 * run->serial)) return true;
    }
}

// Replaces a helper's last run with a later one, or returns false if it is time to leave.
FUNCTION bool await_run(global Crew *shared, Run *run) {
    const bool is_first = run->serial < run->crew;
    const ulong since = cycles();
    for (uint spins = 0;; spins++) {
        const ulong door = READ(shared->door);
        if (HAS_LEFT(run->crew, door)) return false;
        if (door / 2 > run->serial) {
            const Run next = {door / 2, READ(shared->latest.crew), READ(shared->latest.start),
                              READ(shared->latest.end), READ(shared->latest.finished)};
            if (READ(shared->latest.serial) == next.serial) {
                const bool is_ours = next.crew == run->crew;
                *run = next;
                return is_ours;
            }
        }
        const ulong waited = cycles() - since;
        if (is_first ? waited > CYCLES_FOR_FIRST_RUN
                     : waited > CYCLES_FOR_NEXT_RUN || READ(shared->is_dismissed))
            SWAP(shared->door, door, 2 * MAX(door / 2, run->crew) + 1);
        relax(spins);
    }
}
