/* Cuts a product with packed weights among threads, and each thread's part into blocks.
 *
 * Strips of a pass along a block of columns that stays in the level 2 cache. Weights come from
 * memory, and lie in the order of their use, so meanwhile the tiles fetch the block that is next.
 */
#ifndef SOT_TASKS_H
#define SOT_TASKS_H

#include "gemm/packed.h"

enum { UNIT = PANEL > GROUP ? PANEL : GROUP }; /* Blocks start at multiples of it. */

typedef struct {
    int64_t top, bottom, left, right;
} region;

/* What to fetch next, and how far to move on after each fetch. */
typedef struct {
    const char *next;
    int64_t step;
} fetcher;

SOT_INLINE void fetch_next(fetcher *f) {
    __builtin_prefetch(f->next, 0, 2);
    f->next += f->step;
}

/* Defined by the file that includes this one. */
static void multiply_block(const sot_product *p, region block);

typedef struct {
    const sot_product *product;
    int64_t rows, columns, across; /* Of a task, and the tasks in a row. */
} tasks;

static void run_tasks(void *context, int64_t begin, int64_t end) {
    const tasks *t = context;
    const sot_product *p = t->product;
    const int64_t column_bytes = max(words_in(p->k), 1) * 4, cache = sot_runtime->level2_bytes;
    /* With few strips, waiting for the first block is much of the time, so blocks are narrow. */
    const int64_t block_bytes = t->rows > 256 ? cache / 2 : t->rows > 32 ? cache / 8 : cache / 16;
    /* A single strip uses each weight once, and streams them all. */
    const int64_t width =
        t->rows <= 2 ? t->columns : even_piece(t->columns, block_bytes / column_bytes, UNIT);
    /* The rows that are read again for each block should at least stay in the level 3 cache. */
    const int64_t height = even_piece(t->rows, max(4 * cache / max(p->k * 4, 1), 192), 12);
    for (int64_t task = begin; task < end; task++) {
        const int64_t top = task / t->across * t->rows, bottom = min(top + t->rows, p->m);
        const int64_t left = task % t->across * t->columns, right = min(left + t->columns, p->n);
        for (int64_t i = top; i < bottom; i += height)
            for (int64_t j = left; j < right; j += width)
                multiply_block(p, (region){i, min(i + height, bottom), j, min(j + width, right)});
    }
}

/* Threads share the smaller operand, and divide the other. */
static void multiply_in_tasks(const sot_product *p) {
    if (!p->m || !p->n) return;
    const int64_t cost = fma_cycles(max(p->m, 8) * max(p->n, LANES) * max(p->k, 8));
    const int64_t threads =
        cost < SOT_PARALLEL_CYCLES ? 1 : min(sot_threads(), cost * 2 / SOT_PARALLEL_CYCLES);
    tasks t = {p, p->m, p->n, 1};
    for (int64_t down = 1, least = INT64_MAX; threads > 1 && down <= threads; down++) {
        const int64_t rows = min(round_up(ceil_div(p->m, down), TILE_ROWS), p->m);
        const int64_t columns = min(round_up(ceil_div(p->n, threads / down), UNIT), p->n);
        const int64_t work = (rows + LANES) * (columns + LANES / 2);
        if (work < least) least = work, t = (tasks){p, rows, columns, ceil_div(p->n, columns)};
    }
    sot_parallel(ceil_div(p->m, t.rows) * t.across, cost, run_tasks, &t);
}

#endif
