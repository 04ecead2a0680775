/* A convolution of one group whose filters are packed as a matrix [tap][channel] by [filter]. */
#include "conv/padding.h"

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t pixels = c->batch * c->h.out * c->w.out, taps = c->h.size * c->w.size;
    if (!pixels) return 0;
    view x;
    int64_t *rows = offset_tables(pixels + taps);
    if (!rows || padded_input(c, &x, 1)) return 1;
    int64_t *runs = list_pixels(rows, c, &x);
    /* The taps of a row make one run if their pixels touch. */
    const int64_t joined = c->w.dilation * x.column == x.channels ? c->w.size : 1;
    list_grid(runs, 1, 0, c->h.size, c->h.dilation * x.row, c->w.size / joined,
              c->w.dilation * x.column);
    return KERNEL(packed)(&(sot_product){.m = pixels,
                                         .n = c->out_channels,
                                         .k = taps * x.channels,
                                         .a = {x.data, 0, 0, rows, runs},
                                         .b = {c->weight},
                                         .c = {c->y, c->out_channels, 1},
                                         .epilogue = c->epilogue,
                                         .run = joined * x.channels});
}
