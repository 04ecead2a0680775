/* Any convolution, and its two gradients, as matrix products.
 *
 * The matrix of patches is never built: its element for (pixel, channel and tap) lies in a padded
 * copy of the image at the sum of two offsets, which tile.c takes from tables. Because the tables
 * can list channels and taps in any order, the weights are used in the order in which they come.
 */
#include "conv/padding.h"

typedef struct {
    sot_groups groups;
    int failed;
} job;

static void multiply_group_range(void *context, int64_t begin, int64_t end) {
    job *j = context;
    const sot_groups *g = &j->groups;
    for (int64_t group = begin; group < end; group++) {
        sot_gemm gemm = {.product = g->product, .multiply = KERNEL(tile_indexed)};
        sot_product *p = &gemm.product;
        p->a.data = (real *)p->a.data + group * g->a;
        p->b.data = (real *)p->b.data + group * g->b;
        p->c.data = (real *)p->c.data + group * g->c;
        p->epilogue = epilogue_from(p->epilogue, group * p->n, group * g->c);
        if (KERNEL(gemm)(&gemm)) set_failed(&j->failed);
    }
}

/* A single group is cut among the threads by gemm.c. */
static int multiply_groups(const sot_conv *c, sot_groups g) {
    const sot_product *p = &g.product;
    if (c->narrow_groups && p->n <= LANES) return c->narrow_groups(&g);
    job j = {g, 0};
    sot_parallel(g.count, fma_cycles(g.count * p->m * max(p->n, LANES) * p->k),
                 multiply_group_range, &j);
    return j.failed;
}

#if defined(SOT_FORWARD)

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t in = c->in_channels / c->groups, out = c->out_channels / c->groups;
    const int64_t pixels = c->batch * c->h.out * c->w.out, depth = in * c->h.size * c->w.size;
    if (!pixels || !out) return 0;
    view x;
    int64_t *rows = offset_tables(pixels + depth);
    if (!rows || padded_input(c, &x)) return 1;
    int64_t *columns = list_pixels(rows, c, &x);
    list_grid(columns, in, x.channel, c->h.size, c->h.dilation * x.row, c->w.size,
              c->w.dilation * x.column);
    sot_product p = {.m = pixels, .n = out, .k = depth, .epilogue = c->epilogue,
                     .a = {x.data, 0, 0, rows, columns},
                     .b = {c->weight, 1, depth, NULL, NULL},
                     .c = {c->y, c->out_channels, 1, NULL, NULL}};
    return multiply_groups(c, (sot_groups){p, c->groups, in * x.channel, out * depth, out});
}

#elif defined(SOT_INPUT_GRAD)

/* Along one axis, the pixels of x that are `stride` apart are all reached by the same taps. */
typedef struct {
    int64_t pixels, taps;
    int64_t first_tap, tap_step; /* In the filter. */
    int64_t first_out, out_step; /* Where those taps lie in y, for the first pixel. */
} phase;

static phase phase_from(sot_window w, int64_t first_pixel) {
    phase p = {.pixels = ceil_div(w.in - first_pixel, w.stride)};
    for (int64_t tap = 0; tap < w.size; tap++) {
        int64_t place = first_pixel + w.padding - tap * w.dilation;
        if (place % w.stride) continue;
        if (p.taps == 0) p.first_tap = tap, p.first_out = place / w.stride;
        if (p.taps == 1)
            p.tap_step = tap - p.first_tap, p.out_step = place / w.stride - p.first_out;
        p.taps++;
    }
    return p;
}

static int64_t margin(sot_window w) {
    return max((w.size - 1) * w.dilation - w.padding, 0) / w.stride;
}
static int64_t extent(sot_window w) { return margin(w) + (w.in - 1 + w.padding) / w.stride + 1; }

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t in = c->in_channels / c->groups, out = c->out_channels / c->groups;
    const int64_t taps = c->h.size * c->w.size, pixels = c->batch * c->h.in * c->w.in;
    if (!pixels || !in) return 0;
    const int64_t y_row = c->w.out * c->out_channels, x_row = c->w.in * c->in_channels;
    view y = {c->y, c->batch, c->out_channels, c->h.out, c->w.out,
              c->h.out * y_row, 1, y_row, c->out_channels};
    int64_t *y_pixels = offset_tables(2 * (pixels + out * taps));
    if (!y_pixels || pad(&y, margin(c->h), margin(c->w), extent(c->h), extent(c->w), 0)) return 1;
    for (int64_t i = 0; i < min(c->h.stride, c->h.in); i++)
        for (int64_t j = 0; j < min(c->w.stride, c->w.in); j++) {
            const phase h = phase_from(c->h, i), w = phase_from(c->w, j);
            int64_t *x_pixels =
                list_grid(y_pixels, c->batch, y.image, h.pixels, y.row, w.pixels, y.column);
            int64_t *y_taps =
                list_grid(x_pixels, c->batch, c->h.in * x_row, h.pixels, c->h.stride * x_row,
                          w.pixels, c->w.stride * c->in_channels);
            int64_t *filter_taps = list_grid(y_taps, out, 1, h.taps, h.out_step * y.row, w.taps,
                                             w.out_step * y.column);
            list_grid(filter_taps, out, in * taps, h.taps, h.tap_step * c->w.size, w.taps,
                      w.tap_step);
            const int64_t x_start = i * x_row + j * c->in_channels;
            const int64_t y_start =
                (margin(c->h) + h.first_out) * y.row + (margin(c->w) + w.first_out) * y.column;
            sot_product p = {.m = x_pixels - y_pixels,
                             .n = in,
                             .k = filter_taps - y_taps,
                             .epilogue = epilogue_from(c->epilogue, 0, x_start),
                             .a = {y.data + y_start, 0, 0, y_pixels, y_taps},
                             .b = {(real *)c->weight + h.first_tap * c->w.size + w.first_tap, 0,
                                   taps, filter_taps, NULL},
                             .c = {(real *)c->x + x_start, 0, 1, x_pixels, NULL}};
            if (multiply_groups(c, (sot_groups){p, c->groups, out, out * in * taps, in})) return 1;
        }
    return 0;
}

#else

typedef struct {
    real *weight;
    const real *transposed;
    int64_t depth, out_channels;
} filters;

static void transpose_filters(void *context, int64_t begin, int64_t end) {
    const filters *f = context;
    const int64_t first = begin * LINE, count = min(end * LINE, f->out_channels) - first;
    for (int64_t top = 0; top < f->depth; top += 4 * LINE)
        transpose_matrix(f->weight + first * f->depth + top, f->depth,
                         f->transposed + top * f->out_channels + first, f->out_channels,
                         min(4 * LINE, f->depth - top), count);
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t in = c->in_channels / c->groups, out = c->out_channels / c->groups;
    const int64_t taps = c->h.size * c->w.size, depth = in * taps;
    const int64_t pixels = c->batch * c->h.out * c->w.out;
    if (!depth || !out) return 0;
    view x;
    real *transposed = scratch(SOT_FILTERS, depth * c->out_channels);
    int64_t *columns = offset_tables(pixels + 2 * depth);
    if (!transposed || !columns || padded_input(c, &x)) return 1;
    int64_t *rows = list_pixels(columns, c, &x), *places = NULL;
    const int64_t tap_row = c->h.dilation * x.row, tap_column = c->w.dilation * x.column;
    /* Rows that are multiplied together should be neighbours in x. */
    if (x.channel == 1) {
        places = list_grid(rows, c->h.size, tap_row, c->w.size, tap_column, in, 1);
        list_grid(places, 1, 0, taps, c->out_channels, in, taps * c->out_channels);
    } else {
        list_grid(rows, in, x.channel, c->h.size, tap_row, c->w.size, tap_column);
    }
    sot_product p = {.m = depth, .n = out, .k = pixels,
                     .a = {x.data, x.channel, x.column, rows, columns},
                     .b = {c->y, c->out_channels, 1, NULL, NULL},
                     .c = {transposed, c->out_channels, 1, places, NULL}};
    if (multiply_groups(c, (sot_groups){p, c->groups, in * x.channel, out, out})) return 1;
    filters f = {c->weight, transposed, depth, c->out_channels};
    sot_parallel(ceil_div(c->out_channels, LINE), depth * c->out_channels, transpose_filters, &f);
    return 0;
}

#endif
