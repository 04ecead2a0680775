/* A depthwise convolution and the pointwise one after it, a band at a time. The image between them
 * then never leaves the cache.
 */
#include "conv/bands.h"

enum { BAND_FLOATS = 32 << 10, FEWEST_PIXELS = 192 };

typedef struct {
    const sot_separable *pair;
    banding bands;
    int failed;
} job;

static void convolve_bands(void *context, int64_t begin, int64_t end) {
    job *j = context;
    const sot_separable *pair = j->pair;
    const sot_conv *whole = &pair->depthwise;
    for (int64_t index = begin; index < end; index++) {
        sot_conv band = band_number(whole, &j->bands, index);
        sot_product p = pair->pointwise;
        const int64_t offset = pixels_before(whole, &j->bands, index) * p.c.row;
        p.m = band.batch * band.h.out * band.w.out;
        p.c.data = (float *)p.c.data + offset, p.epilogue = epilogue_from(p.epilogue, 0, offset);
        sot_ahead next = input_after(&band);
        p.ahead = &next;
        p.a.data = band.y = scratch(SOT_IMAGE, p.m * p.a.row);
        if (!band.y || pair->convolve(&band) || pair->multiply(&p)) return set_failed(&j->failed);
    }
}

SOT_EXPORT int sot_entry(const sot_separable *pair) {
    const sot_product *p = &pair->pointwise;
    if (!p->m) return 0;
    job j = {pair, cut_into_bands(&pair->depthwise, max(BAND_FLOATS / p->k, FEWEST_PIXELS), 1)};
    j.bands = p->wide ? one_image_at_a_time(&pair->depthwise, j.bands)
                      : cut_for_threads(&pair->depthwise, j.bands, 4 * TILE_ROWS);
    run_bands(&j.bands, fma_cycles(p->m * p->k * (p->n + 32)), convolve_bands, &j);
    return j.failed;
}
