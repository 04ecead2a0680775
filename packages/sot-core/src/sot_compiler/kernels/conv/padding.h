/* Padded copies of images, and tables of the offsets of their pixels. */
#ifndef SOT_PADDING_H
#define SOT_PADDING_H

#include "real.h"

typedef struct {
    real *data;
    int64_t batch, channels, height, width;
    int64_t image, channel, row, column; /* Strides. */
} view;

typedef struct {
    view from, to;
    int64_t top, left;
    int has_spare_channels; /* Which are to be zero. */
} padding;

/* Three planes become pixels of `step` elements. These say where lane i of vector x comes from. */
#define PIXEL_AT(i, x) (((x) * LANES + (i)) / step)
#define CHANNEL_AT(i, x) (((x) * LANES + (i)) % step)
#define FROM_FIRST_TWO(i, x) (PIXEL_AT(i, x) + (CHANNEL_AT(i, x) == 1) * LANES)
#define OR_FROM_THIRD(i, x) (CHANNEL_AT(i, x) == 2 ? LANES + PIXEL_AT(i, x) : (i))
#define IS_FROM_PLANE(i, x) (CHANNEL_AT(i, x) < 3 ? -1 : 0)
#define STORE_PIXELS(x)                                                                         \
    store(out + (x) * LANES,                                                                    \
          (vec)((mask)SHUFFLE(SHUFFLE(red, green, FROM_FIRST_TWO, x), blue, OR_FROM_THIRD, x) & \
                (mask){LANE_LIST(IS_FROM_PLANE, x)}))
#define DEFINE_INTERLEAVE(name, elements)                                                \
    SOT_INLINE void name(real *out, const real *in, int64_t plane) {                     \
        enum { step = elements };                                                        \
        const vec red = load(in), green = load(in + plane), blue = load(in + 2 * plane); \
        STORE_PIXELS(0), STORE_PIXELS(1), STORE_PIXELS(2);                               \
        if (step == 4) STORE_PIXELS(step - 1);                                           \
    }
DEFINE_INTERLEAVE(interleave_as_three, 3)
DEFINE_INTERLEAVE(interleave_as_four, 4)

/* A row of pixels, from planes. */
static void interleave(real *out, int64_t step, const real *in, const view *from, int64_t width) {
    const int64_t plane = from->channel, column = from->column, channels = from->channels;
    if (channels == 3 && column == 1 && step <= 4)
        for (; width >= LANES; width -= LANES, in += LANES, out += step * LANES)
            step == 3 ? interleave_as_three(out, in, plane) : interleave_as_four(out, in, plane);
    for (; width; width--, in += column, out += step)
        for (int64_t k = 0; k < channels; k++) out[k] = in[k * plane];
}

static void pad_rows(void *context, int64_t begin, int64_t end) {
    const padding *p = context;
    const view from = p->from, to = p->to;
    const int64_t planes = to.channel == 1 ? 1 : to.channels;
    const int64_t width = min(from.width, to.width - p->left);
    for (int64_t index = begin; index < end; index++)
        for (int64_t plane = 0; plane < planes; plane++) {
            int64_t image = index / to.height, row = index % to.height;
            real *out = to.data + image * to.image + plane * to.channel + row * to.row;
            if (row < p->top || row - p->top >= from.height || width <= 0) {
                clear_run(out, to.row);
                continue;
            }
            const real *in =
                from.data + image * from.image + plane * from.channel + (row - p->top) * from.row;
            clear_run(out, p->has_spare_channels ? to.row : p->left * to.column);
            out += p->left * to.column;
            if (planes == 1 && from.channel != 1)
                interleave(out, to.column, in, &from, width);
            else if (from.column == to.column && to.column == to.channels / planes)
                copy_run(out, in, width * to.column);
            else
                for (int64_t j = 0; j < width; j++)
                    copy_run(out + j * to.column, in + j * from.column, to.channels / planes);
            clear_run(out + width * to.column, (to.width - p->left - width) * to.column);
        }
}

static int copy_padded(padding *p, view *x) {
    if (!(p->to.data = scratch(SOT_IMAGE, x->batch * p->to.image))) return 1;
    sot_parallel(x->batch * p->to.height, x->batch * p->to.image / 2, pad_rows, p);
    *x = p->to;
    return 0;
}

/* Makes *x cover `height` by `width` pixels, of which its own start at (top, left). If it
 * `interleaves`, the channels of a pixel end up next to each other even if they were planes. */
static int pad(view *x, int64_t top, int64_t left, int64_t height, int64_t width, int interleaves) {
    const int is_planar = x->channel != 1 && !interleaves;
    if (!top && !left && height <= x->height && width <= x->width && (is_planar || x->channel == 1))
        return 0;
    padding p = {*x, {NULL, x->batch, x->channels, height, width, 0, 1, 0, 1}, top, left};
    view *to = &p.to;
    /* Pixels a multiple of 1024 bytes apart would all fall in the same few sets of the cache. */
    if (!is_planar) to->column = x->channels + (x->channels % (16 * LINE) ? 0 : LINE);
    to->row = width * to->column;
    if (is_planar) to->channel = height * to->row;
    to->image = height * to->row * (is_planar ? x->channels : 1);
    return copy_padded(&p, x);
}

/* The same, but always as a copy with no gaps, whose pixels zeros make up to so many channels. */
NOINLINE int pad_densely(view *x, int64_t top, int64_t left, int64_t height, int64_t width,
                         int64_t channels) {
    const int64_t row = width * channels;
    padding p = {*x, {NULL, x->batch, x->channels, height, width, height * row, 1, row, channels},
                 top, left, channels > x->channels};
    if (copy_padded(&p, x)) return 1;
    x->channels = channels;
    return 0;
}

/* Lists the offsets of a grid in row-major order, and returns the end of the list. */
NOINLINE int64_t *list_grid(int64_t *list, int64_t count0, int64_t step0, int64_t count1,
                            int64_t step1, int64_t count2, int64_t step2) {
    for (int64_t i = 0; i < count0; i++)
        for (int64_t j = 0; j < count1; j++)
            for (int64_t k = 0; k < count2; k++) *list++ = i * step0 + j * step1 + k * step2;
    return list;
}

static int64_t *offset_tables(int64_t count) {
    return sot_runtime->scratch(SOT_OFFSETS, count * (int64_t)sizeof(int64_t));
}

SOT_INLINE int64_t reach(sot_window w) {
    return (w.out - 1) * w.stride + (w.size - 1) * w.dilation + 1;
}

SOT_INLINE view input_of(const sot_conv *c) {
    return (view){c->x, c->batch, c->in_channels >> c->narrow.in, c->h.in, c->w.in,
                  c->x_stride.image, c->x_stride.channel, c->x_stride.row, c->x_stride.column};
}

SOT_INLINE int padded_input(const sot_conv *c, view *x) {
    *x = input_of(c);
    return pad(x, c->h.padding, c->w.padding, reach(c->h), reach(c->w), 0);
}

SOT_INLINE int64_t *list_pixels(int64_t *list, const sot_conv *c, const view *x) {
    return list_grid(list, c->batch, x->image, c->h.out, c->h.stride * x->row, c->w.out,
                     c->w.stride * x->column);
}

#endif
