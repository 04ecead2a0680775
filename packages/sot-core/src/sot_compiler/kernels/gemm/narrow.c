/* gemm.c's products in bfloat16. Blocks of b are rounded as they are packed, and packed.c does the
 * rest. Each operand has contiguous rows or contiguous columns.
 */
#include "gemm/pairs.h"

enum { MOST_DEPTH = 2048, BLOCK_ELEMENTS = 256 << 10, BAND = 64 };

typedef struct {
    sot_product product;
    void *to;
} packing;

static void pack_groups(void *context, int64_t begin, int64_t end) {
    const packing *job = context;
    const sot_product *p = &job->product;
    pack_pairs(job->to, p->b, p->k, p->n, begin, end);
}

static void transpose_bands(void *context, int64_t begin, int64_t end) {
    const packing *job = context;
    const sot_product *p = &job->product;
    const int64_t row = p->k + LINE;
    for (int64_t top = begin * BAND; top < end * BAND; top += BAND)
        transpose_matrix((float *)job->to + top * row, row, (float *)p->a.data + top, p->a.column,
                         p->k, min(BAND, p->m - top));
}

/* The part of the sums that has `depth` terms from `first`. */
static int add_terms(const sot_product *whole, int64_t first, int64_t depth) {
    sot_product p = *whole;
    p.k = depth, p.accumulates = first > 0, p.rounding = SOT_MAY_ROUND;
    p.a.data = (float *)p.a.data + first * p.a.column;
    p.b.data = (float *)p.b.data + first * p.b.row;
    if (first + depth < whole->k) p.epilogue = (sot_epilogue){0};
    if (p.a.column != 1) {
        packing rows = {p, scratch(SOT_PARTIAL_SUMS, p.m * (depth + LINE))};
        if (!rows.to) return 1;
        sot_parallel(ceil_div(p.m, BAND), p.m * depth / 2, transpose_bands, &rows);
        p.a = (sot_matrix){rows.to, depth + LINE, 1};
    }
    const int64_t width = even_piece(p.n, BLOCK_ELEMENTS / max(depth, 1), 4 * GROUP);
    packing block = {p, scratch(SOT_PACKED_B, width * words_in(depth) + 1)};
    if (!block.to) return 1;
    for (int64_t left = 0; left < p.n; left += width) {
        sot_product *part = &block.product;
        part->n = min(width, p.n - left), part->c.data = (float *)p.c.data + left;
        part->b = p.b, part->b.data = (float *)p.b.data + left * p.b.column;
        part->epilogue = epilogue_from(p.epilogue, left, left);
        sot_parallel(ceil_div(part->n, GROUP), depth * part->n / 4, pack_groups, &block);
        part->b = (sot_matrix){block.to};
        if (PACKED_PRODUCT(part)) return 1;
    }
    return 0;
}

typedef struct {
    const sot_gemm *gemm;
    int failed;
} job;

static void multiply_items(void *context, int64_t begin, int64_t end) {
    job *j = context;
    for (int64_t item = begin; item < end; item++) {
        const sot_product p = item_of(j->gemm, item);
        const int64_t depth = even_piece(p.k, MOST_DEPTH, BLOCK);
        for (int64_t first = 0; first < max(p.k, 1); first += depth)
            if (add_terms(&p, first, min(depth, p.k - first))) return set_failed(&j->failed);
    }
}

SOT_EXPORT int sot_entry(const sot_gemm *g) {
    const sot_product *p = &g->product;
    job j = {g};
    sot_parallel(items_in(g), fma_cycles(items_in(g) * p->m * p->n * p->k), multiply_items, &j);
    return j.failed;
}
