/* Elementary functions on vectors of float32, within a few units in the last place.
 *
 * NaN, infinity, signed zero and subnormals give what libm gives. The coefficients are minimax fits
 * of the relative error on the interval named beside them.
 */
#ifndef SOT_VMATH_H
#define SOT_VMATH_H

#include "vector.h"

#define SOT_INFINITY __builtin_inff()

#define VF_MAP(function, v)                                                             \
    ({                                                                                  \
        vf lanes_ = (v);                                                                \
        for (int lane_ = 0; lane_ < VF; lane_++) lanes_[lane_] = function(lanes_[lane_]); \
        lanes_;                                                                         \
    })

/* One step of Horner's rule. */
SOT_INLINE vf vf_horner(vf p, vf x, float c) { return vf_fma(p, x, vf_splat(c)); }

/* ---- Rounding ---- */

/* Added to a float below 2^22, it leaves the nearest integer in the low bits of the sum. */
#define SOT_ROUNDER 0x1.8p23f

SOT_INLINE vf vf_rint(vf x) {
    vf size = vf_abs(x);
    return vf_select(size < 0x1p23f, vf_copysign((size + 0x1p23f) - 0x1p23f, x), x);
}

SOT_INLINE vf vf_floor(vf x) {
    vf nearest = vf_rint(x);
    return vf_select(nearest > x, nearest - 1.0f, nearest);
}

SOT_INLINE vf vf_ceil(vf x) { return -vf_floor(-x); }
SOT_INLINE vf vf_trunc(vf x) { return vf_copysign(vf_floor(vf_abs(x)), x); }
SOT_INLINE vf vf_round(vf x) { return vf_copysign(vf_floor(vf_abs(x) + 0x1.fffffep-2f), x); }
SOT_INLINE vf vf_rsqrt(vf x) { return 1.0f / vf_sqrt(x); }

/* ---- Exponentials ---- */

/* exp(r) - 1 for |r| <= ln(2) / 2. */
SOT_INLINE vf vf_expm1_near_zero(vf r) {
    vf p = vf_horner(vf_splat(0.0013882519f), r, 0.00836651959f);
    p = vf_horner(vf_horner(vf_horner(p, r, 0.0416672006f), r, 0.166665435f), r, 0.49999997f);
    return vf_fma(p, r * r, r);
}

/* Returns r and n such that x = n ln(2) + r. Only the low 9 bits of n are meaningful. */
SOT_INLINE vf vf_reduce_by_ln2(vf x, vu *n) {
    vf rounded = vf_horner(x, vf_splat(1.44269504f), SOT_ROUNDER), whole = rounded - SOT_ROUNDER;
    *n = (vu)rounded;
    return vf_fma(whole, vf_splat(2.12194440e-4f), vf_fma(whole, vf_splat(-0.693359375f), x));
}

SOT_INLINE vf vf_power_of_two(vu n) { return (vf)((n << 23) + (127u << 23)); }

/* (1 + t) 2^n, in two steps so that it may overflow or become subnormal. */
SOT_INLINE vf vf_scale_one_plus(vf t, vu n) {
    vf first = vf_power_of_two(n >> 1);
    return vf_fma(t, first, first) * vf_power_of_two(n - (n >> 1));
}

SOT_INLINE vf vf_exp(vf x) {
    /* Masked scores are common, and some processors take long over a product that underflows. */
    vi vanishes = x < -104.0f;
    vu n;
    vf r = vf_reduce_by_ln2(vf_min(vf_splat(89.0f), (vf)((vi)x & ~vanishes)), &n);
    return (vf)((vi)vf_scale_one_plus(vf_expm1_near_zero(r), n) & ~vanishes);
}

SOT_INLINE vf vf_exp2(vf x) {
    x = vf_max(vf_splat(-151.0f), vf_min(vf_splat(129.0f), x));
    vf rounded = x + SOT_ROUNDER, r = (x - (rounded - SOT_ROUNDER)) * 0.693147181f;
    return vf_scale_one_plus(vf_expm1_near_zero(r), (vu)rounded);
}

SOT_INLINE vf vf_expm1(vf x) {
    vu n;
    vf r = vf_reduce_by_ln2(vf_max(vf_splat(-20.0f), vf_min(vf_splat(89.0f), x)), &n);
    vf half = vf_power_of_two(n - 1); /* 2^n itself may overflow where the result does not. */
    vf result = vf_fma(vf_expm1_near_zero(r), half, half - 0.5f) * 2.0f;
    return vf_select(vf_abs(x) < 0x1p-25f, x, result);
}

SOT_INLINE vf vf_tanh(vf x) {
    vu n;
    vf r = vf_reduce_by_ln2(vf_min(vf_splat(20.0f), vf_abs(x + x)), &n);
    vf scale = vf_power_of_two(n), t = vf_fma(vf_expm1_near_zero(r), scale, scale - 1.0f);
    return vf_copysign(t / (t + 2.0f), x);
}

SOT_INLINE vf vf_sigmoid(vf x) {
    /* exp(-x) needs no care where it is too small to change 1 + exp(-x). */
    vu n;
    vf r = vf_reduce_by_ln2(vf_max(vf_splat(-20.0f), vf_min(vf_splat(89.0f), -x)), &n);
    vf half = vf_power_of_two(n - 1);
    return 1.0f / vf_horner(vf_fma(vf_expm1_near_zero(r), half, half), vf_splat(2.0f), 1.0f);
}

SOT_INLINE vf vf_erf(vf x) { /* On [0, 3.92], beyond which it rounds to 1. */
    vf size = vf_abs(x), z = size * size;
    vf p = vf_horner(vf_horner(vf_splat(2.05009383e-6f), z, 0.000284882582f), z, 0.00376560027f);
    p = vf_horner(vf_horner(vf_horner(p, z, 0.0527486727f), z, 0.190406039f), z, 1.12837911f);
    vf q = vf_horner(vf_horner(vf_splat(3.80917736e-5f), z, 0.0011625319f), z, 0.0149691841f);
    q = vf_horner(vf_horner(vf_horner(q, z, 0.114108942f), z, 0.502075732f), z, 1.0f);
    vf one = vf_splat(1.0f);
    return vf_copysign(vf_select(size > 3.92f, one, vf_min(one, size * p / q)), x);
}

/* ---- For values that are rounded to bfloat16 or less, before or after ---- */

/* 2^x to a relative 1e-4, for x within +-125. */
SOT_INLINE vf vf_rough_exp2(vf x) {
    const vf rounded = x + SOT_ROUNDER, f = x - (rounded - SOT_ROUNDER);
    const vf p = vf_horner(vf_horner(vf_horner(vf_splat(0.05500876f), f, 0.24221138f), f, 0.69328299f), f, 1.0f);
    return (vf)((vu)p + ((vu)rounded << 23));
}

SOT_INLINE vf vf_rough_silu(vf x) {
    const vf power = vf_min(vf_max(x * -1.44269504f, vf_splat(-125.0f)), vf_splat(125.0f));
    return x / (1.0f + vf_rough_exp2(power));
}

/* Off by less than 4e-4, or 1e-4 of the result. The polynomial reaches one half at 4. */
SOT_INLINE vf vf_rough_gelu(vf x) {
    x = vf_max(vf_splat(-4.0f), x);
    const vf near = vf_min(x, vf_splat(4.0f)), z = near * near;
    vf p = vf_horner(vf_horner(vf_splat(-1.55449398e-9f), z, 1.1914524e-7f), z, -4.01254073e-6f);
    p = vf_horner(vf_horner(vf_horner(p, z, 7.9213456e-5f), z, -0.00103577847f), z, 0.00961073774f);
    p = vf_horner(vf_horner(p, z, -0.0660691099f), z, 0.398782242f);
    return x * vf_horner(p, near, 0.5f);
}

/* ---- Logarithms ---- */

/* Returns m and e such that x = m 2^e and sqrt(1/2) <= m < sqrt(2), for finite x > 0. */
SOT_INLINE vf vf_split_exponent(vf x, vf *e) {
    vi subnormal = x < 0x1p-126f;
    vu bits = (vu)vf_select(subnormal, x * 0x1p23f, x);
    vi exponent = (vi)(bits - 0x3f3504f3u) >> 23;
    *e = vf_from_vi(exponent - (subnormal & 23));
    return (vf)(bits - ((vu)exponent << 23));
}

/* e * (of_two + rest_of_two) + ln(m) * of_e, given the logarithms of 2 and e in some base. */
SOT_INLINE vf vf_logarithm(vf x, float of_two, float rest_of_two, float of_e) {
    vf e, f = vf_split_exponent(x, &e) - 1.0f;
    vf p = vf_horner(vf_horner(vf_splat(-0.076345183f), f, 0.127616733f), f, -0.131602198f);
    p = vf_horner(vf_horner(vf_horner(p, f, 0.142017484f), f, -0.166233525f), f, 0.200012267f);
    p = vf_horner(vf_horner(vf_horner(p, f, -0.250008225f), f, 0.333333313f), f, -0.5f);
    vf result = vf_fma(e, vf_splat(rest_of_two), vf_fma(p, f * f, f) * of_e);
    result = vf_select(x < SOT_INFINITY, vf_fma(e, vf_splat(of_two), result), x);
    result = vf_select(x < 0.0f, vf_splat(__builtin_nanf("")), result);
    return vf_select(x == 0.0f, vf_splat(-SOT_INFINITY), result);
}

SOT_INLINE vf vf_log(vf x) { return vf_logarithm(x, 0.693359375f, -2.12194440e-4f, 1.0f); }
SOT_INLINE vf vf_log2(vf x) { return vf_logarithm(x, 1.0f, 0.0f, 1.44269504f); }
SOT_INLINE vf vf_log10(vf x) { return vf_logarithm(x, 0.30078125f, 2.48745664e-4f, 0.434294482f); }

SOT_INLINE vf vf_log1p(vf x) {
    vf sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
    vf result = vf_log(sum) + (vf)((vi)lost & (lost == lost));
    return vf_select(sum == 1.0f, x, result);
}

/* ---- Functions that need float64 on the way ---- */

typedef double vf_wide __attribute__((vector_size(2 * SOT_VECTOR_BYTES)));
#define VF_WIDEN(v) __builtin_convertvector(v, vf_wide)
#define VF_NARROW(v) __builtin_convertvector(v, vf)
#define SOT_RARE static __attribute__((noinline, cold, unused))

/* sin(x + shift * pi), for |x| <= 2^17. */
SOT_INLINE vf vf_shifted_sin(vf x, float shift) {
    vf rounded = vf_horner(x, vf_splat(0.318309886f), shift) + SOT_ROUNDER;
    vf_wide turns = VF_WIDEN((rounded - SOT_ROUNDER) - shift);
    vf r = VF_NARROW((VF_WIDEN(x) - turns * 0x1.921fb544p+1) - turns * 0x1.0b4611a626331p-33);
    vf z = r * r, p = vf_horner(vf_splat(2.59626972e-6f), z, -0.00019805404f); /* On [0, 1.62]. */
    p = vf_horner(vf_horner(p, z, 0.0083330106f), z, -0.166666567f);
    vf size = vf_min(vf_splat(1.0f), vf_abs(vf_fma(p * z, r, r)));
    return vf_copysign(size, (vf)((vu)r ^ ((vu)rounded << 31)));
}

SOT_RARE vf vf_sin_by_lane(vf x) { return VF_MAP(__builtin_sinf, x); }
SOT_RARE vf vf_cos_by_lane(vf x) { return VF_MAP(__builtin_cosf, x); }

SOT_INLINE vf vf_sin(vf x) {
    vi large = vf_abs(x) > 0x1p17f;
    vf result = vf_shifted_sin(x, 0.0f);
    return vi_any(large) ? vf_select(large, vf_sin_by_lane(x), result) : result;
}

SOT_INLINE vf vf_cos(vf x) {
    vi large = vf_abs(x) > 0x1p17f;
    vf result = vf_shifted_sin(x, 0.5f);
    return vi_any(large) ? vf_select(large, vf_cos_by_lane(x), result) : result;
}

SOT_RARE vf vf_pow_by_lane(vf x, vf y, vi lanes, vf result) {
    for (int i = 0; i < VF; i++)
        if (lanes[i]) result[i] = __builtin_powf(x[i], y[i]);
    return result;
}

static inline vf vf_pow(vf x, vf y) {
    vf size = vf_abs(x), e;
    vf_wide m = VF_WIDEN(vf_split_exponent(size, &e)), s = (m - 1.0) / (m + 1.0), z = s * s;
    vf_wide series = 1.0 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z * (1.0 / 9 + z / 11))));
    vf_wide exponent = VF_WIDEN(y) * (VF_WIDEN(e) + s * series * 2.8853900817779268 /* 2 / ln 2 */);
    vf rough = VF_NARROW(exponent), rounded = rough + SOT_ROUNDER;
    vf r = VF_NARROW((exponent - VF_WIDEN(rounded - SOT_ROUNDER)) * 0.6931471805599453);
    vf result = vf_scale_one_plus(vf_expm1_near_zero(r), (vu)rounded);

    vi whole = vf_rint(y) == y, odd = whole & (vf_rint(y * 0.5f) != y * 0.5f);
    vi zero = (x == 0.0f) & (y > 0.0f);
    result = (vf)(((vi)result & ~zero) | ((vi)x & odd & INT32_MIN));
    vi usual =
        ((x > 0.0f) | ((x < 0.0f) & whole)) & (size < SOT_INFINITY) & (vf_abs(rough) < 151.0f);
    vi rare = ~(usual | zero);
    return vi_any(rare) ? vf_pow_by_lane(x, y, rare, result) : result;
}

#endif
