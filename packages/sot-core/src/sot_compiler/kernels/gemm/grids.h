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

/* A task also has to fetch and pack its operands. */
SOT_INLINE int64_t cost_of_task(task_grid t) { return (t.rows + LANES) * (t.columns + LANES / 2); }

/* Of at most so many tasks, the grid whose largest is cheapest. Columns go in sixteens, which is a
 * group of packed weights and a cache line. */
SOT_INLINE task_grid cheapest_grid(const sot_product *p, int64_t count) {
    task_grid best = {p->m, p->n, 1, 1};
    for (int64_t down = 1; count > 1 && down <= count; down++) {
        const int64_t rows = min(round_up(ceil_div(p->m, down), 2), p->m);
        const int64_t columns = min(round_up(ceil_div(p->n, count / down), 16), p->n);
        const task_grid grid = {rows, columns, ceil_div(p->m, rows), ceil_div(p->n, columns)};
        if (cost_of_task(grid) < cost_of_task(best)) best = grid;
    }
    return best;
}

/* For each of so many products. Many threads seldom finish together, so each gets several tasks if
 * those are long, and add at most a tenth to the work. */
SOT_INLINE task_grid cut_into_tasks(const sot_product *p, int64_t items, int64_t cost) {
    const int64_t threads = threads_for(cost);
    if (items % threads == 0 || items >= 4 * threads) return cheapest_grid(p, 1);
    const task_grid coarse = cheapest_grid(p, threads);
    for (int64_t each = threads > 4 ? min(cost / (3 * threads * SOT_PARALLEL_CYCLES), 3) : 1; each > 1; each--) {
        const task_grid fine = cheapest_grid(p, each * threads);
        if (10 * each * cost_of_task(fine) <= 11 * cost_of_task(coarse)) return fine;
    }
    return coarse;
}

/* One of so many shares of a matrix whose rows or columns are contiguous. */
SOT_INLINE void fetch_share(sot_matrix x, int64_t rows, int64_t columns, int64_t share, int64_t shares) {
    const int is_by_rows = x.column == 1;
    const int64_t runs = is_by_rows ? rows : columns, length = is_by_rows ? columns : rows;
    const int64_t stride = is_by_rows ? x.row : x.column;
    for (int64_t run = runs * share / shares, end = runs * (share + 1) / shares; run < end; run++)
        for (int64_t i = 0; i < length; i += LINE) __builtin_prefetch((real *)x.data + run * stride + i, 0, 2);
}

#endif
