/* Rounds activations to the format that the variant's weights are multiplied with.
 *
 *   Weights     Activations                                         Needs
 *   bfloat16    bfloat16, two to a word; or else they stay float32  SOT_BFLOAT16_DOTS
 *   bytes       Unsigned 8-bit codes, four to a word                Nothing
 *
 * The codes' grid spans the values at hand, and zero, which is exact. So nothing saturates. NaN or
 * infinity among those values makes the grid NaN, and with it every sum that they enter.
 */
#ifndef SOT_ROUNDING_H
#define SOT_ROUNDING_H

#include "gemm/packed.h"

enum { PER_WORD = BLOCK / BLOCK_WORDS };

/* Whether the product multiplies whole words of rounded activations. */
SOT_INLINE int multiplies_words(enum sot_rounding rounding) {
    return PER_WORD == 4 || (PER_WORD == 2 && rounding && has_extension(SOT_BFLOAT16_DOTS));
}

/* Rounding writes whole vectors, and so up to this many words too many. */
enum { SPARE_WORDS = VF };

SOT_INLINE void round_to_bfloat16(int32_t *out, const float *x, int64_t count) {
    for (; count >= 2 * VF; count -= 2 * VF, x += 2 * VF, out += VF)
        vi_store(out, vi_from_bfloat16_of(load(x), load(x + VF)));
    if (!count) return;
    const vf second = count > VF ? vf_load_n(x + VF, count - VF) : splat(0);
    vi_store(out, vi_from_bfloat16_of(load_upto(x, count), second));
}

/* Each lane's extremes, as the bits of their magnitudes: in that order NaN is the largest. */
typedef struct {
    vi above, below;
} extent;

/* Runs `statement` on each `value`, a vector of x times the factors, which starts at i. */
#define EACH_VALUE(x, factors, count, statement)                                         \
    do {                                                                                 \
        int64_t i = 0;                                                                   \
        vf value;                                                                        \
        if (factors)                                                                     \
            _Pragma("GCC unroll 2") for (; i + VF <= (count); i += VF)                   \
                value = load(x + i) * load(factors + i), statement;                      \
        else                                                                             \
            _Pragma("GCC unroll 2") for (; i + VF <= (count); i += VF)                   \
                value = load(x + i), statement;                                          \
        if (i == (count)) break;                                                         \
        value = vf_load_n(x + i, (count) - i);                                           \
        if (factors) value *= vf_load_n(factors + i, (count) - i);                       \
        statement;                                                                       \
    } while (0)

SOT_INLINE extent extent_of(const float *x, const float *factors, int64_t count) {
    vi above = {0};
    vu below = (vu)vi_splat(INT32_MIN);
    EACH_VALUE(x, factors, count,
               (above = vi_max(above, (vi)value), below = vu_max(below, (vu)value)));
    return (extent){above, (vi)below & INT32_MAX};
}

/* For each lane: a code is the low byte of value * inverse + zero. */
typedef struct {
    vf scale, offset, inverse, zero;
} grids;

SOT_INLINE grids grids_spanning(extent e) {
    /* One step is lost to putting zero on the grid. */
    const float steps = SOT_LARGEST_CODE(has_extension(SOT_INTEGER_DOTS)) - 1;
    const vf range = vf_max(splat(SMALLEST_RANGE), (vf)e.above + (vf)e.below);
    const vf inverse = steps / range, scale = range / steps + range * 0;
    const vf zero = vf_ceil((vf)e.below * inverse - 0x1p-10f);
    return (grids){scale, (SOT_CODE_BIAS - zero) * scale, inverse, zero + SOT_ROUNDER};
}

SOT_INLINE void round_to_bytes(int32_t *out, const float *x, const float *factors, int64_t count,
                               float inverse, float zero) {
    EACH_VALUE(x, factors, count,
               vi_store_bytes(out + i / 4, (vi)fmadd(value, splat(inverse), splat(zero))));
}

#endif
