/* A product with bytes, of rows that are much alike: (a - centre) @ b + centre @ b.
 *
 * A depthwise convolution leaves each channel far from zero, beside how little it varies. Those
 * levels would take up the grid, and would multiply the error of the weights. So they are taken
 * out, and their one row is multiplied by wider weights. Any centre gives the right sums.
 */
#include "real.h"

enum { SAMPLES = 16 };

SOT_EXPORT int sot_entry(const sot_product *given) {
    sot_product p = *given;
    if (!p.m) return 0;
    float *centre = scratch(SOT_CENTRES, 2 * p.k + p.n), *offsets = centre + p.k;
    if (!centre) return 1;
    clear_run(centre, p.k);
    const int64_t samples = min(p.m, SAMPLES);
    for (int64_t i = 0; i < samples; i++) {
        const int64_t row = (2 * i + 1) * p.m / (2 * samples);
        add_run(centre, (float *)p.a.data + (p.a.rows ? p.a.rows[row] : row * p.a.row), p.k);
    }
    for (int64_t j = 0, left = p.k; left > 0; j += VF, left -= VF) {
        vf mean = load_upto(centre + j, left) / (float)samples;
        mean = vf_select(mean * 0 == 0, mean, splat(0)); /* NaN is to spoil only its own row. */
        store_upto(centre + j, mean, left);
        store_upto(offsets + j, -mean * load_upto(p.factors + j, left), left);
    }
    const sot_product levels = {1, p.n, p.k, {centre, p.k, 1}, {(void *)p.wide},
                                {offsets + p.k, p.n, 1}, {p.epilogue.bias}};
    p.offsets = offsets, p.epilogue.bias = levels.c.data;
    return sot_packed_bfloat16(&levels) || sot_packed_bytes(&p);
}
