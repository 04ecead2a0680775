/* Cuts products into tasks for threads, and fetches the operands of those to come. */
#ifndef SOT_GRIDS_H
#define SOT_GRIDS_H

#include "real.h"

typedef struct {
    int64_t rows, columns; /* Of a task. */
    int64_t down, across;  /* The tasks along each side of c. */
} task_grid;

/* As many as so many cycles of work are worth waking. */
SOT_INLINE int64_t threads_for(int64_t cost) {
    return cost < SOT_PARALLEL_CYCLES ? 1 : min(sot_threads(), cost * 2 / SOT_PARALLEL_CYCLES);
}

/* The tasks to make of each product of a batch. Many threads seldom finish together, so each gets
 * several tasks if those are long. */
SOT_INLINE int64_t tasks_for_each(int64_t items, int64_t threads, int64_t cost) {
    if (items % threads == 0 || items >= 4 * threads) return 1;
    return threads > 4 ? threads * max(min(cost / (3 * threads * SOT_PARALLEL_CYCLES), 3), 1) : threads;
}

/* Into at most so many. It takes the grid whose largest task is cheapest, counting what each has to
 * fetch and pack. Columns go in sixteens, which is a group of packed weights and a cache line. */
SOT_INLINE task_grid cut_into_tasks(const sot_product *p, int64_t count) {
    task_grid best = {p->m, p->n, 1, 1};
    for (int64_t down = 1, least = INT64_MAX; count > 1 && down <= count; down++) {
        const int64_t rows = min(round_up(ceil_div(p->m, down), 2), p->m);
        const int64_t columns = min(round_up(ceil_div(p->n, count / down), 16), p->n);
        const int64_t cost = (rows + LANES) * (columns + LANES / 2);
        if (cost >= least) continue;
        least = cost, best = (task_grid){rows, columns, ceil_div(p->m, rows), ceil_div(p->n, columns)};
    }
    return best;
}

/* One of so many shares of a matrix whose rows or columns are contiguous. */
SOT_INLINE void fetch_share(sot_matrix x, int64_t rows, int64_t columns, int64_t share, int64_t shares) {
    const int is_by_rows = x.column == 1;
    const int64_t runs = is_by_rows ? rows : columns, length = is_by_rows ? columns : rows;
    const int64_t stride = is_by_rows ? x.row : x.column;
    for (int64_t run = runs * share / shares, end = runs * (share + 1) / shares; run < end; run++)
        for (int64_t i = 0; i < length; i += LINE) __builtin_prefetch((real *)x.data + run * stride + i, 0, 2);
}

/* The short rows of attention's heads lie far apart, so the processor would not fetch them itself. */
SOT_INLINE void fetch_if_small(const sot_gemm *g, int64_t item) {
    enum { SMALL = 64 };
    const sot_product *size = &g->product;
    if (!g->batch_rank || size->m > SMALL || size->n > SMALL || size->k > SMALL) return;
    const sot_product p = item_of(g, item);
    fetch_share(p.a, p.m, p.k, 0, 1), fetch_share(p.b, p.k, p.n, 0, 1), fetch_share(p.c, p.m, p.n, 0, 1);
}

#endif
