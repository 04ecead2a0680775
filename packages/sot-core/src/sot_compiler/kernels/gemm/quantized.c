/* Products with weights that are packed as int8 or int4. The rows of a are contiguous.
 *
 * Each block of a row is rounded to 16-bit integers, which multiply twice as fast as floats. That
 * is as quick as 8 bits would be with AVX2, and loses next to nothing beside the weights' rounding.
 * A block that holds NaN or infinity makes its row of the result NaN.
 */
#include "gemm/tasks.h"
#include "vmath.h"

enum { ROWS = 4, FETCHES = BLOCK_WORDS / 4 };

/* A block of a row of a: an element is its code times the scale. */
typedef struct {
    int32_t pairs[PAIRS];
    float scale, sum;
} rounded_block;

static void round_block(rounded_block *out, const float *x) {
    vi largest = {0};
    SOT_UNROLL for (int i = 0; i < BLOCK; i += VF) {
        const vi bits = (vi)vf_abs(load(x + i));
        largest = vi_select(bits > largest, bits, largest);
    }
    /* The inverse of less than this would overflow. */
    const float size = vf_max_lane(vf_max((vf)largest, splat(1e-33f))), inverse = INT16_MAX / size;
    vf sum = splat(0);
    SOT_UNROLL for (int i = 0; i < PAIRS; i += VF) {
        const vf low = load(x + i) * inverse + SOT_ROUNDER;
        const vf high = load(x + i + PAIRS) * inverse + SOT_ROUNDER;
        vi_store(out->pairs + i, ((vi)low & 0xffff) | (vi)((vu)high << 16));
        sum += rounded(low - SOT_ROUNDER) + rounded(high - SOT_ROUNDER);
    }
    out->scale = size / INT16_MAX;
    out->sum = vf_sum(sum) * out->scale;
}

typedef struct {
    const sot_product *product;
    rounded_block *blocks;
} rounding;

static void round_rows(void *context, int64_t begin, int64_t end) {
    const rounding *r = context;
    const sot_product *p = r->product;
    rounded_block *out = r->blocks + begin * ceil_div(p->k, BLOCK);
    for (int64_t row = begin; row < end; row++) {
        const float *x = (const float *)p->a.data + row * p->a.row;
        int64_t left = p->k;
        for (; left >= BLOCK; left -= BLOCK, x += BLOCK) round_block(out++, x);
        if (!left) continue;
        float last[BLOCK] = {0};
        copy_run(last, x, left);
        round_block(out++, last);
    }
}

#define EACH_ROW SOT_UNROLL for (int i = 0; i < rows; i++)
#define EACH_VECTOR SOT_UNROLL for (int j = 0; j < vectors; j++)
#define WORDS(word) vi_load(b + WORD_OFFSET(j, words) + (word) * GROUP)
#define CODES ((vi)((vu)WORDS(word) >> field * BITS) & LARGEST_CODE * 0x10001)

/* Rows that the tile has to spare repeat the last one. A lone vector may be short of lanes. */
SOT_INLINE void multiply_tile(const sot_product *p, fetcher *fetching, int64_t top, int64_t last,
                              int64_t column, int64_t spread, int64_t lanes, const int rows,
                              const int vectors, const int extended) {
    const int64_t blocks = ceil_div(p->k, BLOCK), words = words_in(p->k) * GROUP;
    const int32_t *b = (const int32_t *)p->b.data + column_start(column, words);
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
            SOT_UNROLL for (int field = 0; field < FIELDS; field++) {
                const int64_t place = (word - 1) * FIELDS + field;
                if (rows == 1) {
                    if (!field) EACH_VECTOR if (j * VF % GROUP == 0)
                        fetch_ahead(b + WORD_OFFSET(j, words) + word * GROUP);
                    const vi pair = vi_splat(a[0][block].pairs[place]);
                    EACH_VECTOR sums[0][j] = vi_dot_pairs(sums[0][j], pair, CODES, extended);
                    continue;
                }
                vi codes[TILE_VECTORS];
                EACH_VECTOR codes[j] = CODES;
                EACH_ROW {
                    const vi pair = vi_splat(a[i][block].pairs[place]);
                    EACH_VECTOR sums[i][j] = vi_dot_pairs(sums[i][j], pair, codes[j], extended);
                }
            }
        EACH_VECTOR {
            const vf scale = low_bfloat16(WORDS(0)), offset = high_bfloat16(WORDS(0));
            EACH_ROW {
                const vf total = fmadd(offset, splat(a[i][block].sum), totals[i][j]);
                totals[i][j] = fmadd(vf_from_vi(sums[i][j]) * a[i][block].scale, scale, total);
            }
        }
    }
    fetching->next = ahead.next;
#define LOAD(from) (vectors == 1 ? load_upto(from, lanes) : load(from + OFFSET(j)))
#define PLACE (min(top + i, last) * p->c.row + column)
    FINISH_TILE(&p->epilogue, totals[i][j], LOAD(from + column), LOAD(from + PLACE));
    EACH_ROW EACH_VECTOR
        store_upto((float *)p->c.data + PLACE + OFFSET(j), totals[i][j], vectors == 1 ? lanes : VF);
}

static int has_extension;

__attribute__((constructor)) static void initialise(void) { has_extension = sot_has_extension(); }

#define DEFINE_TILES(name, rows, vectors, extended)                                            \
    NOINLINE int64_t name(const sot_product *p, fetcher *f, int64_t top, int64_t last,         \
                          int64_t column, int64_t end) {                                       \
        RUN_TILES(vectors, rows == 1,                                                          \
                  multiply_tile(p, f, top, last, column, spread, end - column, rows, vectors,  \
                                extended));                                                    \
    }
DEFINE_TILES(several_rows, ROWS, TILE_VECTORS, 0)
DEFINE_TILES(several_rows_extended, ROWS, TILE_VECTORS, SOT_MAY_HAVE_EXTENSION)
DEFINE_TILES(several_narrow_rows, ROWS, 1, 0)
DEFINE_TILES(one_row, 1, WIDE, 0)

static void multiply_block(const sot_product *p, region block) {
    const int64_t strips = ceil_div(block.bottom - block.top, ROWS);
    const int64_t tiles = strips * (block.right - block.left) / PANEL;
    fetcher ahead = next_block(p, block, tiles * ceil_div(p->k, BLOCK) * FETCHES);
    const __auto_type several =
        SOT_MAY_HAVE_EXTENSION && has_extension ? several_rows_extended : several_rows;
    for (int64_t top = block.top, last = block.bottom - 1; top <= last; top += ROWS) {
        int64_t column = block.left;
        if (top == last) column = one_row(p, &ahead, top, last, column, block.right);
        column = several(p, &ahead, top, last, column, block.right);
        if (column < block.right) several_narrow_rows(p, &ahead, top, last, column, block.right);
    }
}

SOT_EXPORT int sot_entry(const sot_product *p) {
    const int64_t bytes = p->m * ceil_div(p->k, BLOCK) * (int64_t)sizeof(rounded_block);
    rounding r = {p, sot_runtime->scratch(SOT_PACKED_A, bytes)};
    if (!r.blocks) return 1;
    sot_parallel(p->m, p->m * p->k, round_rows, &r);
    sot_product rounded = *p;
    rounded.a.data = r.blocks;
    multiply_in_tasks(&rounded);
    return 0;
}
