/* Products with weights that are packed as float32, bfloat16 or bytes. Rows of a are contiguous.
 *
 * A step multiplies a word of a, which is one to four activations, by a vector of words of weights.
 * With tables of rows and columns for a, it is a convolution: a row is then made of runs. The
 * offsets and runs of a rounded a count words.
 */
#include "gemm/rounding.h"
#include "gemm/tasks.h"

/* The part of a block's sums that is being added. */
typedef struct {
    const sot_product *product;
    const int32_t *a, *b;
    const int64_t *runs; /* Where each starts in a row. */
    int64_t run_count, run, group_words;
    int accumulates, is_last, extended;
    fetcher ahead;
} pass;

#if defined(SOT_BYTES)
enum { EXTENSION = SOT_INTEGER_DOTS };
typedef vi total;
#else
enum { EXTENSION = PER_WORD == 2 ? SOT_BFLOAT16_DOTS : 0 };
typedef vf total;
#endif

/* Four steps of a strip use up to six lines of a, as it was before it was rounded. */
enum { FETCHES = PER_WORD == 4 ? 2 : 1, ROWS_AHEAD = 3 * TILE_ROWS };

/* Whether a word of weights serves two steps, since a is float32. */
#define WIDENS(extended) (PER_WORD == 2 && !(extended))

/* `step` counts from a word's first row. */
SOT_INLINE vi weights_at(const int32_t *b, const int step, const int extended) {
    if (!WIDENS(extended)) return vi_load(b + step * GROUP);
    const vi words = vi_load(b + step / 2 * GROUP);
    return (vi)(step % 2 ? high_bfloat16(words) : low_bfloat16(words));
}

SOT_INLINE total add_products(total sum, vi a, vi b, const int extended) {
#ifdef SOT_BYTES
    return vi_dot_quads(sum, a, b, extended);
#else
    return extended ? vf_dot_bfloat16(sum, a, b) : fmadd((vf)a, (vf)b, sum);
#endif
}

#define EACH_ROW SOT_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR SOT_UNROLL for (int j = 0; j < vectors; j++)

/* With a short sum, a tile would spend its time waiting for c and the addend. */
SOT_INLINE void fetch_later_tile(const sot_product *p, int64_t offset, const int vectors,
                                 const int is_narrow) {
    const float *c = p->c.data, *addend = p->epilogue.addend;
    const int width = vectors * VF >> is_narrow;
    offset += ROWS_AHEAD * p->c.row;
    for (int i = 0; i < TILE_ROWS; i++, offset += p->c.row)
        SOT_UNROLL for (int j = 0; j < width; j += LINE) {
            __builtin_prefetch(c + offset + j, 1, 2);
            if (addend) __builtin_prefetch(addend + offset + j, 0, 2);
        }
}

SOT_INLINE void multiply_tile(pass *s, int64_t top, int64_t column, int64_t spread, int64_t left,
                              const int rows, const int vectors, const int extended) {
    /* A narrow tile has too few sums to keep the multipliers busy, so it keeps two sets. */
    const int sets = vectors == 1 || (vectors == 2 && TILE_VECTORS == 4) ? 2 : 1;
#define STEP(step)                                                                         \
    do {                                                                                   \
        vi weights[WIDE];                                                                  \
        EACH_VECTOR weights[j] = weights_at(b + WORD_OFFSET(j, words), step, extended);    \
        EACH_ROW {                                                                         \
            const vi word = vi_splat(a[i][at + (step)]);                                   \
            total *row = totals[i] + (step) % sets * vectors;                              \
            EACH_VECTOR row[j] = add_products(row[j], word, weights[j], extended);         \
        }                                                                                  \
    } while (0)
    const sot_product *p = s->product;
    const int64_t words = s->group_words, two_steps = WIDENS(extended) ? 1 : 2;
    const int32_t *b = s->b + column_start(column, words), *a[TILE_ROWS];
    total totals[TILE_ROWS][WIDE];
    fetcher ahead = s->ahead;
    const int is_narrow = PER_WORD > 1 && p->narrow.out;
    const int64_t first = top * p->c.row + (column >> is_narrow), c_row = p->c.row;
    if (rows > 4) is_narrow ? fetch_later_tile(p, first, vectors, 1) : fetch_later_tile(p, first, vectors, 0);
    if (p->a.rows)
        EACH_ROW a[i] = s->a + p->a.rows[top + i];
    else
        EACH_ROW a[i] = s->a + (top + i) * p->a.row;
    EACH_ROW SOT_UNROLL for (int j = 0; j < sets * vectors; j++) totals[i][j] = (total){0};
    for (int64_t run = 0; run < s->run_count; run++) {
        int64_t at = s->runs[run];
        const int64_t end = at + s->run;
        for (; at < end - 3; at += 4, b += 2 * two_steps * GROUP) {
            __asm__("" : "+r"(at)); /* Or the compiler steps a pointer for each row. */
            if (rows > 2) SOT_UNROLL for (int i = 0; i < FETCHES; i++) fetch_next(&ahead);
            if (rows <= 2) EACH_VECTOR if (j * VF % GROUP == 0)
                SOT_UNROLL for (int word = 0; word < 2 * two_steps; word++)
                    fetch_ahead(b + WORD_OFFSET(j, words) + word * GROUP);
            STEP(0);
            STEP(1);
            STEP(2);
            STEP(3);
        }
        for (; at < end; at += 2, b += two_steps * GROUP) {
            STEP(0);
            if (at + 1 == end) {
                b += GROUP;
                break;
            }
            STEP(1);
        }
    }
    s->ahead.next = ahead.next;
    if (sets == 2) EACH_ROW EACH_VECTOR totals[i][j] += totals[i][vectors + j];

#define LOAD(from) load_lanes(from + OFFSET(j), LANES_OF(j))
    float *c = (float *)p->c.data + first;
    vf sums[TILE_ROWS][WIDE];
#ifdef SOT_BYTES
    const sot_grid *grids = p->grids + top;
    const int32_t *header = (int32_t *)p->b.data + column_start(column, words);
    EACH_VECTOR {
        const vf scale = load(header + WORD_OFFSET(j, words));
        const vf codes = s->is_last ? load(header + WORD_OFFSET(j, words) + GROUP) : splat(0);
        EACH_ROW sums[i][j] =
            (vf_from_vi(totals[i][j]) * grids[i].scale + codes * grids[i].offset) * scale;
    }
#else
    EACH_ROW EACH_VECTOR sums[i][j] = totals[i][j];
#endif
    if (s->accumulates) EACH_ROW EACH_VECTOR sums[i][j] += LOAD(c + i * c_row);
#define ADD(narrow)           \
    EACH_ROW EACH_VECTOR sums[i][j] += load_stored(from + first + i * c_row, OFFSET(j), LANES_OF(j), narrow)
#define STORE(narrow) \
    EACH_ROW EACH_VECTOR store_stored(c + i * c_row, OFFSET(j), sums[i][j], LANES_OF(j), narrow)
    if (s->is_last)
        FINISH_TILE_WITH(&p->epilogue, sums[i][j], LOAD(from + column), if (is_narrow) ADD(1); else ADD(0));
    if (is_narrow) STORE(1);
    else STORE(0);
}

/* Covers the rows from `top` to `bottom`, and as many columns as it can. Returns the next one. */
#define DEFINE_TILES(name, rows, vectors, extended)                                             \
    NOINLINE int64_t name(pass *s, int64_t top, int64_t bottom, int64_t first, int64_t end) {   \
        const tiling t = tiling_of(first, end, vectors, rows <= 2 && (vectors) > 1);            \
        for (; top < bottom; top += rows)                                                       \
            for (int64_t column = first; column < t.last; column += t.step)                     \
                multiply_tile(s, top, column, t.spread, end - column, rows, vectors, extended); \
        return t.next;                                                                          \
    }
/* Calls of the extended ones are left out, and so is their code, where no processor has them. */
#define DEFINE_BOTH(name, rows, vectors)            \
    DEFINE_TILES(name##_plain, rows, vectors, 0)    \
    DEFINE_TILES(name##_extended, rows, vectors, 1)
#define RUN(name, end)                                                                              \
    column = (EXTENSION & SOT_POSSIBLE_EXTENSIONS && s->extended ? name##_extended : name##_plain)( \
        s, top, bottom, column, end)
DEFINE_BOTH(six_rows, TILE_ROWS, TILE_VECTORS)
DEFINE_BOTH(six_rows_of_three, TILE_ROWS, 3)
DEFINE_BOTH(six_rows_of_two, TILE_ROWS, 2)
DEFINE_BOTH(six_narrow_rows, TILE_ROWS, 1)
DEFINE_BOTH(four_rows, 4, TILE_VECTORS)
DEFINE_BOTH(two_rows, 2, SOT_REGISTERS / 4 < WIDE ? SOT_REGISTERS / 4 : WIDE)
DEFINE_BOTH(two_narrow_rows, 2, 1)
DEFINE_BOTH(one_row, 1, WIDE)
DEFINE_BOTH(one_narrow_row, 1, 1)

static void multiply_sixes(pass *s, int64_t top, int64_t bottom, int64_t column, int64_t end) {
    /* Five vectors go faster as three and two than as four and one. */
    const int splits_five = VF == GROUP && ceil_div(end - column, VF) % 4 == 1;
    const int64_t whole = splits_five ? end - 4 * VF - 1 : end;
    if (whole - column > PANEL - VF) RUN(six_rows, whole);
    if (VF == GROUP && end - column > 2 * VF) RUN(six_rows_of_three, end);
    if (TILE_VECTORS > 2 && end - column > VF) RUN(six_rows_of_two, end);
    if (column < end) RUN(six_narrow_rows, end);
}

/* Of four rows, two or one. */
static void multiply_rest(pass *s, int64_t top, int64_t bottom, int64_t column, int64_t end) {
    if (bottom - top == 1) {
        RUN(one_row, end);
        if (column < end) RUN(one_narrow_row, end);
        return;
    }
    bottom - top == 2 ? (RUN(two_rows, end)) : (RUN(four_rows, end));
    if (column < end) RUN(two_narrow_rows, end);
}

static void multiply_strips(pass *s, region block) {
    /* Two rows cannot keep the multipliers busy, so 8 is cut as 4 + 4. */
    int64_t top = block.rows / TILE_ROWS * TILE_ROWS;
    if (top && block.rows - top >= 2 && block.rows - top < 4) top -= TILE_ROWS;
    if (top) multiply_sixes(s, 0, top, block.left, block.right);
    for (int64_t rows = 4; rows; rows /= 2)
        for (; block.rows - top >= rows; top += rows)
            multiply_rest(s, top, top + rows, block.left, block.right);
}

SOT_INLINE int64_t steps_in(const sot_product *p) {
    return p->rounding == SOT_IS_ROUNDED ? ceil_div(p->k, PER_WORD) : p->k;
}

static int64_t fetches_in(const sot_product *p, region block) {
    const int64_t tiles = ceil_div(block.rows, TILE_ROWS) * max((block.right - block.left) / PANEL, 1);
    return tiles * (steps_in(p) / 4) * FETCHES;
}

/* Sums that are too long for the cache are added in parts: some runs, or some of the only run.
 * Those wait in c, unless that is narrow or holds the addend. */
static void multiply_block(const sot_product *p, region block, fetcher ahead) {
    static const int64_t only_run = 0;
    const int64_t steps = steps_in(p), width = block.right - block.left;
    const int widens = WIDENS(p->rounding == SOT_IS_ROUNDED);
    pass s = {p, p->a.data, .runs = &only_run, .run_count = 1, .ahead = ahead};
    s.extended = PER_WORD == 4 ? has_extension(EXTENSION) : p->rounding == SOT_IS_ROUNDED;
    s.group_words = p->b_panel ? p->b_panel : words_in(p->k) * GROUP;
    int64_t depth = max(steps, 1);
    if (steps > 512 && block.rows > TILE_ROWS && !p->narrow.out && p->epilogue.addend != p->c.data)
        depth = even_piece(steps, max(sot_runtime->level2_bytes / 2 / (width * 4), 512),
                           p->a.columns ? p->run : BLOCK);
    for (int64_t first = 0; first < max(steps, 1); first += depth) {
        s.b = (int32_t *)p->b.data + (HEADER_WORDS + (first >> widens)) * GROUP;
        s.run = min(depth, steps - first);
        s.accumulates = p->accumulates || first > 0, s.is_last = first + depth >= steps;
        if (p->a.columns)
            s.runs = p->a.columns + first / p->run, s.run_count = s.run / p->run, s.run = p->run;
        else
            s.a = (int32_t *)p->a.data + first;
        multiply_strips(&s, block);
    }
}

/* ---- Rounding a, whose rows each have a grid of their own ---- */

/* Rows a multiple of 1024 bytes apart would all fall in the same few sets of the cache. */
SOT_INLINE int64_t rounded_row(const sot_product *p) {
    const int64_t words = ceil_div(p->k, PER_WORD);
    return words % (16 * LINE) ? words : words + LINE;
}

static int64_t rounded_row_bytes(const sot_product *p) {
    if (p->rounding == SOT_IS_ROUNDED) return 0;
    if (!multiplies_words(p->rounding)) return p->narrow.in ? p->k * 4 : 0;
    return (rounded_row(p) + 1) * 4 + sizeof(sot_grid);
}

SOT_INLINE void round_stored_rows(sot_product *p, void *memory, const int is_narrow) {
#define ROW(i) ((const float *)a.data + (a.rows ? a.rows[i] : (i) * a.row))
    const sot_matrix a = p->a;
    const int64_t m = p->m, k = p->k, row = rounded_row(p);
    int32_t *out = memory;
#ifdef SOT_BYTES
    const float *factors = p->factors, *offsets = p->offsets;
#define VALUES(i) ((values){ROW(i), factors, offsets, k, is_narrow})
    sot_grid *found = (sot_grid *)(out + m * row + SPARE_WORDS);
    for (int64_t top = 0; top < m; top += VF) {
        const int64_t rows = min(m - top, VF);
        vi above[VF], below[VF];
        for (int64_t i = 0; i < VF; i++) {
            const extent e = i < rows ? extent_of(VALUES(top + i)) : (extent){0};
            above[i] = e.above, below[i] = e.below;
        }
        const grids g = grids_spanning((extent){vi_maxima(above), vi_maxima(below)});
        for (int64_t lane = 0; lane < rows; lane++) {
            round_to_bytes(out + (top + lane) * row, VALUES(top + lane), g.inverse[lane],
                           g.zero[lane]);
            found[top + lane] = (sot_grid){g.scale[lane], g.offset[lane]};
        }
    }
    p->grids = found, p->epilogue = showing_nan(p->epilogue);
#else
    if (is_narrow) { /* The processor cannot multiply it as it is. */
        for (int64_t i = 0; i < m; i++) widen_run((float *)memory + i * k, ROW(i), k);
        p->a = (sot_matrix){memory, k, 1};
        return;
    }
    const int is_dense = !a.rows && a.row == k && 2 * row == k;
    for (int64_t i = 0; i < (is_dense ? 1 : m); i++)
        round_to_bfloat16(out + i * row, ROW(i), is_dense ? m * k : k);
#endif
    p->a = (sot_matrix){out, row, 1}, p->rounding = SOT_IS_ROUNDED;
}

static void round_rows(sot_product *p, void *memory) {
    PER_WORD > 1 && p->narrow.in ? round_stored_rows(p, memory, 1) : round_stored_rows(p, memory, 0);
}

SOT_EXPORT int sot_entry(const sot_product *p) {
    if (PER_WORD != 2 || !p->narrow.in || !multiplies_words(p->rounding)) return multiply_in_tasks(p);
    sot_product ready = *p;
    ready.rounding = SOT_IS_ROUNDED;
    return multiply_in_tasks(&ready);
}
