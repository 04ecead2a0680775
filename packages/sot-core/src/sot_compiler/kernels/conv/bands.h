/* Cuts a convolution into bands: some rows of one image's result, or some whole images. */
#ifndef SOT_BANDS_H
#define SOT_BANDS_H

#include "real.h"

/* The convolution that gives those rows of those images. With several images, all their rows. */
SOT_INLINE sot_conv band_of(const sot_conv *whole, int64_t image, int64_t images, int64_t top,
                            int64_t rows) {
    sot_conv c = *whole;
    const int64_t first = top * c.h.stride - c.h.padding, skipped = min(max(first, 0), c.h.in);
    const int64_t offset = (image * c.h.out + top) * c.w.out * (c.out_channels >> c.narrow.out);
    c.x = (real *)c.x + image * c.x_stride.image + skipped * c.x_stride.row;
    if (c.y) c.y = (real *)c.y + offset;
    c.epilogue = epilogue_from(c.epilogue, 0, offset);
    c.batch = images, c.h.out = rows, c.h.in -= skipped, c.h.padding = max(-first, 0);
    return c;
}

typedef struct {
    int64_t images, rows; /* Of a band. */
    int64_t down, count;  /* The bands of one image, and of all. */
} banding;

/* Into bands of about so many pixels. How an image is cut does not depend on the batch. */
SOT_INLINE banding cut_into_bands(const sot_conv *c, int64_t pixels, int64_t fewest_rows) {
    const int64_t rows = even_piece(c->h.out, max(pixels / c->w.out, fewest_rows), 1);
    const int64_t images = even_piece(c->batch, max(pixels / (c->h.out * c->w.out), 1), 1);
    const int64_t down = ceil_div(c->h.out, rows);
    return (banding){images, rows, down, ceil_div(c->batch, images) * down};
}

/* For a product whose rows affect each other's rounding. */
SOT_INLINE banding one_image_at_a_time(const sot_conv *c, banding b) {
    return (banding){1, b.rows, b.down, c->batch * b.down};
}

/* The pixels of the result that come before a band. */
SOT_INLINE int64_t pixels_before(const sot_conv *c, const banding *b, int64_t index) {
    return (index / b->down * b->images * c->h.out + index % b->down * b->rows) * c->w.out;
}

SOT_INLINE sot_conv band_number(const sot_conv *c, const banding *b, int64_t index) {
    const int64_t image = index / b->down * b->images, top = index % b->down * b->rows;
    return band_of(c, image, min(b->images, c->batch - image), top, min(b->rows, c->h.out - top));
}

/* The rows of a dense input that the next band reads and this one does not. */
SOT_INLINE sot_ahead input_after(const sot_conv *band) {
    const int64_t step = band->h.out * band->h.stride, row = band->x_stride.row * sizeof(real);
    const int64_t read = step - band->h.stride + (band->h.size - 1) * band->h.dilation + 1;
    const int64_t first = min(read - band->h.padding, band->h.in) + (band->batch - 1) * band->h.in;
    return (sot_ahead){(const char *)band->x + first * row, 1, band->batch * step * row};
}

/* Thinner bands, if those go round the threads and still have so many pixels. Failing that, one for
 * each image, whose own loops are then shared. It is for results that do not depend on the cut. */
SOT_INLINE banding cut_for_threads(const sot_conv *c, banding b, int64_t fewest_pixels) {
    const int64_t threads = sot_threads();
    if (threads == 1 || b.images > 1) return b;
    banding best = {1, c->h.out, 1, c->batch};
    int64_t least = INT64_MAX;
    for (int64_t rows = b.rows; rows * c->w.out >= fewest_pixels; rows--) {
        const int64_t down = ceil_div(c->h.out, rows), count = c->batch * down;
        const int64_t slowest = ceil_div(count, threads) * (8 * rows + 1);
        if (slowest >= least || 4 * slowest * threads > 5 * 9 * c->batch * c->h.out) continue;
        least = slowest, best = (banding){1, rows, down, count};
    }
    return best;
}

/* Bands that are too few to share out run in turn, and the loops inside them are shared instead. */
SOT_INLINE void run_bands(const banding *b, int64_t cost, sot_body *body, void *context) {
    sot_parallel(b->count, 3 * b->count >= 2 * round_up(b->count, sot_threads()) ? cost : 0, body, context);
}

#endif
