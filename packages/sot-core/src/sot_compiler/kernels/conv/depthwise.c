/* Convolutions with one filter for each channel, on channels-last images: a lane for each channel.
 *
 * Along a row, neighbouring pixels are reached by the same taps, except near the edges. Each run of
 * such pixels is computed from a list of its taps, which serves every size, stride and direction.
 */
#include "real.h"

#ifdef SOT_INPUT_GRAD
enum { IS_MIRRORED = 1 };
#else
enum { IS_MIRRORED = 0 };
#endif

/* Along one axis of the image that is written: where `tap` reads for `pixel`, or -1 if nowhere. */
SOT_INLINE int64_t source_of(const sot_window *w, int64_t pixel, int64_t tap) {
    if (IS_MIRRORED) {
        int64_t place = pixel + w->padding - tap * w->dilation;
        return place < 0 || place % w->stride || place / w->stride >= w->out ? -1
                                                                             : place / w->stride;
    }
    int64_t place = pixel * w->stride - w->padding + tap * w->dilation;
    return place < 0 || place >= w->in ? -1 : place;
}

typedef struct {
    int64_t source, weight; /* Offsets. */
} tap;

typedef struct {
    int64_t first, pixels, tap_count;
    const tap *taps;
} run;

typedef struct {
    const sot_conv *conv;
    int64_t channels, height, width; /* Of the image that is walked. */
    int64_t step;                    /* The pixels between two of a run. */
    const real *source;
    int64_t source_image, source_row, source_column, source_step;
    real *image, *filters; /* The filters are [tap][channel]. */
    run *runs;
    int64_t run_count, parts;
    int failed;
} plan;

/* In the order of their sources. */
static int64_t list_taps(tap *list, const sot_window *w, int64_t pixel, int64_t source_stride,
                         int64_t weight_stride) {
    int64_t count = 0;
    for (int64_t place = 0; place < w->size; place++) {
        const int64_t i = IS_MIRRORED ? w->size - 1 - place : place;
        const int64_t source = source_of(w, pixel, i);
        if (source >= 0) list[count++] = (tap){source * source_stride, i * weight_stride};
    }
    return count;
}

static int make_plan(plan *p, const sot_conv *c) {
    const int64_t channels = c->in_channels;
#ifdef SOT_INPUT_GRAD
    *p = (plan){c, channels, c->h.in, c->w.in, c->w.stride, c->y, c->h.out * c->w.out * channels,
                c->w.out * channels, channels, channels, .image = c->x};
#else
    *p = (plan){c, channels, c->h.out, c->w.out, 1, c->x, c->x_stride.image, c->x_stride.row,
                c->x_stride.column, c->w.stride * c->x_stride.column, .image = c->y};
#endif
    p->runs = sot_runtime->scratch(SOT_OFFSETS, p->width * (sizeof(run) + c->w.size * sizeof(tap)));
    if (!p->runs) return 1;
    tap *unused = (tap *)(p->runs + p->width);
    for (int64_t phase = 0; phase < p->step; phase++) {
        run *last = NULL;
        for (int64_t pixel = phase; pixel < p->width; pixel += p->step) {
            int64_t count = list_taps(unused, &c->w, pixel, p->source_column, channels);
            /* The taps that reach a pixel are consecutive, so the first and the count name them. */
            if (last && count == last->tap_count &&
                (!count || unused->weight == last->taps->weight)) {
                last->pixels++;
                continue;
            }
            *(last = &p->runs[p->run_count++]) = (run){pixel, 1, count, unused};
            unused += count;
        }
    }
    return 0;
}

enum { TAPS = 3 }; /* That share loads, which are what limits these kernels. */

/* Taps slide if each reads what the one before it reads for the next pixel. Those from `first`
 * slide TAPS at a time, and those from `lone` do not. */
typedef struct {
    const tap *first, *lone, *end;
} tap_list;

/* The taps of a run in two dimensions. */
SOT_INLINE tap_list combine_taps(tap *list, const tap *down, int64_t down_count, const run *r,
                                 int64_t step) {
    const int slides = r->tap_count > 1 && r->taps[1].source - r->taps[0].source == step;
    const int64_t sliding = slides ? r->tap_count / TAPS * TAPS : 0;
    const tap_list all = {list, list + down_count * sliding, list + down_count * r->tap_count};
    tap *lone = list + down_count * sliding;
    for (int64_t i = 0; i < down_count; i++)
        for (int64_t j = 0; j < r->tap_count; j++)
            *(j < sliding ? list++ : lone++) =
                (tap){down[i].source + r->taps[j].source, down[i].weight + r->taps[j].weight};
    return all;
}

#define EACH_TAP SOT_UNROLL for (int t = 0; t < TAPS; t++)
#define EACH_PIXEL SOT_UNROLL for (int i = 0; i < pixels; i++)
#define EACH_VECTOR SOT_UNROLL for (int j = 0; j < vectors; j++)
/* A tile of one vector is the last of its pixel, and may be short of lanes. */
#define LOAD(from) (vectors == 1 ? VEC(load_n)(from, lanes) : load(from))

#ifndef SOT_WEIGHT_GRAD

/* Adds `count` taps that slide, which may be one alone. */
SOT_INLINE void add_taps(vec sums[][4], const tap *taps, const real *source, int64_t step,
                         const real *filters, int64_t lanes, const int count, const int pixels,
                         const int vectors) {
    source += taps->source;
    EACH_VECTOR {
        vec weights[TAPS];
        EACH_TAP if (t < count) weights[t] = LOAD(filters + taps[t].weight + j * LANES);
        SOT_UNROLL for (int i = 0; i < pixels + count - 1; i++) {
            vec x = LOAD(source + i * step + j * LANES);
            if (count > 1) x = in_register(x);
            EACH_TAP if (t < count && t <= i && i - t < pixels)
                sums[i - t][j] = fmadd(x, weights[t], sums[i - t][j]);
        }
    }
}

SOT_INLINE void convolve_tile(const plan *p, tap_list taps, const real *source, int64_t offset,
                              int64_t channel, const int pixels, const int vectors) {
    const int64_t lanes = min(p->channels - channel, LANES), step = p->step * p->channels;
    const real *filters = p->filters + channel;
    source += channel, offset += channel;
    vec sums[4][4];
    EACH_PIXEL EACH_VECTOR sums[i][j] = splat(0);
    const tap *next = taps.first;
    for (; pixels > 1 && next != taps.lone; next += TAPS)
        add_taps(sums, next, source, p->source_step, filters, lanes, TAPS, pixels, vectors);
    for (; next != taps.end; next++)
        add_taps(sums, next, source, p->source_step, filters, lanes, 1, pixels, vectors);
#define EACH_ROW EACH_PIXEL
    FINISH_TILE(&p->conv->epilogue, sums[i][j], LOAD(from + channel + j * LANES),
                LOAD(from + offset + i * step + j * LANES));
    real *to = p->image + offset;
    EACH_PIXEL EACH_VECTOR store_upto(to + i * step + j * LANES, sums[i][j],
                                      vectors == 1 ? lanes : LANES);
}

SOT_INLINE void convolve_pixels(const plan *p, tap_list taps, const real *source, int64_t offset,
                                const int pixels, const int vectors) {
    int64_t channel = 0;
    for (; channel + vectors * LANES <= p->channels; channel += vectors * LANES)
        convolve_tile(p, taps, source, offset, channel, pixels, vectors);
    for (; channel < p->channels; channel += LANES)
        convolve_tile(p, taps, source, offset, channel, pixels, 1);
}

static void convolve_rows(void *context, int64_t begin, int64_t end) {
    plan *p = context;
    const sot_conv *c = p->conv;
    tap *down = sot_runtime->scratch(SOT_WORKSPACE, c->h.size * (1 + c->w.size) * sizeof(tap));
    if (!down) return set_failed(&p->failed);
    tap *list = down + c->h.size;
    for (int64_t row = begin; row < end; row++) {
        int64_t down_count =
            list_taps(down, &c->h, row % p->height, p->source_row, c->w.size * p->channels);
        for (const run *r = p->runs; r != p->runs + p->run_count; r++) {
            const tap_list taps = combine_taps(list, down, down_count, r, p->source_step);
            const real *source = p->source + row / p->height * p->source_image;
            for (int64_t i = 0, pixels; i < r->pixels; i += pixels) {
                int64_t offset = (row * p->width + r->first + i * p->step) * p->channels;
                const real *from = source + i * p->source_step;
                if ((pixels = r->pixels - i < 4 ? 1 : 4) == 4)
                    convolve_pixels(p, taps, from, offset, 4, 2);
                else
                    convolve_pixels(p, taps, from, offset, 1, 4);
            }
        }
    }
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t taps = c->h.size * c->w.size;
    plan p;
    if (make_plan(&p, c) || !(p.filters = scratch(SOT_FILTERS, taps * p.channels))) return 1;
    transpose_matrix(p.filters, p.channels, c->weight, taps, p.channels, taps);
    const int64_t rows = p.width ? c->batch * p.height : 0;
    sot_parallel(rows, rows * p.width * p.channels * taps / LANES, convolve_rows, &p);
    return p.failed;
}

#else

enum { CACHED_ELEMENTS = 16 << 10 }; /* Of the gradient, which each tap reads again. */

/* What the same run of pixels in a few rows adds to the gradients of its taps. */
typedef struct {
    real *sums;
    const real *source, *gradient;
    tap_list taps;
    int64_t rows, pixels;
} share;

/* Taps that a tile has to spare repeat the last one, and store the same sum again. */
SOT_INLINE void correlate_taps(const plan *p, const share *s, const tap *first, int64_t channel,
                               const int slides, const int vectors) {
    const int64_t lanes = min(p->channels - channel, LANES);
    real *totals = s->sums + channel;
    tap taps[TAPS];
    vec sums[TAPS][4], x[TAPS][4];
    EACH_TAP taps[t] = first[slides ? t : min(t, s->taps.end - first - 1)];
    EACH_TAP EACH_VECTOR sums[t][j] = LOAD(totals + taps[t].weight + j * LANES);
    for (int64_t row = 0; row < s->rows; row++) {
        const real *source = s->source + row * p->conv->h.stride * p->source_row + channel;
        const real *gradient = s->gradient + row * p->width * p->channels + channel;
        EACH_TAP if (slides && t) EACH_VECTOR
            x[t][j] = LOAD(source + taps[t - 1].source + j * LANES);
        for (int64_t i = s->pixels; i; i--, source += p->source_step, gradient += p->channels)
            EACH_VECTOR {
                const vec dy = in_register(LOAD(gradient + j * LANES));
                EACH_TAP {
                    const int is_held = slides && t + 1 < TAPS;
                    x[t][j] = is_held ? x[t + 1][j] : LOAD(source + taps[t].source + j * LANES);
                    sums[t][j] = fmadd(x[t][j], dy, sums[t][j]);
                }
            }
    }
    EACH_TAP EACH_VECTOR
        store_upto(totals + taps[t].weight + j * LANES, sums[t][j], vectors == 1 ? lanes : LANES);
}

SOT_INLINE void correlate_tile(const plan *p, const share *s, int64_t channel, const int vectors) {
    for (const tap *next = s->taps.first; next < s->taps.end; next += min(TAPS, s->taps.end - next))
        if (next < s->taps.lone)
            correlate_taps(p, s, next, channel, 1, vectors);
        else
            correlate_taps(p, s, next, channel, 0, vectors);
}

static void correlate_run(const plan *p, const share *s) {
    int64_t k = 0;
    for (; k + PANEL <= p->channels; k += PANEL) correlate_tile(p, s, k, TILE_VECTORS);
    for (; k + 2 * LANES <= p->channels; k += 2 * LANES) correlate_tile(p, s, k, 2);
    for (; k < p->channels; k += LANES) correlate_tile(p, s, k, 1);
}

/* How many rows from this one, up to `most`, are reached by all the taps; at least one. */
static int64_t count_alike_rows(const sot_window *h, int64_t row, int64_t most) {
    int64_t count = 0;
    while (count < most && row + count < h->out && source_of(h, row + count, 0) >= 0 &&
           source_of(h, row + count, h->size - 1) >= 0)
        count++;
    return max(count, 1);
}

/* Each part of the rows has a sum of its own, so that the result does not depend on timing. */
static void correlate_parts(void *context, int64_t begin, int64_t end) {
    plan *p = context;
    const sot_conv *c = p->conv;
    const int64_t rows = c->batch * p->height, size = c->h.size * c->w.size * p->channels;
    const int64_t cached_rows = CACHED_ELEMENTS / max(p->width * p->channels, 1);
    tap *down = sot_runtime->scratch(SOT_WORKSPACE, c->h.size * (1 + c->w.size) * sizeof(tap));
    if (!down) return set_failed(&p->failed);
    tap *list = down + c->h.size;
    for (int64_t part = begin; part < end; part++) {
        real *sums = p->filters + part * size;
        clear_run(sums, size);
        const int64_t last = rows * (part + 1) / p->parts;
        for (int64_t row = rows * part / p->parts, alike; row < last; row += alike) {
            alike = count_alike_rows(&c->h, row % p->height, min(last - row, cached_rows));
            int64_t down_count =
                list_taps(down, &c->h, row % p->height, p->source_row, c->w.size * p->channels);
            const real *source = p->source + row / p->height * p->source_image;
            for (const run *r = p->runs; r != p->runs + p->run_count; r++) {
                const tap_list taps = combine_taps(list, down, down_count, r, p->source_step);
                const real *gradient = p->image + (row * p->width + r->first) * p->channels;
                correlate_run(p, &(share){sums, source, gradient, taps, alike, r->pixels});
            }
        }
    }
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t taps = c->h.size * c->w.size, size = taps * c->in_channels;
    const int64_t cost = c->batch * c->h.out * c->w.out * size / LANES;
    plan p;
    if (make_plan(&p, c)) return 1;
    p.parts = cost < SOT_PARALLEL_CYCLES ? 1 : sot_threads();
    if (!(p.filters = scratch(SOT_FILTERS, p.parts * size))) return 1;
    sot_parallel(p.parts, cost, correlate_parts, &p);
    for (int64_t part = 1; part < p.parts; part++)
        add_run(p.filters, p.filters + part * size, size);
    transpose_matrix(c->weight, taps, p.filters, p.channels, taps, p.channels);
    return p.failed;
}

#endif
