/* Products with weights that are packed as int8 or int4. A row of a is contiguous, or made of runs.
 *
 * Each block of a row is rounded to 16-bit integers, which multiply twice as fast as floats, and
 * lose next to nothing beside the weights' rounding. If the product may round, and the processor
 * has SOT_INTEGER_DOTS, it is rounded to 8 bits, which multiply twice as fast again. A block that
 * holds NaN or infinity makes its row of the result NaN.
 */
#include "gemm/tasks.h"

enum { ROWS = 4, FETCHES = BLOCK_WORDS / 4 };

/* How a tile multiplies. A quad is two pairs, NEIGHBOUR apart, whose bytes alternate. */
enum method { PLAIN_PAIRS, EXTENDED_PAIRS, QUADS };
enum { NEIGHBOUR = FIELDS / 2 };

SOT_INLINE enum method method_of(const sot_product *p) {
    return !has_extension(SOT_INTEGER_DOTS) ? PLAIN_PAIRS : p->rounding ? QUADS : EXTENDED_PAIRS;
}

/* A block of a row of a: an element is its code times the scale. */
typedef struct {
    int32_t pairs[PAIRS];
    float scale, sum;
} rounded_block;

SOT_INLINE void round_block(rounded_block *out, const float *x, int as_quads) {
    vi largest = (vi)splat(SMALLEST_RANGE);
    SOT_UNROLL for (int i = 0; i < BLOCK; i += VF)
        largest = vi_max(largest, (vi)vf_abs(load(x + i)));
    SOT_FOLD(largest, VF, vi_max);
    const float steps = as_quads ? INT8_MAX : INT16_MAX;
    const float size = ((vf)largest)[0], inverse = steps / size;
    vf sum = splat(0);
    SOT_UNROLL for (int i = 0; i < PAIRS; i += VF) {
        const vf low = load(x + i) * inverse + SOT_ROUNDER;
        const vf high = load(x + i + PAIRS) * inverse + SOT_ROUNDER;
        const vi pairs = ((vi)low & 0xffff) | (vi)((vu)high << 16), bytes = pairs & 0xff00ff;
        const vi quads = bytes | (vi)((vu)VF_SHUFFLE(bytes, bytes, SOT_LANE_XOR, NEIGHBOUR) << 8);
        vi_store(out->pairs + i, as_quads ? quads : pairs);
        sum += rounded(low - SOT_ROUNDER) + rounded(high - SOT_ROUNDER);
    }
    out->scale = size * (1 / steps);
    out->sum = vf_sum(sum) * out->scale;
}

static int64_t rounded_row_bytes(const sot_product *p) {
    return max(ceil_div(p->k, BLOCK), 1) * (int64_t)sizeof(rounded_block);
}

static void round_rows(sot_product *p, void *memory) {
    const int64_t blocks = ceil_div(p->k, BLOCK), whole = p->a.columns ? 0 : p->k / BLOCK;
    const int as_quads = method_of(p) == QUADS;
    rounded_block *out = memory;
    float *rest = (float *)(out + p->m * blocks); /* In the spare rows: what must be gathered. */
    clear_run(rest, (blocks - whole) * BLOCK);
    for (int64_t row = 0; row < p->m; row++) {
        const float *x = (const float *)p->a.data + (p->a.rows ? p->a.rows[row] : row * p->a.row);
        if (!p->a.columns) copy_run(rest, x + whole * BLOCK, p->k % BLOCK);
        for (int64_t run = 0; p->a.columns && run < p->k / p->run; run++)
            copy_run(rest + run * p->run, x + p->a.columns[run], p->run);
        for (int64_t i = 0; i < blocks; i++)
            round_block(out++, i < whole ? x + i * BLOCK : rest + (i - whole) * BLOCK, as_quads);
    }
    p->a.data = memory, p->epilogue = showing_nan(p->epilogue);
}

#define EACH_ROW SOT_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR SOT_UNROLL for (int j = 0; j < vectors; j++)
#define WORDS(word) vi_load(b + WORD_OFFSET(j, words) + (word) * GROUP)

SOT_INLINE vi codes_in(vi words, const int field, const enum method method) {
    return (vi)((vu)words >> field * BITS & LARGEST_CODE * (method == QUADS ? 0x1010101u : 0x10001u));
}

SOT_INLINE vi add_products(vi sum, vi activations, vi codes, const enum method method) {
    if (method == QUADS) return vi_dot_quads(sum, codes, activations, 1);
    return vi_dot_pairs(sum, activations, codes, method == EXTENDED_PAIRS);
}

/* Rows that the tile has to spare repeat the last one. */
SOT_INLINE void multiply_tile(const sot_product *p, fetcher *fetching, int64_t top, int64_t column,
                              int64_t spread, int64_t left, const int rows, const int vectors,
                              const enum method method) {
    const int64_t blocks = ceil_div(p->k, BLOCK), words = words_in(p->k) * GROUP, last = p->m - 1;
    const int32_t *b = (const int32_t *)p->b.data + column_start(column, words);
    const int fields = method == QUADS ? NEIGHBOUR : FIELDS;
    const rounded_block *a[ROWS];
    vf totals[ROWS][WIDE];
    fetcher ahead = *fetching;
    EACH_ROW a[i] = (const rounded_block *)p->a.data + min(top + i, last) * blocks;
    EACH_ROW EACH_VECTOR totals[i][j] = splat(0);
    for (int64_t block = 0; block < blocks; block++, b += BLOCK_WORDS * GROUP) {
        vi sums[ROWS][WIDE];
        EACH_ROW EACH_VECTOR sums[i][j] = vi_splat(0);
        if (rows > 1) SOT_UNROLL for (int i = 0; i < FETCHES; i++) fetch_next(&ahead);
        _Pragma("GCC unroll 1") for (int64_t word = 1; word < BLOCK_WORDS; word++)
            SOT_UNROLL for (int field = 0; field < fields; field++) {
                const int64_t place = (word - 1) * FIELDS + field;
                if (rows == 1) {
                    if (!field) EACH_VECTOR if (j * VF % GROUP == 0)
                        fetch_ahead(b + WORD_OFFSET(j, words) + word * GROUP);
                    const vi x = vi_splat(a[0][block].pairs[place]);
                    EACH_VECTOR sums[0][j] =
                        add_products(sums[0][j], x, codes_in(WORDS(word), field, method), method);
                    continue;
                }
                vi codes[TILE_VECTORS];
                EACH_VECTOR codes[j] = codes_in(WORDS(word), field, method);
                EACH_ROW {
                    const vi x = vi_splat(a[i][block].pairs[place]);
                    EACH_VECTOR sums[i][j] = add_products(sums[i][j], x, codes[j], method);
                }
            }
        EACH_VECTOR {
            const vf scale = low_bfloat16(WORDS(0));
            vf offset = high_bfloat16(WORDS(0));
            if (method == QUADS && SOT_CODE_BIAS) offset += scale * SOT_CODE_BIAS;
            EACH_ROW {
                const vf total = fmadd(offset, splat(a[i][block].sum), totals[i][j]);
                totals[i][j] = fmadd(vf_from_vi(sums[i][j]) * a[i][block].scale, scale, total);
            }
        }
    }
    fetching->next = ahead.next;
#define LOAD(from) load_lanes(from + OFFSET(j), LANES_OF(j))
#define PLACE (min(top + i, last) * p->c.row + column)
    FINISH_TILE(&p->epilogue, totals[i][j], LOAD(from + column), LOAD(from + PLACE));
    EACH_ROW EACH_VECTOR
        store_lanes((float *)p->c.data + PLACE + OFFSET(j), totals[i][j], LANES_OF(j));
}

#define DEFINE_TILES(name, rows, vectors, method)                                            \
    NOINLINE int64_t name(const sot_product *p, fetcher *f, int64_t top, int64_t column,     \
                          int64_t end) {                                                     \
        const tiling t = tiling_of(column, end, vectors, rows == 1);                         \
        for (; column < t.last; column += t.step)                                            \
            multiply_tile(p, f, top, column, t.spread, end - column, rows, vectors, method); \
        return t.next;                                                                       \
    }
DEFINE_TILES(several_rows, ROWS, TILE_VECTORS, PLAIN_PAIRS)
DEFINE_TILES(several_rows_extended, ROWS, TILE_VECTORS, EXTENDED_PAIRS)
DEFINE_TILES(several_rows_of_quads, ROWS, TILE_VECTORS, QUADS)
DEFINE_TILES(narrow_rows, ROWS, 1, PLAIN_PAIRS)
DEFINE_TILES(narrow_rows_of_quads, ROWS, 1, QUADS)
DEFINE_TILES(one_row, 1, WIDE, PLAIN_PAIRS)
DEFINE_TILES(one_row_of_quads, 1, WIDE, QUADS)

static int64_t fetches_in(const sot_product *p, region block) {
    const int64_t tiles = ceil_div(block.rows, ROWS) * (block.right - block.left) / PANEL;
    return tiles * ceil_div(p->k, BLOCK) * FETCHES;
}

static void multiply_block(const sot_product *p, region block, fetcher ahead) {
#define RUN(tiles) column = (tiles)(p, &ahead, top, column, block.right)
    const enum method method = SOT_POSSIBLE_EXTENSIONS ? method_of(p) : PLAIN_PAIRS;
    for (int64_t top = 0; top < block.rows; top += ROWS) {
        int64_t column = block.left;
        if (top == block.rows - 1) RUN(method == QUADS ? one_row_of_quads : one_row);
        if (column < block.right)
            RUN(method == QUADS ? several_rows_of_quads
                : method        ? several_rows_extended
                                : several_rows);
        if (column < block.right) RUN(method == QUADS ? narrow_rows_of_quads : narrow_rows);
    }
}

SOT_EXPORT int sot_entry(const sot_product *p) { return multiply_in_tasks(p); }
