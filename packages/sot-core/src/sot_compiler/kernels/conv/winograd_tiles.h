/* Takes the tiles of an image to Winograd's planes, and back. */
#ifndef SOT_WINOGRAD_TILES_H
#define SOT_WINOGRAD_TILES_H

#include "conv/winograd.h"

enum { CHUNK = TILE_VECTORS == 2 ? 64 : 32 }; /* The channels whose filters are held at a time. */

typedef struct {
    real *data;
    int64_t channels, height, width, image, row, column;
    int64_t top, left; /* The padding. */
} view;

/* Planes of [tile][channel], kept apart by groups of channels so that each is read in order. */
typedef struct {
    real *data;
    int64_t group, plane, tile; /* Strides. */
} planes;

typedef struct {
    const sot_conv *conv;
    view in, out;
    int64_t down, across, tiles; /* Of the whole batch. */
    int64_t block_size;
    int failed, not_finite;
} job;

typedef struct {
    job *job;
    int64_t first, tiles;
    planes in, out;
    real *filters; /* If given, all the transformed filters are kept here for the next block. */
    int has_filters;
} block;

/* An odd number of cache lines, or all the planes could fall in one set of the cache. */
SOT_INLINE int64_t plane_size(int64_t count) { return (ceil_div(count, LINE) | 1) * LINE; }

SOT_INLINE real *channel_in(planes p, int64_t tile, int64_t channel, const int64_t width) {
    return p.data + channel / width * p.group + tile * p.tile + channel % width;
}

SOT_INLINE planes allocate_planes(enum sot_slot slot, int64_t tiles, int64_t channels,
                                  int64_t width) {
    const int64_t plane = plane_size(tiles * width);
    return (planes){scratch(slot, ceil_div(channels, width) * PLANES * plane), PLANES * plane,
                    plane, width};
}

/* Where a tile's square of pixels starts. */
typedef struct {
    int64_t top, left, offset;
} corner;

SOT_INLINE corner corner_of(const job *j, const view *x, int64_t tile) {
    const int64_t row = tile / j->across, image = row / j->down;
    const int64_t top = (row - image * j->down) * TILE - x->top;
    const int64_t left = (tile - row * j->across) * TILE - x->left;
    return (corner){top, left, image * x->image + top * x->row + left * x->column};
}

SOT_INLINE int is_inside(const view *x, corner at, int size) {
    return at.top >= 0 && at.left >= 0 && at.top + size <= x->height && at.left + size <= x->width;
}

/* The offset of each pixel of a square, or -1 where it lies outside the image. */
NOINLINE void locate(int64_t *offsets, const view *x, corner at, int size) {
    for (int64_t i = 0; i < size; i++)
        for (int64_t j = 0; j < size; j++) {
            const uint64_t row = at.top + i, column = at.left + j;
            const int inside = row < (uint64_t)x->height && column < (uint64_t)x->width;
            *offsets++ = inside ? at.offset + i * x->row + j * x->column : -1;
        }
}

static const real zeros[CHUNK > PANEL ? CHUNK : PANEL];

SOT_INLINE void point_at(const real **pixels, const int64_t *offsets, int count, const real *data) {
    for (int i = 0; i < count; i++) pixels[i] = offsets[i] < 0 ? zeros : data + offsets[i];
}

static void spread_inputs(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    const view x = b->job->in;
    const int64_t plane = b->in.plane;
    for (int64_t tile = begin; tile < end; tile++) {
        const corner at = corner_of(b->job, &x, b->first + tile);
        if (is_inside(&x, at, SIDE)) {
            for (int64_t c = 0; c < x.channels; c += LANES) {
                const real *from = x.data + at.offset + c;
                SPREAD(spread_image, SIDE, load(from + i * x.row + j * x.column),
                       channel_in(b->in, tile, c, CHUNK), plane);
            }
            continue;
        }
        int64_t offsets[PLANES];
        locate(offsets, &x, at, SIDE);
        for (int64_t first = 0; first < x.channels; first += CHUNK) {
            const real *pixels[PLANES];
            point_at(pixels, offsets, PLANES, x.data + first);
            real *to = channel_in(b->in, tile, first, CHUNK);
            for (int64_t c = 0, count = min(CHUNK, x.channels - first); c < count; c += LANES)
                SPREAD(spread_image, SIDE, load(pixels[i * SIDE + j] + c), to + c, plane);
        }
    }
}

/* `probe` is a sum of values times zero. */
SOT_INLINE void note_if_not_finite(job *j, vec probe) {
    if (vi_any((vi)(probe != probe))) set_failed(&j->not_finite);
}

NOINLINE void collect_outputs(const block *b, planes sums, int64_t first, int64_t width) {
    const view y = b->job->out;
    const sot_epilogue e = b->job->conv->epilogue;
    vec probe = splat(0);
    for (int64_t tile = 0; tile < b->tiles; tile++) {
        const corner at = corner_of(b->job, &y, b->first + tile);
        const int64_t rows = min(y.height - at.top, TILE), columns = min(y.width - at.left, TILE);
        for (int64_t c = first; c < first + width; c += LANES) {
            vec square[TILE][TILE], total = splat(0);
            COLLECT(collect_image, TILE, square, sums.data + tile * sums.tile + (c - first),
                    sums.plane);
#define EACH_VECTOR
#define EACH_ROW EACH(i, TILE)
            for (int64_t row = 0, offset = at.offset + c; row < rows; row++, offset += y.row) {
                vec line[TILE];
                EACH_ROW total += line[i] = square[row][i];
                FINISH_TILE(&e, line[i], load(from + c),
                            load(from + offset + min(i, columns - 1) * y.column));
                EACH_ROW if (i < columns) store(y.data + offset + i * y.column, line[i]);
            }
            probe = fmadd(total, splat(0), probe);
        }
    }
    note_if_not_finite(b->job, probe);
}

SOT_INLINE job job_of(const sot_conv *c) {
    const int64_t y_row = c->w.out * c->out_channels;
    view x = {c->x, c->in_channels, c->h.in, c->w.in,
              c->x_stride.image, c->x_stride.row, c->x_stride.column};
    view y = {c->y, c->out_channels, c->h.out, c->w.out, c->h.out * y_row, y_row, c->out_channels};
#ifdef SOT_INPUT_GRAD
    x.column = x.channels, x.row = x.width * x.column, x.image = x.height * x.row;
    y.top = 2 - c->h.padding, y.left = 2 - c->w.padding;
    job j = {c, y, x};
#else
    x.top = c->h.padding, x.left = c->w.padding;
    job j = {c, x, y};
#endif
    j.down = ceil_div(j.out.height, TILE), j.across = ceil_div(j.out.width, TILE);
    j.tiles = c->batch * j.down * j.across;
    return j;
}

/* Whether the channels fill vectors, and the tiles save work. The cost is counted in tiles. */
SOT_INLINE int gains(const job *j, int64_t cost) {
    const int64_t direct_cost = TAPS * (j->conv->batch * j->out.height * j->out.width + 4);
    return j->in.channels % LANES == 0 && j->out.channels % LANES == 0 &&
           PLANES * cost < direct_cost;
}

#endif
