/* Takes the tiles of an image to Winograd's planes, and back. */
#ifndef SOT_WINOGRAD_TILES_H
#define SOT_WINOGRAD_TILES_H

#include "conv/bands.h"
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
    char *doubted; /* For each row of tiles, whether it has to be computed directly. */
    int failed;
} job;

typedef struct {
    job *job;
    int64_t first, tiles;
    planes in, out;
    real *filters; /* If given, all the transformed filters are kept here for the next block. */
    int has_filters;
} block;

SOT_INLINE void doubt(job *j, int64_t row) { __atomic_store_n(j->doubted + row, 1, __ATOMIC_RELAXED); }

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

/* If the channels do not fill vectors, the last one overlaps the one before it. */
static void spread_inputs(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    const view x = b->job->in;
    const int64_t plane = b->in.plane;
    for (int64_t tile = begin; tile < end; tile++) {
        const corner at = corner_of(b->job, &x, b->first + tile);
        if (is_inside(&x, at, SIDE)) {
            for (int64_t next = 0; next < x.channels; next += LANES) {
                const int64_t c = min(next, x.channels - LANES);
                const real *from = x.data + at.offset + c;
                SPREAD(spread_image, SIDE, load(from + i * x.row + j * x.column),
                       channel_in(b->in, tile, c, CHUNK), plane);
            }
            continue;
        }
        int64_t offsets[PLANES];
        locate(offsets, &x, at, SIDE);
        for (int64_t next = 0; next < x.channels; next += CHUNK) {
            const int64_t first = min(next, x.channels - LANES);
            const int64_t count = min(CHUNK, x.channels - first);
            const real *pixels[PLANES];
            point_at(pixels, offsets, PLANES, x.data + first);
            real *to = channel_in(b->in, tile, first, CHUNK);
            for (int64_t done = 0; done < count; done += LANES) {
                const int64_t c = min(done, count - LANES);
                SPREAD(spread_image, SIDE, load(pixels[i * SIDE + j] + c), to + c, plane);
            }
        }
    }
}

/* The rounding error of every output of a tile is a few millionths of the largest one. So each must
 * be at least this share of the largest, taken over many filters lest one be small by chance. A huge
 * input fails that, as does a blank window beside others, and NaN or infinity anywhere. */
#define LEAST_SHARE ((real)1 / 64)

/* Given the magnitudes of a tile's outputs, of which so many rows and columns are in the image. */
SOT_INLINE int is_trusted(vec sizes[TILE * TILE], int64_t rows, int64_t columns) {
    real of_pixel[TILE * TILE];
    vec largest = splat(0), probe = splat(0);
    EACH(part, TILE * TILE / LANES) {
        const vec sums = VEC(sums)(sizes + part * LANES);
        store(of_pixel + part * LANES, sums);
        largest = VEC(max)(largest, sums), probe += sums * 0;
    }
    for (int64_t i = 0; (rows < TILE || columns < TILE) && i < TILE * TILE; i++)
        if (i / TILE >= rows || i % TILE >= columns) of_pixel[i] = SOT_INFINITY;
    FOLD(largest, VEC(max));
    mask fails = probe != probe;
    EACH(part, TILE * TILE / LANES) fails |= load(of_pixel + part * LANES) < largest * LEAST_SHARE;
    return !vi_any((vi)fails);
}

NOINLINE void collect_outputs(const block *b, planes sums, int64_t first, int64_t width) {
    const view y = b->job->out;
    const sot_epilogue e = b->job->conv->epilogue;
    for (int64_t tile = 0; tile < b->tiles; tile++) {
        const corner at = corner_of(b->job, &y, b->first + tile);
        const int64_t rows = min(y.height - at.top, TILE), columns = min(y.width - at.left, TILE);
        vec sizes[TILE * TILE];
        EACH(i, TILE * TILE) sizes[i] = splat(0);
        for (int64_t done = 0; done < width; done += LANES) {
            const int64_t c = first + min(done, width - LANES);
            vec square[TILE][TILE];
            COLLECT(collect_image, TILE, square, sums.data + tile * sums.tile + (c - first),
                    sums.plane);
            EACH(i, TILE * TILE) sizes[i] += absolute(square[i / TILE][i % TILE]);
#define EACH_VECTOR
#define EACH_ROW EACH(i, TILE)
            for (int64_t row = 0, offset = at.offset + c; row < rows; row++, offset += y.row) {
                vec line[TILE];
                EACH_ROW line[i] = square[row][i];
                FINISH_TILE(&e, line[i], load(from + c),
                            load(from + offset + min(i, columns - 1) * y.column));
                EACH_ROW if (i < columns) store(y.data + offset + i * y.column, line[i]);
            }
        }
        if (!is_trusted(sizes, rows, columns)) doubt(b->job, (b->first + tile) / b->job->across);
    }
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

/* Whether the tiles save work. The cost is counted in tiles. */
SOT_INLINE int gains(const job *j, int64_t cost) {
    return PLANES * cost < TAPS * (j->conv->batch * j->out.height * j->out.width + 4);
}

/* What gives those rows of an image of the result. */
SOT_INLINE sot_conv rows_of_result(const job *j, int64_t image, int64_t top, int64_t rows) {
#ifdef SOT_INPUT_GRAD
    sot_conv c = *j->conv;
    const int64_t skipped = min(max(top + c.h.padding - 2, 0), c.h.out);
    const int64_t offset = image * j->out.image + top * j->out.row;
    c.x = (real *)c.x + offset, c.epilogue = epilogue_from(c.epilogue, 0, offset);
    c.y = (real *)c.y + image * j->in.image + skipped * j->in.row;
    c.batch = 1, c.h.in = rows, c.h.out -= skipped, c.h.padding += top - skipped;
    return c;
#else
    return band_of(j->conv, image, 1, top, rows);
#endif
}

/* Runs `compute`, and then has `direct` compute again whatever that has put in doubt. */
SOT_INLINE int compute_checked(job *j, void (*compute)(job *), int (*direct)(const void *)) {
    const int64_t count = j->conv->batch * j->down;
    if (!(j->doubted = sot_runtime->scratch(SOT_DOUBTS, count))) return 1;
    __builtin_memset(j->doubted, 0, count);
    compute(j);
    int64_t doubts = 0;
    for (int64_t row = 0; row < count; row++) doubts += j->doubted[row];
    if (j->failed || !doubts) return j->failed;
#ifndef SOT_WEIGHT_GRAD
    if (2 * doubts <= count) {
        for (int64_t first = 0, end; first < count; first = end) {
            for (end = first + 1; end % j->down && j->doubted[end] == j->doubted[first];) end++;
            if (!j->doubted[first]) continue;
            const int64_t top = first % j->down * TILE;
            const int64_t rows = min((end - first) * TILE, j->out.height - top);
            const sot_conv part = rows_of_result(j, first / j->down, top, rows);
            if (direct(&part)) return 1;
        }
        return 0;
    }
#endif
    return direct(j->conv);
}

#endif
