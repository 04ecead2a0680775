/* Averages bilinear samples over a grid of bins in each region, on channels-last images. */
#include "real.h"

/* The two pixels around a place on one axis, and the second one's share. */
typedef struct {
    int64_t low, high;
    real share;
} neighbours;

SOT_INLINE int locate(real place, int64_t size, neighbours *found) {
    if (!(place >= -1 && place <= size)) return 0;
    place = place < 0 ? 0 : place > size - 1 ? size - 1 : place;
    int64_t low = (int64_t)place;
    *found = (neighbours){low, min(low + 1, size - 1), place - low};
    return 1;
}

SOT_INLINE void add_sample(real *sums, const real *image, neighbours y, neighbours x,
                           int64_t width, int64_t channels) {
    const real *top = image + y.low * width * channels, *bottom = image + y.high * width * channels;
    const real *a = top + x.low * channels, *b = top + x.high * channels;
    const real *c = bottom + x.low * channels, *d = bottom + x.high * channels;
    const real wa = (1 - y.share) * (1 - x.share), wb = (1 - y.share) * x.share;
    const real wc = y.share * (1 - x.share), wd = y.share * x.share;
    int64_t i = 0;
    for (; i + LANES <= channels; i += LANES) {
        vec sample = wa * load(a + i) + wb * load(b + i) + wc * load(c + i) + wd * load(d + i);
        store(sums + i, load(sums + i) + sample);
    }
    for (; i < channels; i++) sums[i] += wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i];
}

static void pool_regions(void *context, int64_t begin, int64_t end) {
    const sot_regions *r = context;
    for (int64_t region = begin; region < end; region++) {
        const real *span = (const real *)r->spans + 4 * region;
        const real *image =
            (const real *)r->x + r->images[region] * r->height * r->width * r->channels;
        const real across = span[2] / r->columns, down = span[3] / r->rows;
        const int64_t wide = r->samples ? r->samples : (int64_t)__builtin_ceil(across);
        const int64_t tall = r->samples ? r->samples : (int64_t)__builtin_ceil(down);
        const real weight = 1.0 / (wide * tall);
        for (int64_t bin = 0; bin < r->rows * r->columns; bin++) {
            real *sums = (real *)r->y + (region * r->rows * r->columns + bin) * r->channels;
            clear_run(sums, r->channels);
            neighbours y, x;
            for (int64_t i = 0; i < tall; i++) {
                real row = span[1] + down * (bin / r->columns + (i + (real)0.5) / tall);
                if (!locate(row, r->height, &y)) continue;
                for (int64_t j = 0; j < wide; j++) {
                    real column = span[0] + across * (bin % r->columns + (j + (real)0.5) / wide);
                    if (locate(column, r->width, &x))
                        add_sample(sums, image, y, x, r->width, r->channels);
                }
            }
            int64_t i = 0;
            for (; i + LANES <= r->channels; i += LANES) store(sums + i, load(sums + i) * weight);
            for (; i < r->channels; i++) sums[i] *= weight;
        }
    }
}

SOT_EXPORT int sot_entry(const sot_regions *r) {
    sot_parallel(r->count, r->count * r->rows * r->columns * r->channels, pool_regions, (void *)r);
    return 0;
}
