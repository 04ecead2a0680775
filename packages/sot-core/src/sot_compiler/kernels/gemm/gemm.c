/* Matrix products of any size: cuts them among threads, and into blocks that fit the caches.
 *
 * A block of b is packed into panels and stays in the level 2 cache, while a few rows of a at a
 * time, read in place, pass along it. Packing is skipped where it would not repay itself.
 */
#include "gemm/batches.h"

enum {
    MAX_DEPTH = 512,     /* TILE_ROWS rows of a of this length stay in the level 1 cache. */
    BAND_ROWS = 48,      /* The rows of a that are packed at a time. */
    FEW_ROWS = 48,       /* Up to here, packing b would cost more than it saves. */
    SOME_ROWS = 192,     /* Up to here, waiting for b to come from memory is much of the time. */
    STREAMED_DEPTH = 32, /* The long rows of an unpacked b that are fetched side by side. */
    STREAMS = 8,
    LONG_ROW = 512,
    FETCHED_WIDTH = 768,
    SMALL_BYTES = 32 << 10,
};

static void pack_b(sot_product *p, real *packed) {
    const sot_matrix b = p->b;
    const int64_t k = p->k, n = p->n;
    if (b.row == 1 && !b.rows && b.column != 1) {
        for (int64_t j = 0; j < n; j += PANEL)
            transpose_matrix(packed + j * k, PANEL, (real *)b.data + j * b.column, b.column,
                             min(PANEL, n - j), k);
    } else {
        for (int64_t i = 0; i < k; i++) {
            const real *from = (real *)b.data + (b.rows ? b.rows[i] : i * b.row);
            real *to = packed + i * PANEL;
            int64_t j = 0;
            if (b.column == 1) {
                for (; j + PANEL <= n; j += PANEL)
                    SOT_UNROLL for (int v = 0; v < PANEL; v += LANES)
                        store(to + j * k + v, load(from + j + v));
                copy_run(to + j * k, from + j, n - j);
                continue;
            }
            for (; j + LANES <= n; j += LANES)
                store(to + j / PANEL * PANEL * k + j % PANEL,
                      VEC(gather)(from + j * b.column, b.column));
            for (; j < n; j++) to[j / PANEL * PANEL * k + j % PANEL] = from[j * b.column];
        }
    }
    p->b = (sot_matrix){packed, PANEL, 1, NULL, NULL};
    p->b_panel = PANEL * k;
}

/* Read in place, a transposed a with long columns would crowd a few sets of the cache. */
static void pack_transposed_a(sot_product *p, real *packed) {
    const int64_t row = p->k + LINE;
    transpose_matrix(packed, row, p->a.data, p->a.column, p->k, p->m);
    p->a = (sot_matrix){packed, row, 1, NULL, NULL};
}

typedef struct {
    int packs_a, packs_b, fetches_b;
    int64_t depth, width, band;
} blocking;

/* Whether a block of b is one run of whole cache lines, with several rows on each page. Panels that
 * are one line wide gain by packing even so. */
static int is_as_good_as_packed(const sot_product *p, int64_t width) {
    const int is_aligned = p->b.row % LINE == 0 && (uintptr_t)p->b.data % 64 == 0;
    return PANEL > LINE && is_aligned && p->b.row <= min(width, LONG_ROW);
}

static blocking choose_blocking(const sot_product *p) {
    const int64_t budget = sot_runtime->level2_bytes / 2 / (int64_t)sizeof(real);
    const int64_t small = SMALL_BYTES / sizeof(real);
    int transposed_a = p->a.row == 1 && p->a.column > 1;
    blocking plan = {.packs_a = transposed_a && !p->a.columns && p->a.column > 2 * BAND_ROWS &&
                                p->n > PANEL && p->k * p->a.column > small,
                     .band = BAND_ROWS};
    int64_t depth = transposed_a ? MAX_DEPTH / 4 : MAX_DEPTH;
    /* Each block of columns packs a anew, so depth gives way to width. */
    if (plan.packs_a) depth = min(max(budget / round_up(p->n, PANEL), depth), MAX_DEPTH);
    plan.depth = even_piece(p->k, depth, LANES);
    plan.width = even_piece(p->n, budget / plan.depth, PANEL);
    if ((p->b.column != 1 && p->n > 1) || p->b.rows)
        plan.packs_b = 1;
    else if (min(plan.depth, p->k) * p->b.row <= small || p->b.row <= PANEL)
        plan.packs_b = 0;
    else if (p->m > FEW_ROWS)
        plan.packs_b = p->m <= SOME_ROWS || !is_as_good_as_packed(p, plan.width);
    else if (p->b.row > LONG_ROW)
        plan.depth = STREAMED_DEPTH, plan.width = even_piece(p->n, 1024, PANEL), plan.packs_a = 0;
    else
        plan.depth = even_piece(p->k, MAX_DEPTH / 4, LANES);
    /* Smaller blocks, each in long runs of memory, are fetched while the one before is at work. */
    plan.fetches_b =
        plan.packs_b && p->m <= SOME_ROWS && !p->b.rows && min(p->b.row, p->b.column) == 1;
    if (plan.fetches_b) {
        if (p->b.column == 1 && p->n > 4 * PANEL)
            plan.depth = even_piece(p->k, MAX_DEPTH / 4, LANES);
        plan.width = even_piece(p->n, budget / 3 / plan.depth, PANEL);
    }
    /* A b that is read in place and comes from afar is taken in shallow blocks, fetched ahead. */
    if (!plan.packs_b && !transposed_a && p->m <= FEW_ROWS && p->n >= 8 * PANEL &&
        p->k * p->n > 2 * budget) {
        plan.fetches_b = 1, plan.width = even_piece(p->n, FETCHED_WIDTH, PANEL);
        plan.depth = even_piece(p->k, STREAMED_DEPTH * FETCHED_WIDTH / plan.width, SOT_FETCH_STEPS);
    }
    if (!plan.packs_a) plan.band = p->m;
    return plan;
}

/* The block of b that follows the one at (first, left), which will be waited for unless fetched. */
static sot_ahead next_block(const sot_product *p, const blocking *plan, int64_t first, int64_t left,
                            int64_t work) {
    if ((first += plan->depth) >= p->k) first = 0, left += plan->width;
    if (left >= p->n || !plan->fetches_b) return (sot_ahead){0};
    const int64_t depth = min(plan->depth, p->k - first), width = min(plan->width, p->n - left);
    const real *data = (real *)p->b.data + offset_of(&p->b, first, left);
    const int by_rows = p->b.column == 1;
    return fetching(data, by_rows ? depth : width, by_rows ? width : depth,
                    by_rows ? p->b.row : p->b.column, work);
}

/* With a single strip of a, the time goes in reading b. One core does that fastest from a few long
 * runs at once, so each pass adds STREAMS rows that lie far apart. */
static int multiply_streams(const sot_gemm *g, const sot_product *p) {
    const int64_t passes = ceil_div(p->k, STREAMS);
    for (int64_t first = 0; first < passes; first++) {
        sot_product pass = *p;
        narrow_depth(&pass, first, ceil_div(p->k - first, passes));
        pass.a.column *= passes, pass.b.row *= passes, pass.streams = 1;
        pass.epilogue = first + 1 < passes ? (sot_epilogue){0} : p->epilogue;
        g->multiply(&pass);
    }
    return 0;
}

static int multiply_blocks(const sot_gemm *g, const sot_product *p) {
    if (g->in_place) return g->multiply(p);
    if (p->m <= TILE_ROWS && p->b.column == 1 && !p->b.rows && !p->a.columns && p->n >= 4 * PANEL &&
        p->k * p->n * (int64_t)sizeof(real) > sot_runtime->level2_bytes / 2)
        return multiply_streams(g, p);
    const blocking plan = choose_blocking(p);
    real *packed_a = plan.packs_a ? scratch(SOT_PACKED_A, BAND_ROWS * (plan.depth + LINE)) : NULL;
    real *packed_b = plan.packs_b ? scratch(SOT_PACKED_B, plan.width * plan.depth) : NULL;
    if ((plan.packs_a && !packed_a) || (plan.packs_b && !packed_b)) return 1;
    for (int64_t left = 0; left < p->n; left += plan.width)
        for (int64_t first = 0; first < max(p->k, 1); first += plan.depth) {
            sot_product block = *p;
            narrow(&block, 0, p->m, left, min(plan.width, p->n - left));
            narrow_depth(&block, first, min(plan.depth, p->k - first));
            sot_ahead ahead = next_block(p, &plan, first, left, block.m * block.n * block.k);
            block.ahead = &ahead;
            if (plan.packs_b) pack_b(&block, packed_b);
            for (int64_t top = 0; top < p->m; top += plan.band) {
                sot_product band = block;
                narrow(&band, top, min(plan.band, p->m - top), 0, block.n);
                if (plan.packs_a) pack_transposed_a(&band, packed_a);
                g->multiply(&band);
            }
        }
    return 0;
}

/* A small c with a long sum, as a weight's gradient is, divides better along the sum. */
typedef struct {
    const sot_gemm *gemm;
    int64_t depth;
    real *partial_sums;
    int failed;
} slices;

static void run_slices(void *context, int64_t begin, int64_t end) {
    slices *s = context;
    for (int64_t slice = begin; slice < end; slice++) {
        sot_product p = s->gemm->product;
        narrow_depth(&p, slice * s->depth, min(s->depth, p.k - slice * s->depth));
        p.c = (sot_matrix){s->partial_sums + slice * p.m * p.n, p.n, 1, NULL, NULL};
        p.epilogue = (sot_epilogue){0}, p.accumulates = 0;
        if (multiply_blocks(s->gemm, &p)) set_failed(&s->failed);
    }
}

static int multiply_in_slices(const sot_gemm *g, int64_t threads, int64_t cost) {
    const sot_product *p = &g->product;
    slices s = {g, ceil_div(p->k, threads), scratch(SOT_PARTIAL_SUMS, threads * p->m * p->n), 0};
    if (!s.partial_sums) return 1;
    const int64_t count = ceil_div(p->k, s.depth);
    sot_parallel(count, cost, run_slices, &s);
    for (int64_t i = 0; i < p->m; i++)
        for (int64_t j = 0; j < p->n; j += LANES) {
            vec sum = splat(0);
            for (int64_t slice = 0; slice < count; slice++)
                sum += load_upto(s.partial_sums + (slice * p->m + i) * p->n + j, p->n - j);
            int64_t offset = i * p->c.row + j;
            sum = apply_epilogue(&p->epilogue, sum, j, offset, p->n - j);
            store_upto((real *)p->c.data + offset, sum, p->n - j);
        }
    return s.failed;
}

SOT_EXPORT int sot_entry(const sot_gemm *g) {
    const sot_product *p = &g->product;
    const int64_t items = items_in(g);
    if (!items || !p->m || !p->n) return 0;
    /* With few rows or columns, the time goes in fetching the other operand. */
    const int64_t cost = fma_cycles(items * max(p->m, 8) * max(p->n, LANES) * max(p->k, 8));
    const int64_t threads = threads_for(cost);
    if (items == 1 && threads == 1) return multiply_blocks(g, p);
    if (items == 1 && !p->c.rows && p->k >= 4 * threads * max(p->m, p->n))
        return multiply_in_slices(g, threads, cost);
    return multiply_batch(g, cost);
}
