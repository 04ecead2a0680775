/* Products in which the rows of a and the columns of b are contiguous, and one of them has too few
 * to repay transposing b. Each element is a dot product, and the long operand is read only once.
 */
#include "real.h"

/* Lines of the short operand and of the long one whose products stay in registers. */
enum { MAX_FEW = 4, MAX_MANY = 8 };

typedef struct {
    const real *data;
    int64_t count, stride;
    int64_t c_stride, column_stride; /* What a step to the next line adds to c's offset and column. */
} lines;

NOINLINE void put(const sot_product *p, real sum, int64_t column, int64_t offset) {
    vec value = apply_epilogue(&p->epilogue, splat(sum * (real)p->alpha), column, offset, 1);
    ((real *)p->c.data)[offset] = value[0];
}

/* Lines that the tile has to spare repeat the last one. */
SOT_INLINE void dot_tile(const sot_product *p, const lines *x, int64_t x0, const lines *y, int64_t y0,
                         const int few, const int many) {
#define EACH_X SOT_UNROLL for (int i = 0; i < few; i++)
#define EACH_Y SOT_UNROLL for (int j = 0; j < many; j++)
    const real *xs[MAX_FEW], *ys[MAX_MANY];
    vec sums[MAX_FEW][MAX_MANY];
    EACH_X xs[i] = x->data + min(x0 + i, x->count - 1) * x->stride;
    EACH_Y ys[j] = y->data + min(y0 + j, y->count - 1) * y->stride;
    int64_t whole = p->k / LANES * LANES, tail = p->k - whole;
    EACH_X EACH_Y sums[i][j] = VEC(load_n)(xs[i] + whole, tail) * VEC(load_n)(ys[j] + whole, tail);
    for (int64_t at = 0; at < whole; at += LANES)
        EACH_Y {
            vec line = load(ys[j] + at);
            EACH_X sums[i][j] = fmadd(load(xs[i] + at), line, sums[i][j]);
        }
    real totals[MAX_FEW][MAX_MANY];
    EACH_X EACH_Y totals[i][j] = VEC(sum)(sums[i][j]);
    const sot_epilogue *e = &p->epilogue;
    int plain = !e->scale && !e->bias && !e->addend && !e->clamps;
    for (int64_t i = 0; i < min(few, x->count - x0); i++)
        for (int64_t j = 0; j < min(many, y->count - y0); j++) {
            int64_t offset = (x0 + i) * x->c_stride + (y0 + j) * y->c_stride;
            if (plain)
                ((real *)p->c.data)[offset] = totals[i][j] * (real)p->alpha;
            else
                put(p, totals[i][j], (x0 + i) * x->column_stride + (y0 + j) * y->column_stride, offset);
        }
}

SOT_EXPORT int sot_entry(const sot_product *p) {
    lines a = {p->a.data, p->m, p->a.row, p->c.row, 0}, b = {p->b.data, p->n, p->b.column, 1, 1};
    const lines *x = a.count <= b.count ? &a : &b, *y = x == &a ? &b : &a;
    if (x->count == 1) {
        for (int64_t y0 = 0; y0 < y->count; y0 += MAX_MANY) dot_tile(p, x, 0, y, y0, 1, MAX_MANY);
        return 0;
    }
    for (int64_t y0 = 0; y0 < y->count; y0 += TILE_VECTORS)
        for (int64_t x0 = 0; x0 < x->count; x0 += MAX_FEW) dot_tile(p, x, x0, y, y0, MAX_FEW, TILE_VECTORS);
    return 0;
}
