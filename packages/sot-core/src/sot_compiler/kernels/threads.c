/* The one thread pool, and each thread's scratch memory.
 *
 * A loop is cut into pieces, and each thread is dealt a run of them, so that it meets the same data
 * from one loop to the next. A thread that finishes takes what the others have not begun: the
 * caller never waits for a worker that is asleep or has lost its core.
 *
 * Several callers may each have a loop under way. Each is given its own workers while there are
 * cores for them, and shares them beyond that. It always works on its own loop, so none can starve.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "cores.h"
#include "kernels.h"

enum { MAX_THREADS = 256, MAX_CALLERS = 32, PIECES_PER_THREAD = 8, ALIGNMENT = 64 };
/* Long enough to bridge the Python between two graphs, short enough to leave Paddle the cores. */
enum { SPIN_NANOSECONDS = 500000 };
/* A large scratch buffer is freed after so many runs in a row that needed less than half of it. */
enum { LARGE_BYTES = 4 << 20, IDLE_RUNS = 4 };

/* Set by the toolchain: the function that gives Paddle's count, or else a fixed count. */
SOT_EXPORT int (*sot_ask_thread_count)(void);
SOT_EXPORT int sot_fixed_thread_count = 1;
static atomic_int chosen_thread_count; /* Overrides both, unless it is 0. */
static int quota, cores;

typedef struct {
    void *data;
    int64_t bytes;
    int idle_runs;
} buffer;

static pthread_key_t buffers_key;

/* Who works on a loop: its caller, and `threads` - 1 workers from `first` on, in a ring of `ring`. */
typedef union {
    struct {
        uint32_t turn; /* Tells this loop from the earlier ones in the same place. */
        uint32_t threads : 10, first : 10, ring : 10;
    };
    uint64_t word;
} crew;

typedef struct {
    _Alignas(ALIGNMENT) atomic_int helpers; /* How many workers it wants; 0 if the place is free. */
    _Atomic uint64_t crew;
    sot_body *body;
    void *context;
    int64_t count, pieces;
    _Alignas(ALIGNMENT) atomic_int unfinished;
    struct {
        _Alignas(ALIGNMENT) _Atomic uint64_t range; /* The turn << 32 | the next piece << 16 | the end. */
    } dealt[MAX_THREADS];
} loop;

static struct {
    _Alignas(ALIGNMENT) atomic_uint round;
    atomic_int workers, places, sleepers, holds_large_buffers;
    loop loops[MAX_CALLERS];
    struct {
        _Alignas(ALIGNMENT) atomic_int is_in_use; /* By the worker, or by a caller that trims them. */
        buffer buffers[SOT_SLOTS];
    } scratch[MAX_THREADS];
} pool;

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;
static _Thread_local int in_loop, worker_number;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* The loop's fields are read only while a piece is held, which keeps the caller from moving on. */
static void run_pieces(loop *l, crew c, int seat) {
    atomic_int *scratch_is_in_use = &pool.scratch[worker_number].is_in_use;
    int done = 0;
    for (int i = 0; i < c.threads; i++) {
        _Atomic uint64_t *range = &l->dealt[(seat + i) % c.threads].range;
        uint64_t seen = atomic_load(range);
        while (seen >> 32 == c.turn && (seen >> 16 & 0xffff) < (seen & 0xffff)) {
            if (!atomic_compare_exchange_weak(range, &seen, seen + (1 << 16))) continue;
            if (!done++ && worker_number)
                while (atomic_exchange(scratch_is_in_use, 1)) sched_yield();
            int64_t piece = seen >> 16 & 0xffff, count = l->count, pieces = l->pieces;
            l->body(l->context, count * piece / pieces, count * (piece + 1) / pieces);
            seen = atomic_load(range);
        }
    }
    if (!done) return;
    if (worker_number) atomic_store(scratch_is_in_use, 0);
    atomic_fetch_sub(&l->unfinished, done);
}

static void await_round_after(unsigned round, int64_t end_of_spin) {
    while (nanoseconds() < end_of_spin) {
        for (int i = 0; i < 256; i++, sot_relax())
            if (atomic_load(&pool.round) != round) return;
        sched_yield();
    }
    pthread_mutex_lock(&sleep_lock);
    atomic_fetch_add(&pool.sleepers, 1);
    while (atomic_load(&pool.round) == round) pthread_cond_wait(&wake_up, &sleep_lock);
    atomic_fetch_sub(&pool.sleepers, 1);
    pthread_mutex_unlock(&sleep_lock);
}

static void *work(void *argument) {
    const int self = (int)(intptr_t)argument;
    in_loop = 1, worker_number = self;
    uint32_t turns[MAX_CALLERS] = {0}; /* The last loop that it has seen in each place. */
    for (int64_t end_of_spin = 0;;) {
        const unsigned round = atomic_load(&pool.round);
        const int places = atomic_load(&pool.places);
        for (int i = 0; i < places; i++) {
            const int place = (round + i) % places; /* No caller always comes first. */
            const crew c = {.word = atomic_load(&pool.loops[place].crew)};
            if (c.turn == turns[place] || self > c.ring) continue;
            turns[place] = c.turn;
            const int seat = 1 + (self - 1 + c.ring - c.first) % c.ring;
            if (seat >= c.threads) continue;
            run_pieces(&pool.loops[place], c, seat);
            end_of_spin = nanoseconds() + SPIN_NANOSECONDS;
        }
        await_round_after(round, end_of_spin);
    }
    return NULL;
}

/* If a thread cannot be started, the others take its pieces. */
static void start_workers(int count) {
#ifdef __linux__
    const cpu_set_t cpus = allowed_cpus();
#endif
    sigset_t all, before;
    sigfillset(&all); /* Signals are for Python's threads. */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_mutex_lock(&start_lock);
    for (pthread_t thread; pool.workers < count; pool.workers++) {
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)(pool.workers + 1))) break;
#ifdef __linux__
        pthread_setaffinity_np(thread, sizeof cpus, &cpus);
#endif
        pthread_detach(thread);
    }
    pthread_mutex_unlock(&start_lock);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int thread_count(void) {
    if (in_loop) return 1;
    int count = atomic_load_explicit(&chosen_thread_count, memory_order_relaxed);
    if (!count) {
        count = sot_ask_thread_count ? sot_ask_thread_count() : sot_fixed_thread_count;
        if (count > quota) count = quota; /* Threads that spin would use it up. */
    }
    return count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : count;
}

static void set_threads(int count) {
    if (count < 1) count = cpu_count() < quota ? cpu_count() : quota;
    atomic_store(&chosen_thread_count, count);
}

static int piece_count(int64_t count, int threads) {
    return count < threads * PIECES_PER_THREAD ? (int)count : threads * PIECES_PER_THREAD;
}

/* The first free place for a loop, if there is one. */
static loop *take_place(int helpers) {
    for (int place = 0; place < MAX_CALLERS; place++) {
        int none = 0;
        if (!atomic_compare_exchange_strong(&pool.loops[place].helpers, &none, helpers)) continue;
        for (int seen = atomic_load(&pool.places); seen <= place;)
            atomic_compare_exchange_weak(&pool.places, &seen, place + 1);
        return &pool.loops[place];
    }
    return NULL;
}

/* Takes the workers after those of the loops in earlier places. The callers need cores too. */
static crew crew_for(loop *l, int threads) {
    int before = 0, wanted = 0, callers = 0;
    for (int place = 0, places = atomic_load(&pool.places); place < places; place++) {
        const int helpers = atomic_load_explicit(&pool.loops[place].helpers, memory_order_relaxed);
        if (&pool.loops[place] < l) before += helpers;
        wanted += helpers, callers += helpers > 0;
    }
    int ring = wanted < cores - callers ? wanted : cores - callers;
    if (ring < threads - 1) ring = threads - 1;
    crew c = {.word = atomic_load_explicit(&l->crew, memory_order_relaxed)};
    c.turn++, c.threads = threads, c.first = before % ring, c.ring = ring;
    return c;
}

static void parallel(int64_t count, sot_body *body, void *context) {
    const int threads = thread_count();
    loop *l = threads > 1 ? take_place(threads - 1) : NULL;
    if (!l) {
        body(context, 0, count);
        return;
    }
    const crew c = crew_for(l, threads);
    if (atomic_load(&pool.workers) < c.ring) start_workers(c.ring);
    const int pieces = piece_count(count, threads);
    l->body = body, l->context = context, l->count = count, l->pieces = pieces;
    atomic_store_explicit(&l->unfinished, pieces, memory_order_relaxed);
    /* Rounded up, so that the first of a few pieces is the caller's. */
    for (int i = 0, next = 0; i < threads; i++) {
        const int end = (pieces * (i + 1) + threads - 1) / threads;
        const uint64_t range = (uint64_t)c.turn << 32 | next << 16 | end;
        atomic_store_explicit(&l->dealt[i].range, range, memory_order_release);
        next = end;
    }
    atomic_store_explicit(&l->crew, c.word, memory_order_release);
    atomic_fetch_add(&pool.round, 1);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake_up);
        pthread_mutex_unlock(&sleep_lock);
    }
    in_loop = 1;
    run_pieces(l, c, 0);
    in_loop = 0;
    for (unsigned spins = 1; atomic_load(&l->unfinished); spins++, sot_relax())
        if (spins % 1024 == 0) sched_yield();
    atomic_store_explicit(&l->helpers, 0, memory_order_release);
}

static void forget_workers(void) {
    /* Only what has been used, since clearing the rest would give it memory. */
    __builtin_memset(pool.loops, 0, pool.places * sizeof *pool.loops);
    __builtin_memset(pool.scratch, 0, sizeof pool.scratch); /* One may have been changing. */
    pool.workers = pool.places = pool.sleepers = pool.holds_large_buffers = 0;
    start_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    wake_up = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

static void *scratch(enum sot_slot slot, int64_t bytes) {
    buffer *buffers =
        worker_number ? pool.scratch[worker_number].buffers : pthread_getspecific(buffers_key);
    if (!buffers) {
        if (!(buffers = calloc(SOT_SLOTS, sizeof *buffers))) return NULL;
        pthread_setspecific(buffers_key, buffers);
    }
    buffer *held = &buffers[slot];
    if (!held->data || held->bytes < bytes) {
        free(held->data);
        *held = (buffer){NULL, bytes ? bytes : 1};
        if (posix_memalign(&held->data, ALIGNMENT, held->bytes)) held->data = NULL;
    }
    if (bytes >= held->bytes / 2) held->idle_runs = 0;
    if (held->bytes > LARGE_BYTES && worker_number) atomic_store(&pool.holds_large_buffers, 1);
    return held->data;
}

/* Returns whether a large buffer is left. */
static int trim_buffers(buffer *buffers) {
    int is_left = 0;
    for (buffer *held = buffers; buffers && held != buffers + SOT_SLOTS; held++) {
        if (held->bytes <= LARGE_BYTES) continue;
        if (++held->idle_runs <= IDLE_RUNS) {
            is_left = 1;
            continue;
        }
        free(held->data);
        *held = (buffer){0};
    }
    return is_left;
}

static void trim(void) {
    trim_buffers(pthread_getspecific(buffers_key));
    if (!atomic_load(&pool.holds_large_buffers)) return;
    atomic_store(&pool.holds_large_buffers, 0);
    for (int i = 1, workers = atomic_load(&pool.workers); i <= workers; i++) {
        int is_left = atomic_exchange(&pool.scratch[i].is_in_use, 1); /* By another caller's loop. */
        if (!is_left) {
            is_left = trim_buffers(pool.scratch[i].buffers);
            atomic_store(&pool.scratch[i].is_in_use, 0);
        }
        if (is_left) atomic_store(&pool.holds_large_buffers, 1);
    }
}

static void free_buffers(void *buffers) {
    for (int slot = 0; slot < SOT_SLOTS; slot++) free(((buffer *)buffers)[slot].data);
    free(buffers);
}

SOT_EXPORT sot_services sot_entry = {thread_count, parallel, scratch, 512 << 10, set_threads, trim};

__attribute__((constructor)) static void initialise(void) {
    quota = cpu_quota();
    cores = cpu_count() < quota ? cpu_count() : quota;
    if (cores > MAX_THREADS) cores = MAX_THREADS;
    pthread_key_create(&buffers_key, free_buffers);
    pthread_atfork(NULL, NULL, forget_workers);
#ifdef _SC_LEVEL2_CACHE_SIZE
    long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (bytes >= 256 << 10 && bytes <= 4 << 20) sot_entry.level2_bytes = bytes;
#endif
}
