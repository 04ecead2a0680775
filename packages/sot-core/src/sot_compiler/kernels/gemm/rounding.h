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

/* Values that are rounded as x * factor + offset. Either of those may be missing. */
typedef struct {
    const float *x, *factors, *offsets;
    int64_t count;
    int is_narrow; /* Of x. */
} values;

SOT_INLINE vf values_at(values v, int64_t i, int64_t lanes) {
    const vf x = load_stored(v.x, i, lanes, v.is_narrow);
    if (!v.factors) return x;
    const vf factors = load_upto(v.factors + i, lanes);
    return v.offsets ? fmadd(x, factors, load_upto(v.offsets + i, lanes)) : x * factors;
}

/* Runs `statement` on each `value`, which is the vector that starts at i. The tests for what is
 * missing stay outside the loop. */
#define EACH_VALUE(v, statement)                                            \
    do {                                                                    \
        uint64_t i = 0;                                                     \
        vf value;                                                           \
        if (v.factors && v.offsets) {                                       \
            EACH_WHOLE_VALUE(v, statement);                                 \
        } else if (v.factors) {                                             \
            _Pragma("GCC unroll 4") EACH_WHOLE_VALUE(v, statement);         \
        }                                                                   \
        for (; i < v.count; i += VF) value = values_at(v, i, v.count - i), statement; \
    } while (0)
#define EACH_WHOLE_VALUE(v, statement) \
    for (; i + VF <= v.count; i += VF) value = values_at(v, i, VF), statement

SOT_INLINE extent extent_of(values v) {
    vi above = {0};
    vu below = (vu)vi_splat(INT32_MIN);
    EACH_VALUE(v, (above = vi_max(above, (vi)value), below = vu_max(below, (vu)value)));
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

SOT_INLINE void round_to_bytes(int32_t *out, values v, float inverse, float zero) {
    EACH_VALUE(v, vi_store_bytes(out + i / 4, (vi)fmadd(value, splat(inverse), splat(zero))));
}

#endif
