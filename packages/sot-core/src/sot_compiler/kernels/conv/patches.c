/* Unfolds a channels-last image into its matrix of patches, [pixel][channel][tap], or with
 * SOT_INPUT_GRAD adds such a matrix back up into an image. The matrix takes the place of y.
 *
 * A patch is laid out as a filter is, so weights need no rearranging to be multiplied with it. That
 * beats conv.c where the weights are larger than the matrix, as in the last layers of a network,
 * and where the image that is written has too few channels to fill a vector.
 */
#include "real.h"

enum { OUTSIDE = -1 };

/* The offsets in x of up to LANES taps of a pixel's patch, from tap `first` on. */
static void locate(int64_t *offsets, const sot_conv *c, int64_t image, int64_t top, int64_t left,
                   int64_t first) {
    image *= c->x_stride.image;
    top = top * c->h.stride - c->h.padding, left = left * c->w.stride - c->w.padding;
    int64_t i = first ? first / c->w.size : 0, j = first - i * c->w.size;
    for (int tap = 0; tap < LANES; tap++) {
        const uint64_t row = top + i * c->h.dilation, column = left + j * c->w.dilation;
        const int inside = i < c->h.size && row < (uint64_t)c->h.in && column < (uint64_t)c->w.in;
        const int64_t offset = image + row * c->x_stride.row + column * c->x_stride.column;
        offsets[tap] = inside ? offset : OUTSIDE;
        if (++j == c->w.size) j = 0, i++;
    }
}

#define EACH_LANE SOT_UNROLL for (int i = 0; i < LANES; i++)

/* Moves `count` taps of up to LANES channels, from `channel` on. */
SOT_INLINE void move_square(const sot_conv *c, const int64_t *offsets, real *patch, int64_t count,
                            int64_t channel) {
    const int64_t taps = c->h.size * c->w.size, lanes = min(c->in_channels - channel, LANES);
    real *x = (real *)c->x + channel;
    patch += channel * taps;
    vec rows[LANES];
#ifdef SOT_INPUT_GRAD
    /* A vector that is short of lanes would wait for the store to the pixel that it overlaps. */
    if (lanes < LANES) {
        for (int64_t k = 0; k < lanes; k++, patch += taps)
            for (int64_t i = 0; i < count; i++)
                if (offsets[i] != OUTSIDE) x[offsets[i] + k] += patch[i];
        return;
    }
    EACH_LANE rows[i] = VEC(load_n)(patch + i * taps, count);
    transpose(rows);
    EACH_LANE if (offsets[i] != OUTSIDE) store(x + offsets[i], rows[i] + load(x + offsets[i]));
#else
    EACH_LANE rows[i] = offsets[i] == OUTSIDE ? splat(0) : load_upto(x + offsets[i], lanes);
    transpose(rows);
    EACH_LANE if (i < lanes) VEC(store_n)(patch + i * taps, rows[i], count);
#endif
}

/* Applies an epilogue to some channels of the dense x, or to zeros that take their place. */
NOINLINE void apply(const sot_conv *c, sot_epilogue e, int64_t begin, int64_t end, int clears) {
    real *x = c->x;
    for (int64_t pixel = 0; pixel < c->batch * c->h.in * c->w.in; pixel++)
        for (int64_t k = begin, at = pixel * c->in_channels + k; k < end; k += LANES, at += LANES) {
            const vec value = clears ? splat(0) : load_upto(x + at, end - k);
            store_upto(x + at, apply_epilogue(&e, value, k, at, end - k), end - k);
        }
}

/* Patches overlap, so threads divide the channels between them. */
static void move_channels(void *context, int64_t begin, int64_t end) {
    const sot_conv *c = context;
    const int64_t taps = c->h.size * c->w.size;
    begin *= LANES, end = min(end * LANES, c->in_channels);
#ifdef SOT_INPUT_GRAD
    apply(c, (sot_epilogue){0}, begin, end, 1);
#endif
    real *patch = c->y;
    for (int64_t row = 0; row < c->batch * c->h.out; row++)
        for (int64_t column = 0; column < c->w.out; column++, patch += c->in_channels * taps)
            for (int64_t first = 0; first < taps; first += LANES) {
                int64_t offsets[LANES];
                locate(offsets, c, row / c->h.out, row % c->h.out, column, first);
                for (int64_t k = begin; k < end; k += LANES)
                    move_square(c, offsets, patch + first, min(taps - first, LANES), k);
            }
#ifdef SOT_INPUT_GRAD
    const sot_epilogue e = c->epilogue;
    if (e.bias || e.scale || e.shift || e.addend || e.activation) apply(c, e, begin, end, 0);
#endif
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t size = c->batch * c->h.out * c->w.out * c->in_channels * c->h.size * c->w.size;
    sot_parallel(ceil_div(c->in_channels, LANES), size / 2, move_channels, (void *)c);
    return 0;
}
