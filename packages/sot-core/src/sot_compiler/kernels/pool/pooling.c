/* Pooling and its gradient, on channels-last images.
 *
 * The maximum is Paddle's: it starts from the lowest finite float32 and takes each value that it
 * does not exceed, so a NaN survives only at the end of its window. The gradient goes to the first
 * value that equals the maximum, and so to none if that is NaN.
 */
#include "real.h"

/* The part of a window that lies inside the image. */
typedef struct {
    int64_t begin, end;
} span;

static span span_of(const sot_window *w, int64_t pixel) {
    const int64_t begin = pixel * w->stride - w->padding;
    return (span){max(begin, 0), max(min(begin + w->size, w->in), max(begin, 0))};
}

/* One output pixel's part of the image. */
typedef struct {
    int64_t offset, height, width, row, column;
} patch;

SOT_INLINE patch patch_of(const sot_pooling *p, int64_t image, span h, span w) {
    const int64_t pixel = p->channels >> p->is_narrow;
    return (patch){((image * p->h.in + h.begin) * p->w.in + w.begin) * pixel, h.end - h.begin,
                   w.end - w.begin, p->w.in * pixel, pixel};
}

#define EACH_PLACE(at)                                                          \
    for (int64_t i = 0; i < at.height; i++)                                     \
        for (int64_t j = 0, place = at.offset + i * at.row; j < at.width; j++, place += at.column)
#define EACH_VECTOR SOT_UNROLL for (int v = 0; v < vectors; v++)

/* Several vectors at once hide the latency of each. A lone one may be short of lanes. */
SOT_INLINE void pool_channels(const sot_pooling *p, patch at, real *y, int64_t channel,
                              const int backward, const int is_narrow, const int vectors) {
    const int64_t lanes = vectors == 1 ? p->channels - channel : LANES;
    const real *x = p->x;
    real *dx = p->dx;
    vec result[4], gradient[4];
    at.offset += channel >> is_narrow, y += channel >> is_narrow;
    if (p->kind == SOT_POOL_MAX) {
        EACH_VECTOR result[v] = splat(-__FLT_MAX__);
        EACH_PLACE(at) EACH_VECTOR
            result[v] = VEC(max)(result[v], load_stored(x + place, v * LANES, lanes, is_narrow));
    } else if (!backward) {
        EACH_VECTOR result[v] = splat(0);
        EACH_PLACE(at) EACH_VECTOR result[v] += load_stored(x + place, v * LANES, lanes, is_narrow);
    }
    if (!backward) {
        EACH_VECTOR store_stored(y, v * LANES, result[v], lanes, is_narrow);
        return;
    }
    EACH_VECTOR gradient[v] = load_upto(y + v * LANES, lanes);
    EACH_PLACE(at) EACH_VECTOR {
        vec share = gradient[v];
        if (p->kind == SOT_POOL_MAX) {
            mask is_maximum = (mask)(load_upto(x + place + v * LANES, lanes) == result[v]);
            share = (vec)((mask)share & is_maximum);
            gradient[v] = (vec)((mask)gradient[v] & ~is_maximum);
        }
        store_upto(dx + place + v * LANES, load_upto(dx + place + v * LANES, lanes) + share, lanes);
    }
}

SOT_INLINE void pool_row(const sot_pooling *p, int64_t row, const int backward, const int is_narrow) {
    const span h = span_of(&p->h, row % p->h.out);
    for (int64_t column = 0, image = row / p->h.out; column < p->w.out; column++) {
        const patch at = patch_of(p, image, h, span_of(&p->w, column));
        real *y = (real *)p->y + (row * p->w.out + column) * (p->channels >> is_narrow);
        int64_t channel = 0;
        for (; channel + 4 * LANES <= p->channels; channel += 4 * LANES)
            pool_channels(p, at, y, channel, backward, is_narrow, 4);
        for (; channel < p->channels; channel += LANES)
            pool_channels(p, at, y, channel, backward, is_narrow, 1);
    }
}

static void pool_rows(void *context, int64_t begin, int64_t end) {
    const sot_pooling *p = context;
    for (int64_t row = begin; row < end; row++) p->is_narrow ? pool_row(p, row, 0, 1) : pool_row(p, row, 0, 0);
}

/* Windows overlap, so one thread takes a whole image. Rows are cleared just before use. */
static void spread_images(void *context, int64_t begin, int64_t end) {
    const sot_pooling *p = context;
    const int64_t row_size = p->w.in * p->channels;
    for (int64_t image = begin; image < end; image++) {
        real *dx = (real *)p->dx + image * p->h.in * row_size;
        int64_t cleared = 0;
        for (int64_t row = 0; row < p->h.out; row++) {
            int64_t needed = min(span_of(&p->h, row).end, p->h.in);
            clear_run(dx + cleared * row_size, (needed - cleared) * row_size);
            cleared = needed;
            pool_row(p, image * p->h.out + row, 1, 0);
        }
        clear_run(dx + cleared * row_size, (p->h.in - cleared) * row_size);
    }
}

SOT_EXPORT int sot_entry(const sot_pooling *p) {
    const int64_t cost = p->batch * p->channels * p->h.in * p->w.in / 2;
    if (!p->channels) return 0;
    if (p->dx)
        sot_parallel(p->batch, cost, spread_images, (void *)p);
    else
        sot_parallel(p->batch * p->h.out, cost, pool_rows, (void *)p);
    return 0;
}
