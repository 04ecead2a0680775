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

/* One core reads memory fastest from several places at once. So a tile with a single row takes as
 * many groups as it has registers for, and the next block is fetched in several parts. */
enum { STREAMS = 4, WIDE = STREAMS * GROUP / VF < SOT_REGISTERS / 2 ? STREAMS * GROUP / VF : 8 };

typedef struct {
    const char *next;
    int64_t part, step; /* In bytes. */
} fetcher;

/* Of the block after this one, in so many calls of fetch_next. */
SOT_INLINE fetcher next_block(const sot_product *p, region block, int64_t calls) {
    const int64_t group_bytes = words_in(p->k) * GROUP * 4;
    const int64_t part = ceil_div(block.right - block.left, GROUP) * group_bytes / STREAMS;
    return (fetcher){(const char *)p->b.data + ceil_div(block.right, GROUP) * group_bytes, part,
                     min(ceil_div(part, max(calls, 1)), 64)};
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

/* Runs as many tiles as there is room for from `column` to `end`, and returns the next column.
 * Tiles that stream take their groups from far apart, so that each stream is one long run. */
#define RUN_TILES(vectors, streams, tile)                                                   \
    const int64_t width = (vectors) * VF;                                                   \
    const int64_t count = (vectors) == 1 ? ceil_div(end - column, VF) : (end - column) / width; \
    const int64_t spread = (streams) ? count * GROUP : GROUP, next = column + count * width;  \
    for (int64_t left = count; left > 0; left--, column += (streams) ? GROUP : width) tile;   \
    return next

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
