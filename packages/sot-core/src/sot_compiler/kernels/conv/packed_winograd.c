/* winograd.c's forward pass, for filters that were transformed and packed once: a matrix
 * [channel][filter] for each plane. Shapes that would not gain, and results that are in doubt,
 * go to packed_conv.c.
 */
#include "conv/winograd_tiles.h"
#include "gemm/packed.h"

/* A pass over all the filters should serve enough tiles that it does not wait for memory. */
enum { FEW_TILES = 11, SOME_TILES = 18, MANY_TILES = 36 };
enum { SHARED_FILTERS = 64 };

static planes allocate_rows(enum sot_slot slot, int64_t tiles, int64_t channels) {
    /* Rows a multiple of 1024 bytes apart would all fall in the same few sets of the cache. */
    const int64_t row = round_up(channels, LINE) + (channels % (16 * LINE) ? 0 : LINE);
    const int64_t plane = plane_size(tiles * row);
    return (planes){scratch(slot, PLANES * plane), CHUNK, plane, row};
}

/* Over the planes, and in each over panels of filters. */
static void multiply_planes(void *context, int64_t begin, int64_t end) {
    const block *b = context;
    const job *j = b->job;
    const int64_t filters = j->out.channels, panels = ceil_div(filters, SHARED_FILTERS);
    sot_product p = {b->tiles, .k = j->in.channels, .a.row = b->in.tile, .c.row = b->out.tile};
    for (int64_t next; begin < end; begin = next) {
        const int64_t plane = begin / panels, left = begin % panels * SHARED_FILTERS;
        next = min(end, (plane + 1) * panels);
        p.n = min((next - begin) * SHARED_FILTERS, filters - left);
        p.a.data = b->in.data + plane * b->in.plane;
        p.b.data = (real *)j->conv->transformed + (plane * round_up(filters, GROUP) + left) * p.k;
        p.c.data = b->out.data + plane * b->out.plane + left;
        KERNEL(packed)(&p);
    }
}

static void collect_tiles(void *context, int64_t begin, int64_t end) {
    block part = *(const block *)context;
    part.first += begin, part.tiles = end - begin, part.out.data += begin * part.out.tile;
    collect_outputs(&part, part.out, 0, part.job->out.channels);
}

/* The loops inside run in parallel only if this one does not. */
static void compute_blocks(void *context, int64_t begin, int64_t end) {
    job *j = context;
    for (int64_t index = begin; index < end; index++) {
        const int64_t first = index * j->block_size;
        block b = {j, first, min(j->block_size, j->tiles - first)};
        b.in = allocate_rows(SOT_IMAGE, b.tiles, j->in.channels);
        b.out = allocate_rows(SOT_WORKSPACE, b.tiles, j->out.channels);
        if (!b.in.data || !b.out.data) return set_failed(&j->failed);
        const int64_t size = PLANES * b.tiles;
        sot_parallel(b.tiles, size * j->in.channels / 2, spread_inputs, &b);
        sot_parallel(PLANES * ceil_div(j->out.channels, SHARED_FILTERS),
                     fma_cycles(size * j->in.channels * j->out.channels), multiply_planes, &b);
        sot_parallel(b.tiles, size * j->out.channels / 2, collect_tiles, &b);
    }
}

static void compute(job *j) {
    const int64_t filters = round_up(j->in.channels, GROUP) * round_up(j->out.channels, GROUP);
    const int64_t largest = filters <= 64 * 64 ? SOME_TILES : MANY_TILES;
    int64_t blocks = max((j->tiles + largest / 2) / largest, 1);
    const int64_t threads = sot_threads();
    /* Blocks that are too few to go round the threads make one, whose own loops are shared. */
    blocks = blocks >= threads ? round_up(blocks, threads) : 1;
    j->block_size = ceil_div(j->tiles, blocks);
    if (blocks > 4 * threads || threads <= 2) j->block_size = round_up(j->block_size, TILE_ROWS);
    sot_parallel(ceil_div(j->tiles, j->block_size), SOT_PARALLEL_CYCLES, compute_blocks, j);
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    job j = job_of(c);
    if (!gains(&j, max(j.tiles, FEW_TILES))) return KERNEL(packed_conv)(c);
    return compute_checked(&j, compute, KERNEL(packed_conv));
}
