/* The one thread pool, and each thread's scratch memory.
 *
 * A loop is cut into pieces, and each thread is dealt a run of them, so that it meets the same data
 * from one loop to the next. A thread that finishes takes what the others have not begun: the
 * caller never waits for a worker that is asleep or has lost its core.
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

enum { MAX_THREADS = 256, PIECES_PER_THREAD = 4, ALIGNMENT = 64 };
/* Long enough to bridge the Python between two graphs, short enough to leave Paddle the cores. */
enum { SPIN_NANOSECONDS = 500000 };
/* A large scratch buffer is freed after so many runs in a row that needed less than half of it. */
enum { LARGE_BYTES = 4 << 20, IDLE_RUNS = 4 };

/* Set by the toolchain: the function that gives Paddle's count, or else a fixed count. */
SOT_EXPORT int (*sot_ask_thread_count)(void);
SOT_EXPORT int sot_fixed_thread_count = 1;
static atomic_int chosen_thread_count; /* Overrides both, unless it is 0. */
static int quota;

typedef struct {
    void *data;
    int64_t bytes;
    int idle_runs;
} buffer;

static pthread_key_t buffers_key;
static buffer worker_buffers[MAX_THREADS][SOT_SLOTS];

static struct {
    atomic_int taken; /* By the one caller that the pool serves at a time. */
    int workers;
    sot_body *body;
    void *context;
    int64_t count, pieces;
    atomic_int threads, sleepers, holds_large_buffers;
    atomic_uint round;
    _Alignas(ALIGNMENT) atomic_int unfinished;
    struct {
        _Alignas(ALIGNMENT) atomic_uint range; /* The next piece << 16 | the end. */
    } dealt[MAX_THREADS];
} pool;

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;
static _Thread_local int in_loop, worker_number;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* The loop's fields are read only while a piece is held, which keeps the caller from moving on. */
static void run_pieces(int self, int threads) {
    for (int i = 0; i < threads; i++) {
        atomic_uint *range = &pool.dealt[(self + i) % threads].range;
        unsigned seen = atomic_load(range);
        while (seen >> 16 < (seen & 0xffff)) {
            if (!atomic_compare_exchange_weak(range, &seen, seen + (1 << 16))) continue;
            int64_t piece = seen >> 16, count = pool.count, pieces = pool.pieces;
            pool.body(pool.context, count * piece / pieces, count * (piece + 1) / pieces);
            atomic_fetch_sub(&pool.unfinished, 1);
            seen = atomic_load(range);
        }
    }
}

static void await_round_after(unsigned round, int spin) {
    for (int64_t end = nanoseconds() + SPIN_NANOSECONDS; spin && nanoseconds() < end;) {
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
    int self = (int)(intptr_t)argument;
    in_loop = 1, worker_number = self;
    for (;;) {
        unsigned round = atomic_load(&pool.round);
        int threads = atomic_load(&pool.threads);
        if (self < threads) run_pieces(self, threads);
        await_round_after(round, self < threads);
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
    for (pthread_t thread; pool.workers < count; pool.workers++) {
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)(pool.workers + 1))) break;
#ifdef __linux__
        pthread_setaffinity_np(thread, sizeof cpus, &cpus);
#endif
        pthread_detach(thread);
    }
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

static void parallel(int64_t count, sot_body *body, void *context) {
    int threads = thread_count();
    if (threads == 1 || atomic_exchange(&pool.taken, 1)) {
        body(context, 0, count);
        return;
    }
    if (pool.workers < threads - 1) start_workers(threads - 1);
    int pieces = count < threads * PIECES_PER_THREAD ? (int)count : threads * PIECES_PER_THREAD;
    pool.body = body, pool.context = context, pool.count = count, pool.pieces = pieces;
    atomic_store(&pool.unfinished, pieces);
    atomic_store(&pool.threads, threads);
    for (int i = 0; i < threads; i++)
        atomic_store(&pool.dealt[i].range,
                     (pieces * i / threads) << 16 | pieces * (i + 1) / threads);
    atomic_fetch_add(&pool.round, 1);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake_up);
        pthread_mutex_unlock(&sleep_lock);
    }
    in_loop = 1;
    run_pieces(0, threads);
    in_loop = 0;
    for (unsigned spins = 1; atomic_load(&pool.unfinished); spins++, sot_relax())
        if (spins % 1024 == 0) sched_yield();
    atomic_store(&pool.taken, 0);
}

static void forget_workers(void) {
    __builtin_memset(&pool, 0, sizeof pool);
    __builtin_memset(worker_buffers, 0, sizeof worker_buffers); /* One may have been changing. */
    sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    wake_up = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

static void *scratch(enum sot_slot slot, int64_t bytes) {
    buffer *buffers =
        worker_number ? worker_buffers[worker_number] : pthread_getspecific(buffers_key);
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
    /* Workers touch their buffers only while a caller has the pool. */
    if (!atomic_load(&pool.holds_large_buffers) || atomic_exchange(&pool.taken, 1)) return;
    int is_left = 0;
    for (int i = 1; i <= pool.workers; i++) is_left |= trim_buffers(worker_buffers[i]);
    atomic_store(&pool.holds_large_buffers, is_left);
    atomic_store(&pool.taken, 0);
}

static void free_buffers(void *buffers) {
    for (int slot = 0; slot < SOT_SLOTS; slot++) free(((buffer *)buffers)[slot].data);
    free(buffers);
}

SOT_EXPORT sot_services sot_entry = {thread_count, parallel, scratch, 512 << 10, set_threads, trim};

__attribute__((constructor)) static void initialise(void) {
    quota = cpu_quota();
    pthread_key_create(&buffers_key, free_buffers);
    pthread_atfork(NULL, NULL, forget_workers);
#ifdef _SC_LEVEL2_CACHE_SIZE
    long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (bytes >= 256 << 10 && bytes <= 4 << 20) sot_entry.level2_bytes = bytes;
#endif
}
