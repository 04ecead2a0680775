/* A convolution of one group whose filters are packed as a matrix [tap][channel] by [filter].
 *
 * Each band of the image is padded, and rounded, into memory that stays in the cache. With bfloat16
 * or bytes, zeros in the filters make the channels of a tap up to whole words.
 */
#include "conv/bands.h"
#include "conv/padding.h"
#include "gemm/packed.h"
#ifndef SOT_QUANTIZED
#include "gemm/rounding.h"
#else
enum { PER_WORD = 1 }; /* quantized.c rounds each patch by itself. */
#endif

/* What a band's input should take in the cache, unless that leaves too few pixels for each read of
 * the filters, or too few rows beside those that it shares with its neighbours. */
enum { BAND_FLOATS = 32 << 10, FEWEST_PIXELS = 400, FEWEST_ROWS = 4, SHARED_PIXELS = 96 };

typedef struct {
    const sot_conv *conv;
    banding bands;
    int failed;
} job;

#if defined(SOT_BFLOAT16) || defined(SOT_BYTES)

/* Turns a row of pixels into words. For bytes, the factors repeat for a vector of pixels. */
SOT_INLINE void round_row(int32_t *out, values row, int64_t period, const grids *g) {
#ifdef SOT_BYTES
    for (int64_t left = row.count; left > 0; left -= period, row.x += period >> row.is_narrow, out += period / 4)
        row.count = min(left, period), round_to_bytes(out, row, g->inverse[0], g->zero[0]);
#else
    round_to_bfloat16(out, row.x, row.count);
#endif
}

SOT_INLINE grids grid_of_image(values row, int64_t period, int64_t rows, int64_t stride) {
    extent all = {0};
    for (const float *first = row.x; rows > 0; rows--, first += stride)
        for (int64_t i = 0; i < row.count; i += period) {
            const extent e = extent_of((values){first + (i >> row.is_narrow), row.factors, NULL,
                                                min(row.count - i, period), row.is_narrow});
            all = (extent){vi_max(all.above, e.above), vi_max(all.below, e.below)};
        }
    SOT_FOLD(all.above, VF, vi_max);
    SOT_FOLD(all.below, VF, vi_max);
    return grids_spanning(all);
}

SOT_INLINE void fill(int32_t *out, int64_t count, int32_t word) {
    for (int64_t i = 0; i < count; i += VF) vi_store(out + i, vi_splat(word));
}

/* Pads x, and turns it into words. With bytes, all the pixels of an image get one grid. */
SOT_INLINE int round_band(view *x, sot_product *p, const sot_conv *c, int64_t channels,
                          const int is_narrow) {
    const int64_t height = reach(c->h), width = reach(c->w);
    int64_t top = c->h.padding, left = c->w.padding;
    const int64_t stored = channels >> is_narrow;
    if (x->channel != 1 || x->column != stored || x->channels != stored) {
        if (pad_densely(x, top, left, height, width, stored)) return 1;
        top = left = 0;
    }
    const int64_t column = channels / PER_WORD, row = width * column, period = VF * channels;
    const int64_t words = x->batch * height * row + SPARE_WORDS, pixels = c->h.out * c->w.out;
    int32_t *const out = (int32_t *)scratch(SOT_PACKED_B, words + period + 2 * p->m);
    if (!out) return 1;
    float *factors = c->factors ? (float *)out + words : NULL;
    sot_grid *found = (sot_grid *)(out + words + period);
    if (factors) clear_run(factors, period);
    for (int64_t i = 0; factors && i < VF; i++)
        copy_run(factors + i * channels, c->factors, c->in_channels);
    top = min(top, height), left = min(left, width);
    const int64_t rows = min(x->height, height - top), columns = min(x->width, width - left);
    for (int64_t image = 0; image < x->batch; image++) {
        values from = {x->data + image * x->image, factors, NULL, columns * channels, is_narrow};
        const grids g = PER_WORD == 4 ? grid_of_image(from, period, rows, x->row) : (grids){0};
        const int32_t zero = (((vu)g.zero)[0] & 0xff) * 0x1010101u;
        int32_t *done = out + image * height * row, *end = done + height * row;
        int32_t *next = done + top * row + left * column;
        for (int64_t i = 0; i < rows; i++, from.x += x->row, next += row) {
            fill(done, next - done, zero);
            round_row(next, from, period, &g);
            done = next + columns * column;
        }
        fill(done, end - done, zero);
        for (int64_t i = 0; PER_WORD == 4 && i < pixels; i++)
            found[image * pixels + i] = (sot_grid){g.scale[0], g.offset[0]};
    }
    *x = (view){(float *)out, x->batch, column, height, width, height * row, 1, row, column};
    p->rounding = SOT_IS_ROUNDED;
    if (PER_WORD == 4) p->grids = found, p->epilogue = showing_nan(p->epilogue);
    return 0;
}

#else
#define multiplies_words(rounding) 0
#define round_band(x, p, c, channels, is_narrow) 0
#endif

/* For a processor that cannot multiply a narrow image as it is. */
static int widen_band(view *x, const sot_conv *c) {
    const int64_t height = x->batch > 1 ? x->height : min(x->height, reach(c->h));
    const int64_t channels = c->in_channels, row = x->width * channels;
    float *wide = scratch(SOT_WIDENED, x->batch * height * row);
    if (!wide) return 1;
    widen_run(wide, x->data, x->batch * height * row);
    *x = (view){wide, x->batch, channels, height, x->width, height * row, 1, row, channels};
    return 0;
}

static int convolve_band(const sot_conv *c) {
    const int64_t pixels = c->batch * c->h.out * c->w.out, taps = c->h.size * c->w.size;
    const int64_t channels = round_up(c->in_channels, taps > 1 ? PER_WORD : 1);
    sot_product p = {.m = pixels, .n = c->out_channels, .k = taps * channels, .b = {c->weight},
                     .c = {c->y, c->out_channels >> c->narrow.out, 1}, .epilogue = c->epilogue,
                     .rounding = c->rounding, .factors = c->factors, .wide = c->wide,
                     .narrow = c->narrow};
    view x = input_of(c);
    sot_ahead next = input_after(c);
    if (x.channel == 1 && taps > 1) p.ahead = &next;
    int64_t *rows = offset_tables(pixels + taps);
    if (!rows) return 1;
    if (p.narrow.in && !multiplies_words(c->rounding)) {
        if (widen_band(&x, c)) return 1;
        p.narrow.in = 0;
    }
    /* With one tap, the product itself rounds just the pixels that it reads, each on its own grid. */
    const int is_rounded = PER_WORD == 2 && p.narrow.in;
    if (multiplies_words(c->rounding) && taps > 1 && !is_rounded) {
        if (p.narrow.in ? round_band(&x, &p, c, channels, 1) : round_band(&x, &p, c, channels, 0)) return 1;
    } else if (channels > c->in_channels) {
        if (pad_densely(&x, c->h.padding, c->w.padding, reach(c->h), reach(c->w), channels)) return 1;
    } else if (pad(&x, c->h.padding, c->w.padding, reach(c->h), reach(c->w), 1)) {
        return 1;
    }
    int64_t *runs = list_pixels(rows, c, &x);
    /* The taps of a row make one run if their pixels touch. */
    const int64_t joined = c->w.dilation * x.column == x.channels ? c->w.size : 1;
    list_grid(runs, 1, 0, c->h.size, c->h.dilation * x.row, c->w.size / joined,
              c->w.dilation * x.column);
    p.a = (sot_matrix){x.data, 0, 0, rows, taps > 1 ? runs : NULL}, p.run = joined * x.channels;
    return (c->multiply ? c->multiply : PACKED_PRODUCT)(&p);
}

static void convolve_bands(void *context, int64_t begin, int64_t end) {
    job *j = context;
    for (int64_t index = begin; index < end; index++) {
        const sot_conv band = band_number(j->conv, &j->bands, index);
        if (convolve_band(&band)) return set_failed(&j->failed);
    }
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t pixels = c->batch * c->h.out * c->w.out;
    if (!pixels) return 0;
    const int64_t floats = max(c->in_channels, 4) * c->h.stride * c->w.stride;
    job j = {c, cut_into_bands(c, max(BAND_FLOATS / floats, FEWEST_PIXELS), FEWEST_ROWS)};
    if (c->wide) j.bands = one_image_at_a_time(c, j.bands);
    const int64_t depth = c->h.size * c->w.size * c->in_channels;
    /* With bytes, a band has a grid or a centre of its own. Each thread reads all the filters. */
    const int has_many_filters = words_in(depth) * c->out_channels * 4 > sot_runtime->level2_bytes / 4;
    if (PER_WORD < 4 || (depth == c->in_channels && !c->wide))
        j.bands = cut_for_threads(c, j.bands, has_many_filters ? SHARED_PIXELS : 4 * TILE_ROWS);
    run_bands(&j.bands, fma_cycles(pixels * depth * c->out_channels), convolve_bands, &j);
    return j.failed;
}
