/* The products of conv.c for groups that are too narrow to fill a vector, several side by side.
 *
 * A group has the same power of two of channels in and out, so lane i of an input meets lane
 * i ^ turn of an output, for each turn below that size. Each turn has filters and sums of its own,
 * and lanes change places only once a sum is complete. No lane ever meets another group's.
 */
#include "real.h"

enum { TURNS = TILE_VECTORS }; /* That a tile takes at a time. */

#define EACH_TURN SOT_UNROLL for (int j = 0; j < TURNS; j++)

SOT_INLINE vec turned(vec v, int64_t turn) {
    if (turn & 1) v = SHUFFLE(v, v, SOT_LANE_XOR, 1);
    if (LANES > 2 && turn & 2) v = SHUFFLE(v, v, SOT_LANE_XOR, 2 % LANES);
    if (LANES > 4 && turn & 4) v = SHUFFLE(v, v, SOT_LANE_XOR, 4 % LANES);
    if (LANES > 8 && turn & 8) v = SHUFFLE(v, v, SOT_LANE_XOR, 8 % LANES);
    return v;
}

typedef struct {
    const sot_groups *groups;
    int64_t size, channels, taps; /* The size is one group's channels. */
    vec *filters;                 /* Or their gradients. */
} job;

/* The filters of the vector at `channel`, for TURNS turns from `turn`, as [tap][TURNS]. */
SOT_INLINE vec *filters_at(const job *job, int64_t channel, int64_t turn) {
    return job->filters + (channel / LANES * round_up(job->size, TURNS) + turn) * job->taps;
}

static int allocate_filters(job *job) {
    const int64_t count = round_up(job->channels, LANES) * round_up(job->size, TURNS) * job->taps;
    if (!(job->filters = (vec *)scratch(SOT_PACKED_B, count))) return 1;
    clear_run((real *)job->filters, count);
    return 0;
}

/* The lane that joins `channel` to `channel ^ turn` at tap 0. Taps are TURNS vectors apart. */
SOT_INLINE real *lane_of(const job *job, int64_t channel, int64_t turn) {
    return (real *)(filters_at(job, channel, turn - turn % TURNS) + turn % TURNS) + channel % LANES;
}

#ifndef SOT_WEIGHT_GRAD

#define EACH_PIXEL SOT_UNROLL for (int i = 0; i < TILE_ROWS; i++)

/* The rows of b are [channel][tap]. */
static void pack_filters(const job *job) {
    const sot_matrix b = job->groups->product.b;
    for (int64_t channel = 0; channel < job->channels; channel++) {
        const real *group = (real *)b.data + channel / job->size * job->groups->b;
        const int64_t in = channel % job->size;
        for (int64_t turn = 0; turn < job->size; turn++) {
            const real *from = group + (in ^ turn) * b.column;
            real *to = lane_of(job, channel, turn);
            for (int64_t tap = 0, row = in * job->taps; tap < job->taps; tap++, row++)
                to[tap * TURNS * LANES] = from[b.rows ? b.rows[row] : row * b.row];
        }
    }
}

/* Pixels that the tile has to spare repeat the last one. */
SOT_INLINE void convolve_tile(const job *job, const real *const *pixels, int64_t top,
                              int64_t channel, const int64_t lanes) {
    const sot_product *p = &job->groups->product;
    vec totals[TILE_ROWS] = {0};
    for (int64_t turn = 0; turn < job->size; turn += TURNS) {
        const vec *filters = filters_at(job, channel, turn);
        vec sums[TILE_ROWS][TURNS] = {0};
        for (int64_t tap = 0; tap < job->taps; tap++, filters += TURNS) {
            const int64_t at = p->a.columns[tap] + channel;
            EACH_PIXEL {
                const vec x = in_register(load_upto(pixels[i] + at, lanes));
                EACH_TURN sums[i][j] = fmadd(x, filters[j], sums[i][j]);
            }
        }
        EACH_PIXEL {
            vec sum = sums[i][0];
            EACH_TURN if (j && j < job->size) sum += turned(sums[i][j], j);
            totals[i] += turned(sum, turn & -TURNS);
        }
    }
    for (int64_t i = 0; i < min(p->m - top, TILE_ROWS); i++) {
        const int64_t offset = (p->c.rows ? p->c.rows[top + i] : (top + i) * p->c.row) + channel;
        store_upto((real *)p->c.data + offset,
                   apply_epilogue(&p->epilogue, totals[i], channel, offset, lanes), lanes);
    }
}

static void convolve_strips(void *context, int64_t begin, int64_t end) {
    const job *job = context;
    const sot_product *p = &job->groups->product;
    for (int64_t top = begin * TILE_ROWS; top < end * TILE_ROWS; top += TILE_ROWS) {
        const real *pixels[TILE_ROWS];
        EACH_PIXEL pixels[i] = (real *)p->a.data + p->a.rows[min(top + i, p->m - 1)];
        int64_t channel = 0;
        for (; channel + LANES <= job->channels; channel += LANES)
            convolve_tile(job, pixels, top, channel, LANES);
        if (channel < job->channels)
            convolve_tile(job, pixels, top, channel, job->channels % LANES);
    }
}

SOT_EXPORT int sot_entry(const sot_groups *g) {
    const sot_product *p = &g->product;
    job job = {g, p->n, g->count * p->n, p->k / p->n};
    if (allocate_filters(&job)) return 1;
    pack_filters(&job);
    sot_parallel(ceil_div(p->m, TILE_ROWS), fma_cycles(p->m * job.channels * p->k),
                 convolve_strips, &job);
    return 0;
}

#else

enum { TAPS = 5, PIXELS = 128 }; /* At a time. Two tiles nearly fit a 3x3 filter, and five a 5x5. */

#define EACH_TAP SOT_UNROLL for (int i = 0; i < TAPS; i++)

/* The rows of a are [tap][channel]. Taps that the tile has to spare repeat the last one. */
SOT_INLINE void correlate_tile(const job *job, int64_t first_pixel, int64_t channel, int64_t turn,
                               int64_t tap, const int64_t lanes) {
    const sot_product *p = &job->groups->product;
    const real *taps[TAPS], *gradient = (real *)p->b.data + first_pixel * p->b.row + channel;
    EACH_TAP taps[i] =
        (real *)p->a.data + p->a.rows[min(tap + i, job->taps - 1) * job->size] + channel;
    vec sums[TAPS][TURNS] = {0};
    const int64_t *pixel = p->a.columns + first_pixel;
    for (int64_t left = min(PIXELS, p->k - first_pixel); left; left--, pixel++) {
        const vec dy = turned(load_upto(gradient, lanes), turn & -TURNS);
        gradient += p->b.row;
        EACH_TAP {
            const vec x = in_register(load_upto(taps[i] + *pixel, lanes));
            EACH_TURN sums[i][j] = fmadd(x, turned(dy, j), sums[i][j]);
        }
    }
    vec *filters = filters_at(job, channel, turn) + tap * TURNS;
    EACH_TAP if (tap + i < job->taps) EACH_TURN filters[i * TURNS + j] += sums[i][j];
}

static void unpack_filters(const job *job, int64_t begin, int64_t end) {
    const sot_matrix c = job->groups->product.c;
    for (int64_t channel = begin; channel < end; channel++) {
        const int64_t *rows = c.rows + channel % job->size;
        for (int64_t turn = 0; turn < job->size; turn++) {
            const real *from = lane_of(job, channel, turn);
            real *to = (real *)c.data + (channel ^ turn);
            for (int64_t tap = 0; tap < job->taps; tap++)
                to[rows[tap * job->size]] = from[tap * TURNS * LANES];
        }
    }
}

static void correlate_vectors(void *context, int64_t begin, int64_t end) {
    const job *job = context;
    begin *= LANES, end = min(end * LANES, job->channels);
    for (int64_t pixel = 0; pixel < job->groups->product.k; pixel += PIXELS)
        for (int64_t channel = begin; channel < end; channel += LANES)
            for (int64_t turn = 0; turn < job->size; turn += TURNS)
                for (int64_t tap = 0; tap < job->taps; tap += TAPS) {
                    if (channel + LANES <= end)
                        correlate_tile(job, pixel, channel, turn, tap, LANES);
                    else
                        correlate_tile(job, pixel, channel, turn, tap, end % LANES);
                }
    unpack_filters(job, begin, end);
}

SOT_EXPORT int sot_entry(const sot_groups *g) {
    const sot_product *p = &g->product;
    job job = {g, p->n, g->count * p->n, p->m / p->n};
    if (allocate_filters(&job)) return 1;
    sot_parallel(ceil_div(job.channels, LANES), fma_cycles(p->m * job.channels * p->k),
                 correlate_vectors, &job);
    return 0;
}

#endif
