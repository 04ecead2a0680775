/* Products in which the rows of a and the columns of b are contiguous, and one of them has too few
 * to repay transposing b. Each element is a dot product, and the long operand is read only once.
 */
#include "real.h"

enum { MAX_LINES = 8, MAX_SUMS = 16 }; /* Of one operand, and of a tile. */

/* A tile's sums go to totals[i * LANES + j]. Its columns are `spread` apart. Lines that it has to
 * spare repeat the last one. */
SOT_INLINE void dot_tile(const sot_product *p, real *totals, int64_t top, int64_t left,
                         int64_t spread, const int rows, const int columns) {
#define EACH_ROW SOT_UNROLL for (int i = 0; i < rows; i++)
#define EACH_COLUMN SOT_UNROLL for (int j = 0; j < columns; j++)
#define SUM sums[i * columns + j]
    const real *a[MAX_LINES], *b[MAX_LINES];
    EACH_ROW a[i] = (const real *)p->a.data + min(top + i, p->m - 1) * p->a.row;
    EACH_COLUMN b[j] = (const real *)p->b.data + min(left + j * spread, p->n - 1) * p->b.column;
    vec sums[MAX_SUMS] = {0};
    const int64_t whole = p->k / LANES * LANES, tail = p->k - whole;
    if (tail)
        EACH_ROW EACH_COLUMN SUM =
            VEC(load_n)(a[i] + whole, tail) * VEC(load_n)(b[j] + whole, tail);
    for (int64_t at = 0; at < whole; at += LANES) {
        vec line[MAX_LINES];
        EACH_COLUMN line[j] = in_register(load(b[j] + at));
        EACH_ROW {
            vec row = in_register(load(a[i] + at));
            EACH_COLUMN SUM = fmadd(row, line[j], SUM);
        }
    }
    real flat[MAX_SUMS];
    SOT_UNROLL for (int i = 0; i < rows * columns; i += LANES) store(flat + i, VEC(sums)(sums + i));
    EACH_ROW __builtin_memcpy(totals + i * LANES, flat + i * columns, columns * sizeof(real));
}

SOT_INLINE void multiply(const sot_product *p, int64_t first, const int rows, const int columns) {
    for (int64_t left = first; left < p->n; left += LANES)
        for (int64_t top = 0, width = min(p->n - left, LANES); top < p->m; top += rows) {
            real totals[MAX_LINES * LANES];
            for (int64_t j = 0; j < width; j += columns)
                dot_tile(p, totals + j, top, left + j, 1, rows, columns);
            for (int64_t i = 0; i < min(rows, p->m - top); i++) {
                const int64_t offset = (top + i) * p->c.row + left;
                vec value = load_upto(totals + i * LANES, width);
                value = apply_epilogue(&p->epilogue, value, left, offset, width);
                store_upto((real *)p->c.data + offset, value, width);
            }
        }
}

#define AT_MOST_LANES(count) ((int)(count) < LANES ? (int)(count) : LANES)

/* One core reads memory fastest from a few long runs at once, so for a single row each line of the
 * tile walks its own part of b. Returns the first column that is left over. */
static int64_t multiply_streams(const sot_product *p) {
    enum { LINES = AT_MOST_LANES(MAX_LINES) };
    const int64_t spread = p->n / (LINES * LANES) * LANES;
    for (int64_t left = 0; left < spread; left += LANES) {
        real totals[LANES * LANES];
        for (int64_t i = 0; i < LANES; i++)
            dot_tile(p, totals + i * LANES, 0, left + i, spread, 1, LINES);
        for (int64_t j = 0, column = left; j < LINES; j++, column += spread) {
            const vec value = VEC(gather)(totals + j, LANES);
            store((real *)p->c.data + column,
                  apply_epilogue(&p->epilogue, value, column, column, LANES));
        }
    }
    return LINES * spread;
}

SOT_EXPORT int sot_entry(const sot_product *p) {
    if (p->m == 1)
        multiply(p, multiply_streams(p), 1, AT_MOST_LANES(MAX_LINES));
    else if (p->n == 1)
        multiply(p, 0, MAX_LINES, 1);
    else
        multiply(p, 0, 4, AT_MOST_LANES(TILE_VECTORS));
    return 0;
}
