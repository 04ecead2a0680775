/* Packs float32 matrices, and rounds their elements to the format. A lane is a column. */
#include "gemm/packed.h"

#ifdef SOT_QUANTIZED

/* Rounding to the nearest code of the whole range wastes codes on the rare values at its ends. So
 * the scale and offset are refitted to the codes by least squares, and the best fit is kept. */
enum { REFITS = BITS == 4 ? 4 : 0 };

typedef struct {
    vf scale, offset;
} grid;

SOT_INLINE vf code_of(vf x, grid g) {
    /* With a scale of 0 the quotient is NaN or infinite, and any code will do. */
    const vf code = vf_max((x - g.offset) / g.scale, splat(0));
    return (vf_min(code, splat(LARGEST_CODE)) + SOT_ROUNDER) - SOT_ROUNDER;
}

/* From the least value to the greatest. NaN if one of them is not finite. */
static grid spanning(const vf *x, int rows) {
    vf low = x[0], high = x[0], probe = splat(0);
    for (int i = 0; i < rows; i++)
        low = vf_min(x[i], low), high = vf_max(x[i], high), probe += x[i] * 0;
    const vf offset = to_bfloat16(low + probe);
    return (grid){to_bfloat16(high / LARGEST_CODE - offset / LARGEST_CODE), offset};
}

static grid best_grid(const vf *x, int rows) {
    grid best = spanning(x, rows), g = best;
    vf least_error = splat(SOT_INFINITY);
    for (int turn = 0; REFITS && turn <= REFITS; turn++) {
        vf codes = {0}, squares = {0}, values = {0}, products = {0}, error = {0};
        for (int i = 0; i < rows; i++) {
            const vf code = code_of(x[i], g), miss = code * g.scale + g.offset - x[i];
            codes += code, squares += code * code, values += x[i], products += code * x[i];
            error += miss * miss;
        }
        const vi is_better = error < least_error;
        least_error = vf_select(is_better, error, least_error);
        best.scale = vf_select(is_better, g.scale, best.scale);
        best.offset = vf_select(is_better, g.offset, best.offset);
        const float count = rows;
        const vf spread = count * squares - codes * codes;
        g.scale = to_bfloat16((count * products - codes * values) / spread);
        g.offset = to_bfloat16((values - g.scale * codes) / count);
    }
    return best;
}

static void pack_block(int32_t *out, const vf *x, int rows) {
    const grid g = best_grid(x, rows);
    vi words[BLOCK_WORDS] = {halves(g.scale, g.offset)};
    for (int i = 0; i < rows; i++) {
        const int pair = i % PAIRS, shift = i / PAIRS * 16 + pair % FIELDS * BITS;
        words[1 + pair / FIELDS] |= (vi)(__builtin_convertvector(code_of(x[i], g), vi)) << shift;
    }
    for (int i = 0; i < BLOCK_WORDS; i++) vi_store(out + i * GROUP, words[i]);
}

#elif defined(SOT_BFLOAT16)

static void pack_block(int32_t *out, const vf *x, int rows) {
    for (int i = 0; i < rows; i += 2, out += GROUP)
        vi_store(out, halves(to_bfloat16(x[i]), i + 1 < rows ? to_bfloat16(x[i + 1]) : splat(0)));
}

#elif defined(SOT_BYTES)

/* Its x have been scaled to the codes' range. */
static void pack_block(int32_t *out, const vf *x, int rows) {
    for (int i = 0; i < rows; i += 4, out += GROUP) {
        vu word = {0};
        for (int byte = 0; byte < 4; byte++)
            word |= ((vu)(x[i + byte] + SOT_ROUNDER) & 0xff) << 8 * byte;
        vi_store(out, (vi)word);
    }
}

#else

static void pack_block(int32_t *out, const vf *x, int rows) {
    for (int i = 0; i < rows; i++) store(out + i * GROUP, x[i]);
}

#endif

/* A vector of columns from `left`, for the rows of the block at `top`. Zeros fill the rest. */
static int read_block(vf x[BLOCK], const sot_packing *p, const float *in, int64_t top,
                      int64_t left) {
    const int64_t rows = min(p->k - top, BLOCK);
    clear_run((float *)x, BLOCK * VF);
    if (left < p->n && p->in.column == 1)
        for (int64_t i = 0; i < rows; i++)
            x[i] = load_upto(in + (top + i) * p->in.row + left, p->n - left);
    else
        for (int64_t j = 0; j < min(p->n - left, VF); j++)
            for (int64_t i = 0; i < rows; i++)
                x[i][j] = in[(top + i) * p->in.row + (left + j) * p->in.column];
    return (int)rows;
}

#ifdef SOT_BYTES

/* The scale of a column that holds NaN or infinity is NaN. */
static void pack_columns(int32_t *out, const sot_packing *p, const float *in, int64_t left) {
    vf x[BLOCK], sum = {0};
    vi largest = (vi)splat(SMALLEST_RANGE);
    for (int64_t top = 0; top < p->k; top += BLOCK)
        for (int i = read_block(x, p, in, top, left); i--;)
            largest = vi_max(largest, (vi)vf_abs(x[i]));
    const vf inverse = INT8_MAX / (vf)largest;
    for (int64_t top = 0; top < p->k; top += BLOCK) {
        const int rows = read_block(x, p, in, top, left);
        for (int i = 0; i < rows; i++) sum += x[i] = vf_rint(x[i] * inverse);
        pack_block(out + words_in(top) * GROUP, x, rows);
    }
    store(out, (vf)largest / INT8_MAX + (vf)largest * 0), store(out + GROUP, sum);
}

#else

static void pack_columns(int32_t *out, const sot_packing *p, const float *in, int64_t left) {
    vf x[BLOCK];
    for (int64_t top = 0; top < p->k; top += BLOCK, out += BLOCK_WORDS * GROUP)
        pack_block(out, x, read_block(x, p, in, top, left));
}

#endif

static void pack_groups(void *context, int64_t begin, int64_t end) {
    const sot_packing *p = context;
    const int64_t groups = ceil_div(p->n, GROUP);
    for (int64_t group = begin; group < end; group++) {
        const float *in = (const float *)p->in.data + group / groups * p->item;
        int32_t *out = (int32_t *)p->out + group * words_in(p->k) * GROUP;
        for (int lane = 0; lane < GROUP; lane += VF)
            pack_columns(out + lane, p, in, group % groups * GROUP + lane);
    }
}

SOT_EXPORT int sot_entry(const sot_packing *p) {
    sot_parallel(p->items * ceil_div(p->n, GROUP), p->items * p->k * p->n, pack_groups, (void *)p);
    return 0;
}
