/* 3x3 convolutions of stride 1, and both gradients, by Winograd's F(4x4, 3x3).
 *
 * A tile of 4x4 outputs takes 36 multiplications for each pair of channels instead of 144. Images
 * and filters are transformed to 36 planes, each plane is a matrix product over channels, and the
 * result is transformed back. Weights change without notice, so they are transformed on every call,
 * a block at a time, and never leave the cache in their fourfold size.
 *
 * The transforms smear each input's rounding error over a whole tile. Where that could matter, the
 * result is computed again by conv.c, which also takes the shapes that would not gain.
 */
#include "conv/winograd_tiles.h"

#ifndef SOT_WEIGHT_GRAD

#ifdef SOT_FORWARD

/* The filters from LANES channels at `in` to LANES at `out`, as vectors [in][tap]. */
NOINLINE void load_filters(vec *taps, const job *job, int64_t in, int64_t out) {
    const int64_t stride = job->in.channels * TAPS;
    const real *from = (const real *)job->conv->weight + out * stride + in * TAPS;
    for (int t = 0; t < TAPS; t++)
        transpose_square((real *)&taps[t * LANES], LANES, from + t * LANES, stride);
}

/* Those filters are LANES runs of memory. This is where one of them starts. */
SOT_INLINE int64_t run_of_filters(const job *j, int64_t in, int64_t out, int run) {
    return ((out + run) * j->in.channels + in) * TAPS;
}

#else

SOT_INLINE int64_t run_of_filters(const job *j, int64_t in, int64_t out, int run) {
    return ((in + run) * j->out.channels + out) * TAPS;
}

/* For the input's gradient the channels swap roles, and each filter is turned round. */
NOINLINE void load_filters(vec *taps, const job *job, int64_t in, int64_t out) {
    for (int c = 0; c < LANES; c++, taps += TAPS) {
        const real *from = (const real *)job->conv->weight + run_of_filters(job, in, out, c);
        vec rows[TAPS + LANES];
        SOT_UNROLL for (int t = 0; t < TAPS - 1; t += LANES) {
            EACH(lane, LANES)
                rows[t + lane] = load_upto(from + lane * TAPS + t, (LANES - lane) * TAPS - t);
            transpose(rows + t);
        }
        if (LANES < TAPS) rows[TAPS - 1] = VEC(gather)(from + TAPS - 1, TAPS);
        EACH(t, TAPS) taps[t] = rows[TAPS - 1 - t];
    }
}

#endif

/* The filters from `count` channels at `in` to `width` channels at `out`, as planes [in][out]. */
static void spread_filters(const job *job, planes to, int64_t in, int64_t count, int64_t out,
                           int64_t width) {
    for (int64_t c = 0; c < count; c += LANES)
        for (int64_t o = 0; o < width; o += LANES) {
            vec taps[LANES * TAPS];
            load_filters(taps, job, in + c, out + o);
            for (int lane = 0; lane < LANES; lane++)
                SPREAD(spread_filter, 3, taps[lane * TAPS + i * 3 + j],
                       to.data + (c + lane) * PANEL + o, to.plane);
        }
}

static int64_t filters_before(const job *j, int64_t in, int64_t out) {
    return (out / PANEL * ceil_div(j->in.channels, CHUNK) + in / CHUNK) * PLANES *
           plane_size(CHUNK * PANEL);
}

/* Whether the transformed filters fit in the level 2 cache. */
static int keeps_filters(const job *j) { return j->in.channels * j->out.channels <= 64 * 64; }

static void compute_panels(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    job *j = b->job;
    planes filters = {b->filters, .plane = plane_size(CHUNK * PANEL)};
    if (!b->filters) filters = allocate_planes(SOT_FILTERS, CHUNK, PANEL, PANEL);
    const planes sums = allocate_planes(SOT_WORKSPACE, b->tiles, PANEL, PANEL);
    if (!filters.data || !sums.data) return set_failed(&j->failed);
    for (int64_t out = begin * PANEL; out < end * PANEL; out += PANEL) {
        sot_product p = {.m = b->tiles,
                         .n = min(PANEL, j->out.channels - out),
                         .a = {.row = CHUNK, .column = 1},
                         .b = {.row = PANEL, .column = 1},
                         .c = {.row = PANEL, .column = 1}};
        for (int64_t in = 0; in < j->in.channels; in += CHUNK) {
            p.k = min(CHUNK, j->in.channels - in);
            if (b->filters) filters.data = b->filters + filters_before(j, in, out);
            if (!b->has_filters) spread_filters(j, filters, in, p.k, out, p.n);
            for (int plane = 0; plane < PLANES; plane++) {
                p.a.data = channel_in(b->in, 0, in, CHUNK) + plane * b->in.plane;
                p.b.data = filters.data + plane * filters.plane;
                p.c.data = sums.data + plane * sums.plane;
                p.accumulates = in > 0;
                KERNEL(tile)(&p);
            }
        }
        collect_outputs(b, sums, out, p.n);
    }
}

/* The loops inside run in parallel only if this one does not. */
static void compute_blocks(void *context, int64_t begin, int64_t end) {
    job *j = context;
    real *filters = NULL;
    if (keeps_filters(j) &&
        !(filters = scratch(SOT_FILTERS, filters_before(j, 0, round_up(j->out.channels, PANEL)))))
        return set_failed(&j->failed);
    for (int64_t index = begin; index < end; index++) {
        const int64_t first = index * j->block_size;
        block b = {j, first, min(j->block_size, j->tiles - first), .filters = filters,
                   .has_filters = filters && index > begin};
        if (!(b.in = allocate_planes(SOT_IMAGE, b.tiles, j->in.channels, CHUNK)).data)
            return set_failed(&j->failed);
        const int64_t size = PLANES * b.tiles * j->in.channels;
        sot_parallel(b.tiles, size / 2, spread_inputs, &b);
        sot_parallel(ceil_div(j->out.channels, PANEL), fma_cycles(size * j->out.channels),
                     compute_panels, &b);
    }
}

/* ---- With few tiles, storing the transformed filters would cost more than using them ---- */

enum { FEW_TILES = SOT_REGISTERS == 32 ? 12 : 24 };
enum { TILE_GROUP = 4, PLANE_GROUP = SOT_REGISTERS == 32 ? 3 : 1 };
enum { DEPTH = 16, VECTORS = 2, WIDTH = VECTORS * LANES }; /* The channels in and out at a time. */

/* One row of the planes of `count` filters, as [in][SIDE]: little enough for the level 1 cache. */
static void spread_filter_row(vec *out, const vec *taps, int64_t count, int row) {
    const real point = (row % 2 ? 1 : -1) * (row < 3 ? P : Q);
    const int is_edge = row == 0 || row == SIDE - 1;
    taps += row == SIDE - 1 ? 6 : 0;
    for (; count; count--, out += SIDE, taps += TAPS) {
        vec half[3];
        if (is_edge)
            EACH(j, 3) half[j] = taps[j];
        else
            EACH(j, 3) half[j] = (taps[6 + j] * point + taps[3 + j]) * point + taps[j];
        spread_filter(out, 1, half, 1);
    }
}

/* Inputs are [tile][plane][CHUNK], and sums [tile][plane][VECTORS]. Weights are too many to stay
 * in any cache, so meanwhile it fetches a line of each run in `later`. */
SOT_INLINE void multiply_group(vec *sums, const real *inputs, const vec *filters, int64_t count,
                               const real *const *later, int64_t fetched) {
#define EACH_SUM EACH(j, PLANE_GROUP) EACH(t, TILE_GROUP) EACH(v, VECTORS)
    vec held[PLANE_GROUP][TILE_GROUP][VECTORS];
    EACH_SUM held[j][t][v] = sums[(t * PLANES + j) * VECTORS + v];
    for (int64_t c = 0; c < count; c++, filters += SIDE, inputs++) {
        if (fetched < LANES * TAPS + LINE)
            EACH(v, VECTORS) __builtin_prefetch(later[v * DEPTH + c] + fetched, 0, 2);
        EACH(j, PLANE_GROUP) {
            vec filter[VECTORS];
            EACH(v, VECTORS) filter[v] = in_register(filters[v * DEPTH * SIDE + j]);
            EACH(t, TILE_GROUP) {
                const vec input = splat(inputs[(t * PLANES + j) * CHUNK]);
                EACH(v, VECTORS) held[j][t][v] = fmadd(input, filter[v], held[j][t][v]);
            }
        }
    }
    EACH_SUM sums[(t * PLANES + j) * VECTORS + v] = held[j][t][v];
}

/* Adds the share of DEPTH channels at `in` to the sums of WIDTH channels at `out`. */
static void add_channels(const block *b, vec *sums, int64_t in, int64_t out) {
    const job *j = b->job;
    const int64_t count = min(DEPTH, j->in.channels - in), is_last = in + count == j->in.channels;
    const int64_t next_in = is_last ? 0 : in + DEPTH, next_out = out + is_last * WIDTH;
    vec taps[VECTORS][DEPTH * TAPS], filters[VECTORS][DEPTH * SIDE];
    const real *later[VECTORS * DEPTH];
    for (int v = 0; v < VECTORS; v++)
        for (int c = 0; c < count; c += LANES) {
            load_filters(taps[v] + c * TAPS, j, in + c, out + v * LANES);
            for (int run = 0; run < LANES; run++)
                later[v * DEPTH + c + run] =
                    (const real *)j->conv->weight +
                    run_of_filters(j, next_in + c, next_out + v * LANES, run);
        }
    for (int64_t row = 0, fetched = 0; row < SIDE; row++) {
        for (int v = 0; v < VECTORS; v++) spread_filter_row(filters[v], taps[v], count, row);
        for (int64_t tile = 0; tile < b->tiles; tile += TILE_GROUP)
            for (int column = 0; column < SIDE; column += PLANE_GROUP, fetched += LINE) {
                const int64_t plane = row * SIDE + column;
                multiply_group(sums + (tile * PLANES + plane) * VECTORS,
                               channel_in(b->in, tile, in, CHUNK) + plane * CHUNK,
                               (vec *)filters + column, count, later, fetched);
            }
    }
}

static void compute_widths(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    const int64_t size = round_up(b->tiles, TILE_GROUP) * PLANES * WIDTH;
    const planes sums = {scratch(SOT_WORKSPACE, size), 0, WIDTH, PLANES * WIDTH};
    if (!sums.data) return set_failed(&b->job->failed);
    for (int64_t out = begin * WIDTH; out < end * WIDTH; out += WIDTH) {
        clear_run(sums.data, size);
        for (int64_t in = 0; in < b->job->in.channels; in += DEPTH)
            add_channels(b, (vec *)sums.data, in, out);
        collect_outputs(b, sums, out, WIDTH);
    }
}

static void compute_few_tiles(job *j) {
    const int64_t group = round_up(j->tiles, TILE_GROUP) * PLANES * CHUNK;
    const int64_t size = ceil_div(j->in.channels, CHUNK) * group;
    block b = {j, 0, j->tiles, {scratch(SOT_IMAGE, size), group, CHUNK, PLANES * CHUNK}};
    if (!b.in.data) return set_failed(&j->failed);
    if (j->tiles % TILE_GROUP) clear_run(b.in.data, size);
    sot_parallel(b.tiles, size / 2, spread_inputs, &b);
    sot_parallel(j->out.channels / WIDTH, fma_cycles(size * j->out.channels), compute_widths, &b);
}

static void compute(job *j) {
    const int64_t threads = sot_threads();
    if (j->tiles <= FEW_TILES && j->out.channels % WIDTH == 0) return compute_few_tiles(j);
    /* To transform the filters anew for a block costs about as much as four more tiles. */
    const int64_t largest = keeps_filters(j) ? 12 : j->in.channels <= 64 ? 36 : 72;
    int64_t blocks = ceil_div(j->tiles, largest);
    if (blocks > 1) blocks = round_up(blocks, threads);
    j->block_size = round_up(ceil_div(j->tiles, blocks), 2);
    sot_parallel(ceil_div(j->tiles, j->block_size), SOT_PARALLEL_CYCLES, compute_blocks, j);
}

#else

static void spread_gradients(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    const view y = b->job->out;
    const int64_t plane = b->out.plane;
    for (int64_t tile = begin; tile < end; tile++) {
        int64_t offsets[TILE * TILE];
        locate(offsets, &y, corner_of(b->job, &y, b->first + tile), TILE);
        for (int64_t first = 0; first < y.channels; first += PANEL) {
            const real *pixels[TILE * TILE];
            point_at(pixels, offsets, TILE * TILE, y.data + first);
            real *to = channel_in(b->out, tile, first, PANEL);
            for (int64_t c = 0, count = min(PANEL, y.channels - first); c < count; c += LANES)
                SPREAD(spread_gradient, TILE, load(pixels[i * TILE + j] + c), to + c, plane);
        }
    }
}

/* From planes of [in][PANEL] to the weight's gradient, to which later blocks add. Every tap's error
 * follows from the size of the planes, so no tap may be far smaller than they are. */
static void collect_filters(const block *b, planes sums, int64_t in, int64_t count, int64_t out,
                            int64_t width) {
    const int64_t stride = b->job->in.channels * TAPS;
    vec of_planes = splat(0), of_taps[TAPS] = {0};
    for (int64_t o = 0; o < width; o += LANES)
        for (int64_t c = 0; c < count; c += LANES) {
            real *to = (real *)b->job->conv->weight + (out + o) * stride + (in + c) * TAPS;
            vec taps[LANES][3][3];
            for (int lane = 0; lane < LANES; lane++) {
                COLLECT(collect_filter, 3, taps[lane], sums.data + (c + lane) * PANEL + o,
                        sums.plane);
                EACH(t, TAPS) of_taps[t] += absolute(taps[lane][t / 3][t % 3]);
                const real *planes = sums.data + (c + lane) * PANEL + o;
                vec size = splat(0);
                EACH(i, PLANES) size += absolute(load(planes + i * sums.plane));
                of_planes += size;
            }
            for (int t = 0; t < TAPS; t++, to += LANES) {
                vec rows[LANES];
                EACH(i, LANES) rows[i] = ((vec *)taps)[t * LANES + i];
                transpose(rows);
                if (b->first) EACH(i, LANES) rows[i] += load(to + i * stride);
                EACH(i, LANES) store(to + i * stride, rows[i]);
            }
        }
    vec largest = of_planes / PLANES, probe = of_planes * 0;
    FOLD(largest, SOT_ADD);
    EACH(t, TAPS) {
        FOLD(of_taps[t], SOT_ADD);
        largest = VEC(max)(largest, of_taps[t]), probe += of_taps[t] * 0;
    }
    EACH(t, TAPS) if (vi_any((vi) ~(of_taps[t] + probe >= largest * LEAST_SHARE))) doubt(b->job, 0);
}

static void compute_filter_blocks(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    job *j = b->job;
    const planes sums = allocate_planes(SOT_FILTERS, CHUNK, PANEL, PANEL);
    if (!sums.data) return set_failed(&j->failed);
    for (int64_t task = begin, chunks = ceil_div(j->in.channels, CHUNK); task < end; task++) {
        const int64_t in = task % chunks * CHUNK, out = task / chunks * PANEL;
        sot_product p = {.m = min(CHUNK, j->in.channels - in),
                         .n = min(PANEL, j->out.channels - out),
                         .k = b->tiles,
                         .a = {.row = 1, .column = CHUNK},
                         .b = {.row = PANEL, .column = 1},
                         .c = {.row = PANEL, .column = 1}};
        for (int plane = 0; plane < PLANES; plane++) {
            p.a.data = channel_in(b->in, 0, in, CHUNK) + plane * b->in.plane;
            p.b.data = channel_in(b->out, 0, out, PANEL) + plane * b->out.plane;
            p.c.data = sums.data + plane * sums.plane;
            KERNEL(tile)(&p);
        }
        collect_filters(b, sums, in, p.m, out, p.n);
    }
}

static void compute(job *j) {
    const int64_t in = j->in.channels, out = j->out.channels;
    const int64_t block_size = even_piece(j->tiles, 72, 1);
    for (int64_t first = 0; first < j->tiles && !j->failed; first += block_size) {
        block b = {j, first, min(block_size, j->tiles - first)};
        b.in = allocate_planes(SOT_IMAGE, b.tiles, in, CHUNK);
        b.out = allocate_planes(SOT_WORKSPACE, b.tiles, out, PANEL);
        if (!b.in.data || !b.out.data) return set_failed(&j->failed);
        sot_parallel(b.tiles, PLANES * b.tiles * in / 2, spread_inputs, &b);
        sot_parallel(b.tiles, PLANES * b.tiles * out / 2, spread_gradients, &b);
        sot_parallel(ceil_div(in, CHUNK) * ceil_div(out, PANEL),
                     fma_cycles(PLANES * b.tiles * in * out), compute_filter_blocks, &b);
    }
}

#endif

#if defined(SOT_FORWARD)
#define DIRECT KERNEL(conv_forward)
#elif defined(SOT_INPUT_GRAD)
#define DIRECT KERNEL(conv_input_grad)
#else
#define DIRECT KERNEL(conv_weight_grad)
#endif

SOT_EXPORT int sot_entry(const sot_conv *c) {
    job j = job_of(c);
    if (j.in.channels % LANES || j.out.channels % LANES || !gains(&j, j.tiles + 5)) return DIRECT(c);
    return compute_checked(&j, compute, DIRECT);
}
