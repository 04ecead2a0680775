/* Follows threads.c in one file. Several callers use the pool at once; it prints what went wrong. */
#include <stdio.h>

enum { CALLERS = 5, ROUNDS = 150, MOST = 700 };
static const int given[CALLERS] = {16, 16, 2, 5, 1};
static _Thread_local int own_count;
static atomic_int faults;

static int ask(void) { return own_count; }

typedef struct {
    int counts[MOST]; /* Plain memory, so that the sanitizer sees any missing order. */
    atomic_int has_helped[MAX_THREADS], scratch_bytes;
} tally;

static void fail(const char *message) {
    if (!atomic_fetch_add(&faults, 1)) puts(message);
}

static void count_each(void *context, int64_t begin, int64_t end) {
    tally *t = context;
    atomic_store(&t->has_helped[worker_number], 1);
    char *memory = scratch(SOT_IMAGE, t->scratch_bytes);
    memory[0] = memory[t->scratch_bytes - 1] = 1;
    if (thread_count() != 1) fail("a loop inside a loop would be split");
    for (; begin < end; begin++) t->counts[begin]++;
    sched_yield(); /* With few cores, others get a turn in mid-loop. */
}

static void *call(void *argument) {
    own_count = given[(intptr_t)argument];
    for (int round = 0; round < ROUNDS; round++) {
        const int size = 2 + round * 37 % (round % 2 ? 20 : MOST - 2);
        tally t = {.scratch_bytes = round % 50 ? 100 : 2 * LARGE_BYTES};
        parallel(size, count_each, &t);
        trim();
        int threads = 0;
        for (int i = 0; i < MAX_THREADS; i++) threads += t.has_helped[i];
        if (threads > own_count) fail("a caller has used more threads than it was given");
        for (int i = 0; i < MOST; i++)
            if (t.counts[i] != (i < size)) fail("an index has not run exactly once");
    }
    return NULL;
}

static atomic_int missing;

static void meet(void *context, int64_t begin, int64_t end) {
    atomic_fetch_sub(&missing, 1);
    for (time_t start = time(0); atomic_load(&missing); sched_yield())
        if (time(0) > start + 60) return fail("two callers' loops have not run side by side");
}

static void *call_to_meet(void *unused) {
    own_count = 8;
    parallel(8, meet, NULL);
    return NULL;
}

static void run_all(int count, void *(*function)(void *)) {
    pthread_t callers[CALLERS];
    for (intptr_t i = 0; i < count; i++) pthread_create(&callers[i], NULL, function, (void *)i);
    for (int i = 0; i < count; i++) pthread_join(callers[i], NULL);
}

int main(void) {
    sot_ask_thread_count = ask;
    quota = cores = 16;
    missing = 16;
    run_all(2, call_to_meet);
    run_all(CALLERS, call);
    if (pool.workers > 15) fail("there are more workers than cores for them");
    return faults != 0;
}
