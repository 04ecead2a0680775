/* Products with weights that are packed as int8 or int4. The rows of a are contiguous.
 *
 * Each block of a row is rounded to 16-bit integers, which multiply twice as fast as floats. That
 * is as quick as 8 bits would be with AVX2, and loses next to nothing beside the weights' rounding.
 * A block that holds NaN or infinity makes its row of the result NaN.
 */
#include "gemm/tasks.h"
#include "vmath.h"

enum { ROWS = 4, STREAM_AHEAD = 2048 };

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
#define WORDS(word) vi_load(b + column_start(j * VF, words) + (word) * GROUP)

/* Rows that the tile has to spare repeat the last one. A lone vector may be short of lanes. */
SOT_INLINE void multiply_tile(const sot_product *p, fetcher *fetching, int64_t top, int64_t last,
                              int64_t column, int64_t lanes, const int rows, const int vectors,
                              const int extended) {
    const int64_t blocks = ceil_div(p->k, BLOCK), words = words_in(p->k) * GROUP;
    const int32_t *b = (const int32_t *)p->b.data + column_start(column, words);
    const rounded_block *a[ROWS];
    vf totals[ROWS][TILE_VECTORS];
    fetcher ahead = *fetching;
    EACH_ROW a[i] = (const rounded_block *)p->a.data + min(top + i, last) * blocks;
    EACH_ROW EACH_VECTOR totals[i][j] = splat(0);
    for (int64_t block = 0; block < blocks; block++, b += BLOCK_WORDS * GROUP) {
        vi sums[ROWS][TILE_VECTORS];
        EACH_ROW EACH_VECTOR sums[i][j] = vi_splat(0);
        SOT_UNROLL for (int word = 0; word < BLOCK_WORDS; word++) {
            if (rows > 1) fetch_next(&ahead);
            EACH_VECTOR if (rows == 1 && j * VF % GROUP == 0)
                __builtin_prefetch(b + column_start(j * VF, words) + word * GROUP + STREAM_AHEAD / 4);
            SOT_UNROLL for (int field = 0; field < FIELDS; field++) if (word) {
                vi codes[TILE_VECTORS];
                EACH_VECTOR codes[j] = (vi)((vu)WORDS(word) >> field * BITS) & LARGEST_CODE * 0x10001;
                EACH_ROW {
                    const vi pair = vi_splat(a[i][block].pairs[(word - 1) * FIELDS + field]);
                    EACH_VECTOR sums[i][j] = vi_dot_pairs(sums[i][j], pair, codes[j], extended);
                }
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
#define LOAD(from) (vectors == 1 ? load_upto(from, lanes) : load(from + j * VF))
#define PLACE (min(top + i, last) * p->c.row + column)
    FINISH_TILE(&p->epilogue, totals[i][j], LOAD(from + column), LOAD(from + PLACE));
    EACH_ROW EACH_VECTOR
        store_upto((float *)p->c.data + PLACE + j * VF, totals[i][j], vectors == 1 ? lanes : VF);
}

static int has_extension;

__attribute__((constructor)) static void initialise(void) { has_extension = sot_has_extension(); }

/* Takes as many tiles of its shape as there is room for, and returns the next column. */
#define DEFINE_TILES(name, rows, vectors, extended)                                         \
    NOINLINE int64_t name(const sot_product *p, fetcher *f, int64_t top, int64_t last,      \
                          int64_t column, int64_t end) {                                    \
        for (; end - column >= (vectors == 1 ? 1 : vectors * VF); column += vectors * VF)   \
            multiply_tile(p, f, top, last, column, end - column, rows, vectors, extended);  \
        return column;                                                                      \
    }
DEFINE_TILES(several_rows, ROWS, TILE_VECTORS, 0)
DEFINE_TILES(several_rows_extended, ROWS, TILE_VECTORS, SOT_MAY_HAVE_EXTENSION)
DEFINE_TILES(several_narrow_rows, ROWS, 1, 0)
DEFINE_TILES(one_row, 1, TILE_VECTORS, 0)

static void multiply_block(const sot_product *p, region block) {
    const int64_t words = words_in(p->k) * GROUP, strips = ceil_div(block.bottom - block.top, ROWS);
    const int32_t *end = (const int32_t *)p->b.data + ceil_div(block.right, GROUP) * words;
    /* A tile fetches once for each word of a column. */
    fetcher ahead = {(const char *)end, min(ceil_div(4 * PANEL, strips), 64)};
    const __auto_type several =
        SOT_MAY_HAVE_EXTENSION && has_extension ? several_rows_extended : several_rows;
    for (int64_t top = block.top, last = block.bottom - 1; top <= last; top += ROWS) {
        const int64_t column =
            (top == last ? one_row : several)(p, &ahead, top, last, block.left, block.right);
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
