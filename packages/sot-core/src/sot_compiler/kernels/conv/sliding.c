/* depthwise.c's forward pass for the usual square filters, whose size and stride along a row
 * are variants.
 *
 * A tile is a run of pixels in one vector of channels. A row of the filter stays in registers, so
 * each input is loaded once for all the taps that reach it. Filters are read as gemm/packed.h lays
 * out a matrix [tap][channel], and are packed here unless that was done once.
 */
#include "gemm/packed.h"

#if defined(SOT_SIZE3)
enum { SIZE = 3 };
#elif defined(SOT_SIZE5)
enum { SIZE = 5 };
#else
enum { SIZE = 7 };
#endif
#ifdef SOT_STRIDE1
enum { STRIDE = 1 };
#else
enum { STRIDE = 2 };
#endif
#ifdef SOT_NARROW
enum { READS_NARROW = 1 };
#else
enum { READS_NARROW = 0 };
#endif
enum { TAPS = SIZE * SIZE, EDGE = SIZE / 2, MOST_PIXELS = 8 };

#define INPUTS(pixels) (((pixels) - 1) * STRIDE + SIZE)

/* What is the same for all the channels of a tile. */
typedef struct {
    const sot_conv *conv;
    const real *x, *filters; /* At the first row of the filter that lies inside the image. */
    int64_t rows;            /* That do. */
    int64_t begin, end;      /* The inputs along a row that do. */
    int64_t offset, pixels;  /* In y. */
} tile;

/* Unless it is `ragged`, its pixels and lanes are all there, and so are its inputs but the EDGE. */
SOT_INLINE void convolve(const tile *t, int64_t channel, const int pixels, const int ragged) {
#define EACH_ROW SOT_UNROLL for (int i = 0; i < pixels; i++)
#define EACH_VECTOR
    const sot_conv *c = t->conv;
    const int64_t lanes = ragged ? c->in_channels - channel : LANES, step = c->x_stride.column;
    const int64_t begin = t->begin, end = t->end;
    const real *x = t->x + (channel >> READS_NARROW);
    const real *filters = t->filters + column_start(channel, TAPS * GROUP);
    vec sums[MOST_PIXELS];
    EACH_ROW sums[i] = splat(0);
    for (int64_t row = t->rows; row > 0; row--, x += c->x_stride.row, filters += SIZE * GROUP) {
        vec weights[SIZE];
        SOT_UNROLL for (int tap = 0; tap < SIZE; tap++) weights[tap] = load(filters + tap * GROUP);
        const real *next = x;
        SOT_UNROLL for (int input = 0; input < INPUTS(pixels); input++, next += step) {
            __asm__("" : "+r"(next)); /* Or the compiler keeps an offset for each input. */
            if ((ragged || input < EDGE) && input < begin) continue;
            if ((ragged || input >= INPUTS(pixels) - EDGE) && input >= end) continue;
            const vec value = in_register(load_stored(next, 0, lanes, READS_NARROW));
            EACH_ROW if (input - i * STRIDE >= 0 && input - i * STRIDE < SIZE)
                sums[i] = fmadd(value, weights[input - i * STRIDE], sums[i]);
        }
    }
    const int is_narrow = c->narrow.out;
    const int64_t offset = t->offset + (channel >> is_narrow), pixel = c->in_channels >> is_narrow;
    const int64_t last = (ragged ? t->pixels : pixels) - 1;
    FINISH_TILE(&c->epilogue, sums[i], load_upto(from + channel, lanes),
                load_stored(from + offset + min(i, last) * pixel, 0, lanes, is_narrow));
    real *y = (real *)c->y + offset;
#define STORE(narrow) EACH_ROW { if (i <= last) store_stored(y + i * pixel, 0, sums[i], lanes, narrow); }
    if (is_narrow) STORE(1)
    else STORE(0)
}

#define DEFINE_TILES(name, pixels, ragged)                                                       \
    NOINLINE int64_t name(const tile *t, int64_t channel) {                                      \
        for (; channel + (ragged ? 1 : LANES) <= t->conv->in_channels; channel += LANES)         \
            convolve(t, channel, pixels, ragged);                                                \
        return channel;                                                                          \
    }
DEFINE_TILES(seven_pixels, 7, 0)
DEFINE_TILES(eight_pixels, 8, 0)
DEFINE_TILES(ragged_pixels, MOST_PIXELS, 1)

static void convolve_rows(void *context, int64_t begin, int64_t end) {
    const sot_conv *c = context;
    const int64_t width = c->w.out;
    const int64_t pixels = min(round_up(width, 7) < round_up(width, 8) ? 7 : 8, width);
    for (int64_t row = begin; row < end; row++) {
        const int64_t top = row % c->h.out * c->h.stride - c->h.padding, skipped = max(-top, 0);
        const real *x = (real *)c->x + row / c->h.out * c->x_stride.image;
        tile t = {c, NULL, (const real *)c->transformed + skipped * SIZE * GROUP,
                  min(SIZE, c->h.in - top) - skipped, .pixels = pixels};
        for (int64_t first = 0; first < width; first += pixels) {
            /* The last tile overlaps the one before it. */
            const int64_t column = min(first, width - pixels);
            const int64_t left = column * STRIDE - c->w.padding;
            t.x = x + (top + skipped) * c->x_stride.row + left * c->x_stride.column;
            t.begin = -left, t.end = c->w.in - left;
            t.offset = (row * width + column) * (c->in_channels >> c->narrow.out);
            int64_t channel = 0;
            if (pixels >= 7 && t.begin <= EDGE && t.end >= INPUTS(pixels) - EDGE)
                channel = (pixels == 7 ? seven_pixels : eight_pixels)(&t, 0);
            if (channel < c->in_channels) ragged_pixels(&t, channel);
        }
    }
}

SOT_EXPORT int sot_entry(const sot_conv *given) {
    sot_conv c = *given;
    if (!c.transformed) {
        real *filters = scratch(SOT_FILTERS, round_up(c.in_channels, GROUP) * TAPS);
        if (!(c.transformed = filters)) return 1;
        if (c.in_channels % GROUP)
            clear_run(filters + c.in_channels / GROUP * GROUP * TAPS, GROUP * TAPS);
        for (int64_t first = 0; first < c.in_channels; first += GROUP)
            transpose_matrix(filters + first * TAPS, GROUP, (real *)c.weight + first * TAPS, TAPS,
                             min(GROUP, c.in_channels - first), TAPS);
    }
    const int64_t rows = c.w.out ? c.batch * c.h.out : 0;
    sot_parallel(rows, rows * c.w.out * c.in_channels * TAPS / LANES, convolve_rows, &c);
    return 0;
}
