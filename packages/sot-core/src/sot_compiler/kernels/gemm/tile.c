/* The inner kernel of every matrix product: one block, whose operands are expected to be in cache.
 *
 * Elements of a are broadcast, so a may have any strides; rows of b are loaded as vectors. Built
 * with SOT_INDEXED, it finds the columns of a through a table, which makes it a convolution.
 */
#include "real.h"

/* The rows of a and c that one tile covers. Rows that the tile has to spare repeat the last one. */
typedef struct {
    const real *a[TILE_ROWS];
    int64_t c[TILE_ROWS];
} strip;

/* The processor does not see the pattern in rows of b that lie far apart. */
enum { ROWS_AHEAD = 8 };
/* A sum of so many terms leaves time to fetch the tile of c before it is written. */
enum { LONG_SUM = 96 };

SOT_INLINE void fetch_panel_row(const real *row) {
    SOT_UNROLL for (int i = 0; i < PANEL; i += LINE) __builtin_prefetch(row + i);
}

SOT_INLINE void fetch(sot_ahead *ahead) {
    int64_t done = ahead->done;
    for (int64_t lines = ahead->pace; lines; lines--) {
        __builtin_prefetch(ahead->row + done, 0, 2);
        if ((done += 64) < ahead->bytes) continue;
        done = 0, ahead->row += ahead->stride;
        if (!--ahead->rows) break;
    }
    ahead->done = done;
}

/* The offset of a's next column. */
SOT_INLINE int64_t next_column(const sot_product *p, int64_t *next) {
#ifdef SOT_INDEXED
    return p->a.columns[(*next)++];
#else
    const int64_t at = *next;
    *next += p->a.column;
    __asm__("" : "+r"(*next)); /* Or the compiler steps a pointer for each row. */
    return at;
#endif
}

/* A tile of `width` columns. If they do not fill its vectors, the last one overlaps the one before
 * it, which costs nothing; only a lone vector needs a mask. */
SOT_INLINE void multiply_tile(const sot_product *p, const strip *s, const real *b, int64_t column,
                              int64_t width, const int rows, const int vectors) {
#define PLACE(j) (j && j == vectors - 1 ? width - LANES : j * LANES)
#define LOAD(from, j) (vectors == 1 ? VEC(load_n)(from, width) : load(from + PLACE(j)))
#define EACH_ROW SOT_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR SOT_UNROLL for (int j = 0; j < vectors; j++)
    vec sums[TILE_ROWS][TILE_VECTORS];
    const real *a[TILE_ROWS];
    EACH_ROW a[i] = s->a[i];
    EACH_ROW EACH_VECTOR sums[i][j] = splat(0);
    const int64_t b_row = p->b.row, b_ahead = p->streams ? 0 : ROWS_AHEAD * b_row;
    int64_t next = 0;
    if (vectors == TILE_VECTORS && p->ahead && p->k >= LONG_SUM)
        EACH_ROW fetch_panel_row((real *)p->c.data + column + s->c[i]);
    for (int64_t left = p->k, steps; left; left -= steps) {
        steps = left;
        if (vectors == TILE_VECTORS && rows > 1 && p->ahead && p->ahead->rows) {
            fetch(p->ahead);
            steps = min(left, SOT_FETCH_STEPS);
        }
        for (int64_t step = steps; step; step--, b += b_row) {
            const int64_t at = next_column(p, &next);
            vec row[TILE_VECTORS];
            EACH_VECTOR row[j] = LOAD(b, j);
            if (vectors == TILE_VECTORS) fetch_panel_row(b + b_ahead);
            EACH_ROW {
                vec element = splat(a[i][at]);
                EACH_VECTOR sums[i][j] = fmadd(element, row[j], sums[i][j]);
            }
        }
    }

    real *c = (real *)p->c.data + column;
    if (p->accumulates) EACH_ROW EACH_VECTOR sums[i][j] += LOAD(c + s->c[i], j);
    FINISH_TILE(&p->epilogue, sums[i][j], LOAD(from + column, j), LOAD(from + column + s->c[i], j));
    EACH_ROW {
        real *to = c + s->c[i];
        EACH_VECTOR store_upto(to + PLACE(j), sums[i][j], vectors == 1 ? width : LANES);
    }
}

/* Narrow tiles are functions of their own, or their loops would be short of registers. */
#define DEFINE_TILE(rows, vectors)                                                               \
    NOINLINE void multiply_##rows##_by_##vectors(const sot_product *p, const strip *s,           \
                                                 const real *b, int64_t column, int64_t width) { \
        multiply_tile(p, s, b, column, width, rows, vectors);                                    \
    }
DEFINE_TILE(6, 1)
DEFINE_TILE(4, 1)
DEFINE_TILE(1, 1)
#if SOT_REGISTERS > 16
DEFINE_TILE(6, 3)
DEFINE_TILE(6, 2)
DEFINE_TILE(4, 2)
#endif

/* Each shape of tile takes time to compile, so the rarer heights make do with fewer widths. */
SOT_INLINE void multiply_strip(const sot_product *p, const strip *s, const int rows) {
    const real *b = p->b.data;
    int64_t column = 0, left = p->n;
    for (; left > PANEL - LANES; column += PANEL, left -= PANEL) {
        multiply_tile(p, s, b, column, min(left, PANEL), rows, TILE_VECTORS);
        b += p->b_panel ? p->b_panel : PANEL;
    }
#if SOT_REGISTERS > 16
    if (rows == 6 && left > 2 * LANES) return multiply_6_by_3(p, s, b, column, left);
    if (rows > 1 && left > LANES) {
        (rows == 6 ? multiply_6_by_2 : multiply_4_by_2)(p, s, b, column, min(left, 2 * LANES));
        column += 2 * LANES, left -= 2 * LANES, b += 2 * LANES;
    }
#endif
    const __auto_type narrowest =
        rows == 6 ? multiply_6_by_1 : rows == 4 ? multiply_4_by_1 : multiply_1_by_1;
    for (; left > 0; column += LANES, left -= LANES, b += LANES)
        narrowest(p, s, b, column, min(left, LANES));
}

NOINLINE void multiply_6_rows(const sot_product *p, const strip *s) { multiply_strip(p, s, 6); }
NOINLINE void multiply_4_rows(const sot_product *p, const strip *s) { multiply_strip(p, s, 4); }
NOINLINE void multiply_1_row(const sot_product *p, const strip *s) { multiply_strip(p, s, 1); }

SOT_EXPORT int sot_entry(const sot_product *p) {
    for (int64_t top = 0, rows; top < p->m; top += rows) {
        int64_t left = p->m - top;
        /* Fewer than four rows cannot keep the multipliers busy, so 8 is cut as 4 + 4. */
        rows = left == 7 || left == 8 ? 4 : min(left, TILE_ROWS);
        strip s;
        for (int i = 0; i < TILE_ROWS; i++) {
            int64_t row = top + min(i, rows - 1);
            s.a[i] = (const real *)p->a.data + (p->a.rows ? p->a.rows[row] : row * p->a.row);
            s.c[i] = p->c.rows ? p->c.rows[row] : row * p->c.row;
        }
        (rows > 4 ? multiply_6_rows : rows > 1 ? multiply_4_rows : multiply_1_row)(p, &s);
    }
    return 0;
}
