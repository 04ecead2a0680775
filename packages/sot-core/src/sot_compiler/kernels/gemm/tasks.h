/* Cuts a product with packed weights among threads, and each thread's part into blocks.
 *
 * Strips of a pass along a block of columns that stays in the level 2 cache. Weights come from
 * memory, and lie in the order of their use, so meanwhile the tiles fetch the block that is next.
 */
#ifndef SOT_TASKS_H
#define SOT_TASKS_H

#include "gemm/grids.h"
#include "gemm/packed.h"

enum { UNIT = PANEL > GROUP ? PANEL : GROUP }; /* Blocks start at multiples of it. */

typedef struct {
    int64_t rows, left, right;
} region;

/* One core reads memory fastest from several places at once. So a tile with a single row takes as
 * many groups as it has registers for, and the next block is fetched in several parts. */
enum { STREAMS = 4, WIDE = STREAMS * GROUP / VF < SOT_REGISTERS / 2 ? STREAMS * GROUP / VF : 8 };

typedef struct {
    const char *next;
    int64_t part, step; /* In bytes. */
} fetcher;

/* Of so many bytes, in so many calls of fetch_next. */
SOT_INLINE fetcher fetcher_of(const void *data, int64_t start, int64_t bytes, int64_t calls) {
    const int64_t part = bytes / STREAMS;
    return (fetcher){(const char *)data + start, part, min(ceil_div(part, max(calls, 1)), 64)};
}

SOT_INLINE void fetch_next(fetcher *f) {
    SOT_UNROLL for (int i = 0; i < STREAMS; i++) __builtin_prefetch(f->next + i * f->part, 0, 2);
    f->next += f->step;
}

/* A tile that streams asks for each line a little before the processor would. */
SOT_INLINE void fetch_ahead(const int32_t *words) { __builtin_prefetch(words + 16 * GROUP); }

/* The columns from a tile's first to its vector j, if its groups are `spread` columns apart. */
#define OFFSET(j) ((j) * VF / GROUP * spread + (j) * VF % GROUP)
/* The same in words, given those of a group. */
#define WORD_OFFSET(j, words) ((j) * VF / GROUP * (spread / GROUP * (words)) + (j) * VF % GROUP)

/* Tiles start every `step` columns until `last`, and cover the columns until `next`. */
typedef struct {
    int64_t step, last, spread, next;
} tiling;

/* As many tiles as there is room for. A tile's last vector may be short of lanes. Tiles that stream
 * take their groups from far apart, so that each stream is one long run. */
SOT_INLINE tiling tiling_of(int64_t first, int64_t end, const int vectors, const int streams) {
    const int64_t count = ceil_div(end - first, VF) / vectors, width = vectors * VF;
    const int64_t step = streams ? GROUP : width;
    return (tiling){step, first + count * step, streams ? count * GROUP : GROUP,
                    first + count * width};
}

/* Of a tile's vector j, given the columns that are `left` from its first. */
#define LANES_OF(j) ((j) < vectors - 1 ? VF : left - OFFSET(j))

/* These are defined by the file that includes this one. The first gives the bytes that it needs to
 * round a row of a, which is 0 if it reads a as it is. The second rounds the rows of a product into
 * that memory, which has VF rows to spare, and makes the product read them there. */
static int64_t rounded_row_bytes(const sot_product *p);
static void round_rows(sot_product *p, void *memory);
static void multiply_block(const sot_product *p, region block, fetcher ahead);
/* Roughly, how often multiply_block calls fetch_next. */
static int64_t fetches_in(const sot_product *p, region block);

typedef struct {
    const sot_product *product;
    task_grid grid;
    int failed;
} tasks;

SOT_INLINE sot_product rows_from(const sot_product *whole, int64_t top, int64_t rows) {
    sot_product p = *whole;
    p.m = rows, p.c.data = (float *)p.c.data + top * p.c.row;
    p.epilogue = epilogue_from(p.epilogue, 0, top * p.c.row);
    if (p.grids) p.grids += top;
    if (p.a.rows)
        p.a.rows += top;
    else
        p.a.data = (float *)p.a.data + top * p.a.row;
    return p;
}

enum { FEW_ROWS = 48 };

/* What is needed after a block of the rows from `top`: more weights, more rows, or what the caller
 * has named. Past the end of the weights lies the next of a stack of them. */
static fetcher after_block(const sot_product *p, int64_t top, region block, int is_last,
                           int64_t calls) {
    if (is_last && p->ahead) {
        const int64_t share = p->ahead->bytes / p->m;
        return fetcher_of(p->ahead->row, top * share, block.rows * share, calls);
    }
    if (is_last && !p->a.rows && top + block.rows < p->m)
        return fetcher_of(p->a.data, (top + block.rows) * p->a.row * 4, block.rows * p->a.row * 4,
                          calls);
    const int64_t group_bytes = words_in(p->k) * GROUP * 4;
    return fetcher_of(p->b.data, ceil_div(block.right, GROUP) * group_bytes,
                      ceil_div(block.right - block.left, GROUP) * group_bytes, calls);
}

static void run_tasks(void *context, int64_t begin, int64_t end) {
    tasks *job = context;
    const sot_product *p = job->product;
    const task_grid *t = &job->grid;
    const int64_t column_bytes = max(words_in(p->k), 1) * 4, cache = sot_runtime->level2_bytes;
    /* With few strips, waiting for the first block is much of the time, so blocks are narrow. */
    const int64_t block_bytes = t->rows > 256 ? cache / 2 : t->rows > 32 ? cache / 8 : cache / 16;
    /* A single strip uses each weight once, and streams them all. */
    const int64_t width =
        t->rows <= 2 ? t->columns : even_piece(t->columns, block_bytes / column_bytes, UNIT);
    /* Weights that make one block stay in the cache, and then it is a that is waited for. Otherwise
     * the rows that are read again for each block should at least stay in the level 3 cache. */
    const int waits_for_a = width >= t->columns && t->rows > FEW_ROWS && !p->a.columns;
    const int64_t row_bytes = rounded_row_bytes(p);
    const int64_t most = waits_for_a ? max(8192 / max(p->k, 1), FEW_ROWS)
                                     : max(4 * cache / max(p->k * 4, 1), 192);
    const int64_t height = even_piece(t->rows, most, waits_for_a ? FEW_ROWS : 12);
    void *memory = row_bytes ? sot_runtime->scratch(SOT_PACKED_A, (height + VF) * row_bytes) : NULL;
    if (row_bytes && !memory) return set_failed(&job->failed);
    for (int64_t task = begin; task < end; task++) {
        const int64_t top = task / t->across * t->rows, bottom = min(top + t->rows, p->m);
        const int64_t left = task % t->across * t->columns, right = min(left + t->columns, p->n);
        for (int64_t i = top; i < bottom; i += height) {
            sot_product part = rows_from(p, i, min(height, bottom - i));
            if (memory) round_rows(&part, memory);
            for (int64_t j = left; j < right; j += width) {
                const region block = {part.m, j, min(j + width, right)};
                const int64_t calls = fetches_in(&part, block);
                multiply_block(&part, block, after_block(p, i, block, j + width >= right, calls));
            }
        }
    }
}

static int multiply_in_tasks(const sot_product *p) {
    if (!p->m || !p->n) return 0;
    const int64_t cost = fma_cycles(max(p->m, 8) * max(p->n, LANES) * max(p->k, 8));
    /* Planning would be much of the time of a small product, such as one of Winograd's planes. */
    if (cost < SOT_PARALLEL_CYCLES && p->m <= FEW_ROWS && !p->ahead && !rounded_row_bytes(p)) {
        const region all = {p->m, 0, p->n};
        multiply_block(p, all, after_block(p, 0, all, 0, fetches_in(p, all)));
        return 0;
    }
    tasks t = {p, cut_into_tasks(p, 1, cost)};
    sot_parallel(t.grid.down * t.grid.across, cost, run_tasks, &t);
    return t.failed;
}

#endif
