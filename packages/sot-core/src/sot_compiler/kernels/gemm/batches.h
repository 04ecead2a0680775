/* Shares a batch of products, neither of whose operands is packed, among threads. */
#ifndef SOT_BATCHES_H
#define SOT_BATCHES_H

#include "gemm/grids.h"

/* One task, on one thread. The file that includes this one defines it. */
static int multiply_blocks(const sot_gemm *g, const sot_product *p);

SOT_INLINE int64_t offset_of(const sot_matrix *x, int64_t row, int64_t column) {
    return (x->rows ? 0 : row * x->row) + (x->columns ? 0 : column * x->column);
}

SOT_INLINE sot_matrix matrix_from(sot_matrix x, int64_t row, int64_t column) {
    x.data = (real *)x.data + offset_of(&x, row, column);
    if (x.rows) x.rows += row;
    if (x.columns) x.columns += column;
    return x;
}

/* The part of the product that gives m rows from `row`, and n columns from `column`. */
NOINLINE void narrow(sot_product *p, int64_t row, int64_t m, int64_t column, int64_t n) {
    p->m = m, p->n = n;
    p->epilogue = epilogue_from(p->epilogue, column, offset_of(&p->c, row, column));
    p->a = matrix_from(p->a, row, 0);
    p->b = matrix_from(p->b, 0, column);
    p->c = matrix_from(p->c, row, column);
}

/* The part that sums `depth` terms from `first`. Later parts add to what earlier ones left in c. */
NOINLINE void narrow_depth(sot_product *p, int64_t first, int64_t depth) {
    if (first + depth < p->k) p->epilogue = (sot_epilogue){0};
    if (first) p->accumulates = 1;
    p->k = depth;
    p->a = matrix_from(p->a, 0, first);
    p->b = matrix_from(p->b, first, 0);
}

/* The short rows of attention's heads lie far apart, so the processor would not fetch them itself. */
SOT_INLINE void fetch_if_small(const sot_gemm *g, int64_t item) {
    enum { SMALL = 64 };
    const sot_product *size = &g->product;
    if (!g->batch_rank || size->m > SMALL || size->n > SMALL || size->k > SMALL) return;
    const sot_product p = item_of(g, item);
    fetch_share(p.a, p.m, p.k, 0, 1), fetch_share(p.b, p.k, p.n, 0, 1), fetch_share(p.c, p.m, p.n, 0, 1);
}

/* Each product of the batch is cut into a grid of tasks. */
typedef struct {
    const sot_gemm *gemm;
    task_grid grid;
    int failed;
} job;

static void run_tasks(void *context, int64_t begin, int64_t end) {
    job *j = context;
    const sot_gemm *g = j->gemm;
    const task_grid t = j->grid;
    for (int64_t task = begin; task < end; task++) {
        const int64_t item = task / t.across / t.down;
        if (task + 1 < end) fetch_if_small(g, item + 1);
        sot_product p = item_of(g, item);
        const int64_t left = task % t.across * t.columns, top = task / t.across % t.down * t.rows;
        narrow(&p, top, min(t.rows, p.m - top), left, min(t.columns, p.n - left));
        if (multiply_blocks(g, &p)) set_failed(&j->failed);
    }
}

static int multiply_batch(const sot_gemm *g, int64_t cost) {
    job j = {g, cut_into_tasks(&g->product, items_in(g), cost)};
    sot_parallel(items_in(g) * j.grid.down * j.grid.across, cost, run_tasks, &j);
    return j.failed;
}

#endif
