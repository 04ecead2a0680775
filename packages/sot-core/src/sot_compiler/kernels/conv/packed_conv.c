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
enum { BAND_FLOATS = 32 << 10, FEWEST_PIXELS = 400, FEWEST_ROWS = 4 };

typedef struct {
    const sot_conv *conv;
    banding bands;
    int failed;
} job;

#if defined(SOT_BFLOAT16) || defined(SOT_BYTES)

/* Turns a dense x into words. With bytes, each image has one grid, which all its pixels get. */
static int round_band(view *x, sot_product *p, const sot_conv *c) {
    const int64_t pixels = c->h.out * c->w.out, words = x->batch * x->image / PER_WORD + SPARE_WORDS;
    int32_t *out = sot_runtime->scratch(SOT_PACKED_B, words * 4 + p->m * (int64_t)sizeof(sot_grid));
    if (!out) return 1;
#ifdef SOT_BYTES
    sot_grid *found = (sot_grid *)(out + words);
    for (int64_t image = 0; image < x->batch; image++) {
        float *pixel = x->data + image * x->image;
        const values all = {pixel, .count = x->image};
        for (; c->factors && pixel < all.x + all.count; pixel += x->column) {
            const values own = {pixel, c->factors, .count = c->in_channels};
            EACH_VALUE(own, store_upto(pixel + i, value, own.count - i));
        }
        extent e = extent_of(all);
        SOT_FOLD(e.above, VF, vi_max);
        SOT_FOLD(e.below, VF, vi_max);
        const grids g = grids_spanning(e);
        round_to_bytes(out + image * x->image / 4, all, g.inverse[0], g.zero[0]);
        for (int64_t i = 0; i < pixels; i++)
            found[image * pixels + i] = (sot_grid){g.scale[0], g.offset[0]};
    }
    p->grids = found, p->epilogue = showing_nan(p->epilogue);
#else
    round_to_bfloat16(out, x->data, x->batch * x->image);
#endif
    x->data = (float *)out, x->channels /= PER_WORD;
    x->image /= PER_WORD, x->row /= PER_WORD, x->column /= PER_WORD;
    p->rounding = SOT_IS_ROUNDED;
    return 0;
}

#else
#define multiplies_words(rounding) 0
#define round_band(x, p, c) 0
#endif

static int convolve_band(const sot_conv *c) {
    const int64_t pixels = c->batch * c->h.out * c->w.out, taps = c->h.size * c->w.size;
    const int64_t channels = round_up(c->in_channels, taps > 1 ? PER_WORD : 1);
    sot_product p = {.m = pixels, .n = c->out_channels, .k = taps * channels, .b = {c->weight},
                     .c = {c->y, c->out_channels, 1}, .epilogue = c->epilogue,
                     .rounding = c->rounding, .factors = c->factors, .wide = c->wide};
    view x = input_of(c);
    sot_ahead next = input_after(c);
    if (x.channel == 1 && taps > 1) p.ahead = &next;
    int64_t *rows = offset_tables(pixels + taps);
    if (!rows) return 1;
    /* With one tap, the product itself rounds just the pixels that it reads, each on its own grid. */
    const int rounds = multiplies_words(c->rounding) && taps > 1;
    if (rounds || channels > x.channels) {
        if (pad_densely(&x, c->h.padding, c->w.padding, reach(c->h), reach(c->w), channels)) return 1;
        if (rounds && round_band(&x, &p, c)) return 1;
    } else if (padded_input(c, &x, 1)) {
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
    run_bands(&j.bands, fma_cycles(pixels * depth * c->out_channels), convolve_bands, &j);
    return j.failed;
}
