/* Products with weights that are packed as float32 or bfloat16. The rows of a are contiguous.
 *
 * With tables of rows and columns for a, it is a convolution: a row is then made of runs.
 */
#include "gemm/tasks.h"

/* Some rows of a, and the part of their sums that is being added. */
typedef struct {
    const sot_product *product;
    const float *a[TILE_ROWS]; /* Rows that the tile has to spare repeat the last one. */
    int64_t c[TILE_ROWS];
    const int64_t *runs; /* Where each starts in a row. */
    int64_t run_count, run, group_words;
    const int32_t *b;
    int accumulates, is_last;
    fetcher ahead;
} strip;

#define EACH_ROW SOT_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR SOT_UNROLL for (int j = 0; j < vectors; j++)

/* `step` counts from a word's first row. */
SOT_INLINE vf weights_at(const int32_t *b, const int step) {
#ifdef SOT_BFLOAT16
    const vi words = vi_load(b + step / 2 * GROUP);
    return step % 2 ? high_bfloat16(words) : low_bfloat16(words);
#else
    return load(b + step * GROUP);
#endif
}

/* Only a tile of one vector may be short of lanes. */
SOT_INLINE void multiply_tile(strip *s, int64_t column, int64_t spread, int64_t lanes,
                              const int rows, const int vectors) {
#define STEP(step)                                                                   \
    do {                                                                             \
        vf weights[WIDE];                                                            \
        EACH_VECTOR weights[j] = weights_at(b + WORD_OFFSET(j, words), step);        \
        EACH_ROW {                                                                   \
            const vf element = splat(a[i][at + (step)]);                             \
            EACH_VECTOR sums[i][j] = fmadd(element, weights[j], sums[i][j]);         \
        }                                                                            \
    } while (0)
    const int64_t words = s->group_words;
    const int32_t *b = s->b + column_start(column, words);
    const float *a[TILE_ROWS];
    vf sums[TILE_ROWS][WIDE];
    fetcher ahead = s->ahead;
    EACH_ROW a[i] = s->a[i];
    EACH_ROW EACH_VECTOR sums[i][j] = splat(0);
    for (int64_t run = 0; run < s->run_count; run++) {
        int64_t at = s->runs[run];
        const int64_t end = at + s->run;
        for (; at < end - 3; at += 4, b += words_in(4) * GROUP) {
            __asm__("" : "+r"(at)); /* Or the compiler steps a pointer for each row. */
            if (rows > 2) EACH_VECTOR if (j * VF % GROUP == 0) fetch_next(&ahead);
            if (rows <= 2) EACH_VECTOR if (j * VF % GROUP == 0)
                SOT_UNROLL for (int word = 0; word < words_in(4); word++)
                    fetch_ahead(b + WORD_OFFSET(j, words) + word * GROUP);
            STEP(0);
            STEP(1);
            STEP(2);
            STEP(3);
        }
        for (; at < end; at += 2, b += words_in(2) * GROUP) {
            STEP(0);
            if (at + 1 == end) {
                b += GROUP;
                break;
            }
            STEP(1);
        }
    }
    s->ahead.next = ahead.next;
#define LOAD(from) (vectors == 1 ? load_upto(from, lanes) : load(from + OFFSET(j)))
    const sot_product *p = s->product;
    float *c = (float *)p->c.data + column;
    if (s->accumulates) EACH_ROW EACH_VECTOR sums[i][j] += LOAD(c + s->c[i]);
    if (s->is_last)
        FINISH_TILE(&p->epilogue, sums[i][j], LOAD(from + column), LOAD(from + column + s->c[i]));
    EACH_ROW {
        float *to = c + s->c[i];
        EACH_VECTOR store_upto(to + OFFSET(j), sums[i][j], vectors == 1 ? lanes : VF);
    }
}

#define DEFINE_TILES(name, rows, vectors)                                                 \
    NOINLINE int64_t name(strip *s, int64_t column, int64_t end) {                        \
        RUN_TILES(vectors, rows <= 2 && (vectors) > 1,                                    \
                  multiply_tile(s, column, spread, end - column, rows, vectors));         \
    }
DEFINE_TILES(six_rows, TILE_ROWS, TILE_VECTORS)
DEFINE_TILES(six_rows_of_two_vectors, TILE_ROWS, 2)
DEFINE_TILES(six_narrow_rows, TILE_ROWS, 1)
DEFINE_TILES(four_rows, 4, TILE_VECTORS)
DEFINE_TILES(two_rows, 2, SOT_REGISTERS / 4 < WIDE ? SOT_REGISTERS / 4 : WIDE)
DEFINE_TILES(one_row, 1, WIDE)
DEFINE_TILES(one_narrow_row, 1, 1)

static void multiply_strip(strip *s, int64_t rows, int64_t column, int64_t end) {
    if (rows <= 2) column = (rows == 1 ? one_row : two_rows)(s, column, end);
    if (column == end) return;
    if (rows == 1) return (void)one_narrow_row(s, column, end);
    column = (rows > 4 ? six_rows : four_rows)(s, column, end);
    if (TILE_VECTORS > 2 && column < end) column = six_rows_of_two_vectors(s, column, end);
    if (column < end) six_narrow_rows(s, column, end);
}

static void multiply_strips(strip *s, region block, int64_t skipped) {
    const sot_product *p = s->product;
    for (int64_t top = block.top, rows; top < block.bottom; top += rows) {
        const int64_t left = block.bottom - top;
        /* Fewer than four rows cannot keep the multipliers busy, so 8 is cut as 4 + 4. */
        rows = left == 7 || left == 8 ? 4 : min(left, TILE_ROWS);
        SOT_UNROLL for (int i = 0; i < TILE_ROWS; i++) {
            const int64_t row = top + min(i, rows - 1);
            s->a[i] = (float *)p->a.data + (p->a.rows ? p->a.rows[row] : row * p->a.row) + skipped;
            s->c[i] = row * p->c.row;
        }
        multiply_strip(s, rows, block.left, block.right);
    }
}

/* Sums that are too long for the cache are added in parts: some runs, or some of the only run. */
static void multiply_block(const sot_product *p, region block) {
    static const int64_t only_run = 0;
    const int64_t words = words_in(p->k) * GROUP, width = block.right - block.left;
    const int64_t strips = ceil_div(block.bottom - block.top, TILE_ROWS);
    strip s = {p, .runs = &only_run, .run_count = 1, .group_words = words};
    s.ahead = next_block(p, block, strips * (width / (PANEL < GROUP ? PANEL : GROUP)) * (p->k / 4));
    const int64_t most = strips > 1 ? sot_runtime->level2_bytes / 2 / (width * 4) : p->k;
    const int64_t depth = even_piece(p->k, max(most, 512), p->a.columns ? p->run : BLOCK);
    for (int64_t first = 0; first < max(p->k, 1); first += depth) {
        s.b = (int32_t *)p->b.data + words_in(first) * GROUP, s.run = min(depth, p->k - first);
        s.accumulates = first > 0, s.is_last = first + depth >= p->k;
        if (p->a.columns)
            s.runs = p->a.columns + first / p->run, s.run_count = s.run / p->run, s.run = p->run;
        multiply_strips(&s, block, p->a.columns ? 0 : first);
    }
}

SOT_EXPORT int sot_entry(const sot_product *p) {
    multiply_in_tasks(p);
    return 0;
}
