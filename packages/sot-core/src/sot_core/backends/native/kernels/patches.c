/* Unfolds a channels-last image into its matrix of patches, [pixel][channel][tap], or with
 * SOT_INPUT_GRAD adds such a matrix back up into an image. The matrix takes the place of y,
 * and an epilogue may only add.
 *
 * A patch is laid out as a filter is, so weights need no rearranging to be multiplied with it. That
 * beats conv.c where the weights are larger than the matrix, as in the last layers of a network.
 */
#include "real.h"

enum { OUTSIDE = -1 };

/* The offsets in x of up to LANES taps of a pixel's patch, from tap `first` on. */
static void locate(int64_t *offsets, const sot_conv *c, int64_t pixel, int64_t first) {
    const int64_t image = pixel / (c->h.out * c->w.out) * c->x_stride.image;
    const int64_t top = pixel / c->w.out % c->h.out * c->h.stride - c->h.padding;
    const int64_t left = pixel % c->w.out * c->w.stride - c->w.padding;
    for (int64_t tap = 0, i = first / c->w.size, j = first % c->w.size; tap < LANES; tap++) {
        const int64_t row = top + i * c->h.dilation, column = left + j * c->w.dilation;
        const int inside = i < c->h.size && row >= 0 && row < c->h.in && column >= 0 && column < c->w.in;
        offsets[tap] = inside ? image + row * c->x_stride.row + column * c->x_stride.column : OUTSIDE;
        if (++j == c->w.size) j = 0, i++;
    }
}

#define EACH_LANE SOT_UNROLL for (int i = 0; i < LANES; i++)

/* Moves a square of LANES channels by `count` taps. The channels are a multiple of LANES. */
SOT_INLINE void move_square(real *x, const int64_t *offsets, real *patch, int64_t taps, int64_t count) {
    vec rows[LANES];
#ifdef SOT_INPUT_GRAD
    EACH_LANE rows[i] = VEC(load_n)(patch + i * taps, count);
    transpose(rows);
    EACH_LANE if (offsets[i] != OUTSIDE) store(x + offsets[i], load(x + offsets[i]) + rows[i]);
#else
    EACH_LANE rows[i] = offsets[i] == OUTSIDE ? splat(0) : load(x + offsets[i]);
    transpose(rows);
    EACH_LANE VEC(store_n)(patch + i * taps, rows[i], count);
#endif
}

/* Patches overlap, so threads divide the channels between them. */
static void move_channels(void *context, int64_t begin, int64_t end) {
    const sot_conv *c = context;
    const int64_t taps = c->h.size * c->w.size, channels = c->in_channels;
    real *x = c->x;
    begin *= LANES, end *= LANES;
#ifdef SOT_INPUT_GRAD
    for (int64_t pixel = 0; pixel < c->batch * c->h.in * c->w.in; pixel++)
        for (int64_t k = begin, at = pixel * channels; k < end; k += LANES)
            store(x + at + k, apply_epilogue(&c->epilogue, splat(0), k, at + k, LANES));
#endif
    for (int64_t pixel = 0; pixel < c->batch * c->h.out * c->w.out; pixel++)
        for (int64_t first = 0; first < taps; first += LANES) {
            int64_t offsets[LANES];
            locate(offsets, c, pixel, first);
            real *patch = (real *)c->y + pixel * channels * taps + first;
            for (int64_t k = begin; k < end; k += LANES)
                move_square(x + k, offsets, patch + k * taps, taps, min(taps - first, LANES));
        }
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t size = c->batch * c->h.out * c->w.out * c->in_channels * c->h.size * c->w.size;
    sot_parallel(c->in_channels / LANES, size / 2, move_channels, (void *)c);
    return 0;
}
