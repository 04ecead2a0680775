/* A convolution of one group, or either of its gradients, as products in bfloat16.
 *
 * The forward pass packs the filters, and leaves the rest to packed_conv.c. The gradients take a
 * few rows of y at a time, whose patches of x, [pixel][tap][channel], stay in the cache. x is
 * channels-last, and has an even number of channels.
 */
#include "gemm/pairs.h"

enum { PATCH_FLOATS = 64 << 10, FEWEST_PIXELS = 192 };

/* Some rows of y, counted through all its images. */
typedef struct {
    const sot_conv *conv;
    float *patches, *filters;
    int64_t first, rows;
} chunk;

SOT_INLINE int64_t taps_in(const sot_conv *c) { return c->h.size * c->w.size; }

/* Between [filter][channel][tap] and [filter][tap][channel]. */
static void rearrange_filters(void *context, int64_t begin, int64_t end) {
    const chunk *part = context;
    const int64_t taps = taps_in(part->conv), channels = part->conv->in_channels;
    for (int64_t filter = begin; filter < end; filter++)
        for (int64_t channel = 0; channel < channels; channel += VF)
            for (int64_t tap = 0; tap < taps; tap += VF) {
                float *given = (float *)part->conv->weight + (filter * channels + channel) * taps + tap;
                float *ours = part->filters + (filter * taps + tap) * channels + channel;
                const int64_t lanes = min(channels - channel, VF), count = min(taps - tap, VF);
                vf square[VF];
#define EACH_LANE SOT_UNROLL for (int i = 0; i < VF; i++)
#ifdef SOT_WEIGHT_GRAD
                EACH_LANE square[i] = load_lanes(ours + min(i, count - 1) * channels, lanes);
                transpose(square);
                EACH_LANE if (i < lanes) store_lanes(given + i * taps, square[i], count);
#else
                EACH_LANE square[i] = load_lanes(given + min(i, lanes - 1) * taps, count);
                transpose(square);
                EACH_LANE if (i < count) store_lanes(ours + i * channels, square[i], lanes);
#endif
            }
}

#ifdef SOT_FORWARD

typedef struct {
    const sot_conv *conv;
    int32_t *packed;
    int failed;
} packing;

static void pack_filters(void *context, int64_t begin, int64_t end) {
    packing *job = context;
    const int64_t depth = taps_in(job->conv) * job->conv->in_channels;
    sot_conv group = *job->conv;
    chunk part = {&group, NULL, scratch(SOT_WORKSPACE, GROUP * depth)};
    if (!part.filters) return set_failed(&job->failed);
    for (int64_t first = begin * GROUP; first < end * GROUP; first += GROUP) {
        const int64_t count = min(GROUP, group.out_channels - first);
        group.weight = (float *)job->conv->weight + first * depth;
        rearrange_filters(&part, 0, count);
        pack_pairs(job->packed + first * words_in(depth), (sot_matrix){part.filters, 1, depth}, depth, count, 0, 1);
    }
}

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t depth = taps_in(c) * c->in_channels, groups = ceil_div(c->out_channels, GROUP);
    packing job = {c, (int32_t *)scratch(SOT_FILTERS, groups * GROUP * words_in(depth))};
    if (!job.packed) return 1;
    sot_parallel(groups, c->out_channels * depth / 2, pack_filters, &job);
    sot_conv packed = *c;
    packed.weight = job.packed, packed.rounding = SOT_MAY_ROUND;
    return job.failed || sot_packed_conv_bfloat16(&packed);
}

#else

/* Runs `statement` for each `pixel` of x that a row of y reads, and its `place` among the patches.
 * The pixel is NULL in the padding. */
#define EACH_TAP(c, row, statement)                                                             \
    for (int64_t column = 0; column < c->w.out; column++)                                       \
        for (int64_t i = 0; i < c->h.size; i++) {                                               \
            const uint64_t down = row % c->h.out * c->h.stride - c->h.padding + i * c->h.dilation; \
            float *line = (float *)c->x + row / c->h.out * c->x_stride.image + down * c->x_stride.row; \
            for (int64_t j = 0; j < c->w.size; j++, place += c->in_channels) {                  \
                const uint64_t across = column * c->w.stride - c->w.padding + j * c->w.dilation; \
                const int is_inside = down < (uint64_t)c->h.in && across < (uint64_t)c->w.in;   \
                float *pixel = is_inside ? line + across * c->x_stride.column : NULL;           \
                statement;                                                                      \
            }                                                                                   \
        }

SOT_INLINE float *patches_of(const chunk *part, int64_t row) {
    const sot_conv *c = part->conv;
    return part->patches + (row - part->first) * c->w.out * taps_in(c) * c->in_channels;
}

static int multiply(sot_product p) { return sot_narrow_bfloat16(&(sot_gemm){p}); }

#ifdef SOT_INPUT_GRAD

/* Patches overlap, so threads take whole images. The first row of one clears it, and the last
 * applies the epilogue. */
static void fold_images(void *context, int64_t begin, int64_t end) {
    const chunk *part = context;
    const sot_conv *c = part->conv;
    const int64_t channels = c->in_channels, size = c->h.in * c->w.in * channels, height = c->h.out;
    const int64_t first_image = part->first / height;
    const int64_t last = min((first_image + end) * height, part->first + part->rows);
    const sot_epilogue *e = &c->epilogue;
    const int has_epilogue = e->bias || e->scale || e->shift || e->addend || e->activation;
    for (int64_t row = max((first_image + begin) * height, part->first); row < last; row++) {
        const int64_t start = row / height * size;
        float *x = c->x, *place = patches_of(part, row);
        if (row % height == 0) clear_run(x + start, size);
        EACH_TAP(c, row, if (pixel) add_run(pixel, place, channels))
        if (row % height < height - 1 || !has_epilogue) continue;
        for (int64_t at = start; at < start + size; at += channels)
            for (int64_t k = 0, left = channels; left > 0; k += VF, left -= VF)
                store_upto(x + at + k, apply_epilogue(e, load_upto(x + at + k, left), k, at + k, left), left);
    }
}

static int compute(chunk *part, int64_t pixels, int64_t depth, sot_matrix y) {
    const sot_conv *c = part->conv;
    const sot_matrix filters = {part->filters, depth, 1}, patches = {part->patches, depth, 1};
    if (multiply((sot_product){pixels, depth, c->out_channels, y, filters, patches})) return 1;
    const int64_t images = (part->first + part->rows - 1) / c->h.out - part->first / c->h.out + 1;
    sot_parallel(images, pixels * depth / 4, fold_images, part);
    return 0;
}

#else

static void unfold_rows(void *context, int64_t begin, int64_t end) {
    const chunk *part = context;
    const sot_conv *c = part->conv;
    for (int64_t row = part->first + begin; row < part->first + end; row++) {
        float *place = patches_of(part, row);
        EACH_TAP(c, row, pixel ? copy_run(place, pixel, c->in_channels) : clear_run(place, c->in_channels))
    }
}

static int compute(chunk *part, int64_t pixels, int64_t depth, sot_matrix y) {
    const sot_conv *c = part->conv;
    const sot_matrix patches = {part->patches, depth, 1};
    sot_parallel(part->rows, pixels * depth / 4, unfold_rows, part);
    const sot_matrix transposed = {y.data, 1, y.row}, sums = {part->filters, depth, 1};
    return multiply((sot_product){c->out_channels, depth, pixels, transposed, patches, sums,
                                  .accumulates = part->first > 0});
}

#endif

SOT_EXPORT int sot_entry(const sot_conv *c) {
    const int64_t depth = taps_in(c) * c->in_channels, rows = c->batch * c->h.out, width = c->w.out;
    if (!rows || !width) return 0;
    const int64_t pixels = max(PATCH_FLOATS / depth, FEWEST_PIXELS) * sot_threads();
    const int64_t height = even_piece(rows, max(pixels / width, 1), 1), size = c->out_channels * depth;
    chunk part = {c, scratch(SOT_IMAGE, height * width * depth), scratch(SOT_FILTERS, size)};
    if (!part.patches || !part.filters) return 1;
#ifdef SOT_INPUT_GRAD
    sot_parallel(c->out_channels, size / 2, rearrange_filters, &part);
#endif
    for (; part.first < rows; part.first += height) {
        part.rows = min(height, rows - part.first);
        const sot_matrix y = {(float *)c->y + part.first * width * c->out_channels, c->out_channels, 1};
        if (compute(&part, part.rows * width, depth, y)) return 1;
    }
#ifdef SOT_WEIGHT_GRAD
    sot_parallel(c->out_channels, size / 2, rearrange_filters, &part);
#endif
    return 0;
}

#endif
