/* Vectors of the widest width that the target has, and what C's operators lack for them.
 *
 * A header in arch/ defines SOT_VECTOR_BYTES, SOT_REGISTERS and the few operations that need an
 * instruction named. arch/generic.h says what each does. All else is built on those, here.
 */
#ifndef SOT_VECTOR_H
#define SOT_VECTOR_H

#if defined(SOT_VECTOR_BYTES) /* Tests choose a width, to run any tile's shape on any processor. */
#include "arch/generic.h"
#elif defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#include "arch/avx512.h"
#elif defined(__AVX2__) && defined(__FMA__)
#include "arch/avx2.h"
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include "arch/neon.h"
#else
#include "arch/generic.h"
#endif

SOT_INLINE vf vf_from_vi(vi v) { return __builtin_convertvector(v, vf); }

/* Leaves `combine` of all lanes in every lane of v. */
#define SOT_FOLD(v, W, combine)                                        \
    if (W > 8) v = combine(v, W##_SHUFFLE(v, v, SOT_LANE_XOR, 8 % W)); \
    if (W > 4) v = combine(v, W##_SHUFFLE(v, v, SOT_LANE_XOR, 4 % W)); \
    if (W > 2) v = combine(v, W##_SHUFFLE(v, v, SOT_LANE_XOR, 2 % W)); \
    v = combine(v, W##_SHUFFLE(v, v, SOT_LANE_XOR, 1))
#define SOT_ADD(a, b) ((a) + (b))

#define SOT_DEFINE_BASICS(T, Scalar, Mask, LANES)                                              \
    typedef T T##_unaligned __attribute__((aligned(1), may_alias));                            \
    SOT_INLINE T T##_load(const void *p) { return *(const T##_unaligned *)p; }                 \
    SOT_INLINE void T##_store(void *p, T v) { *(T##_unaligned *)p = v; }                       \
    SOT_INLINE T T##_splat(Scalar x) { return (T){LANES(SOT_LANE_SAME, x)}; }                  \
    SOT_INLINE T T##_load_n(const void *p, int64_t n) {                                        \
        return (T)sot_load_words(p, (int)(n * (int)sizeof(Scalar) / 4));                       \
    }                                                                                          \
    SOT_INLINE void T##_store_n(void *p, T v, int64_t n) {                                     \
        sot_store_words(p, (vf)v, (int)(n * (int)sizeof(Scalar) / 4));                         \
    }                                                                                          \
    SOT_INLINE T T##_gather(const Scalar *p, int64_t stride) {                                 \
        return (T){LANES(SOT_LANE_STRIDED, p)};                                                \
    }                                                                                          \
    SOT_INLINE T T##_select(Mask mask, T a, T b) {                                             \
        return (T)((mask & (Mask)a) | (~mask & (Mask)b));                                      \
    }

SOT_DEFINE_BASICS(vf, float, vi, VF_LANES)
SOT_DEFINE_BASICS(vi, int32_t, vi, VF_LANES)
SOT_DEFINE_BASICS(vd, double, vl, VD_LANES)
SOT_DEFINE_BASICS(vl, int64_t, vl, VD_LANES)

SOT_INLINE float vf_sum(vf v) { SOT_FOLD(v, VF, SOT_ADD); return v[0]; }
SOT_INLINE float vf_max_lane(vf v) { SOT_FOLD(v, VF, vf_max); return v[0]; }

SOT_INLINE vf vf_abs(vf v) { return (vf)((vi)v & INT32_MAX); }
SOT_INLINE vf vf_copysign(vf v, vf sign) { return (vf)((vi)vf_abs(v) | ((vi)sign & INT32_MIN)); }

/* A word holds two bfloat16, the earlier one in its low half. */
SOT_INLINE vf low_bfloat16(vi words) { return (vf)((vu)words << 16); }
SOT_INLINE vf high_bfloat16(vi words) { return (vf)(words & ~0xffff); }
SOT_INLINE vi halves(vf low, vf high) { return (vi)((vu)low >> 16) | (vi)high; }

/* To the nearest, and to the even one of two. */
SOT_INLINE vf to_bfloat16(vf x) {
    const vi nearest = ((vi)x + 0x7fff + ((vi)x >> 16 & 1)) & ~0xffff;
    return vf_select(x == x, (vf)nearest, vf_splat(__builtin_nanf("")));
}

/* The lanes of first and then of second, rounded. */
SOT_INLINE vi vi_round_to_pairs(vf first, vf second) {
    return halves(to_bfloat16(VF_SHUFFLE(first, second, SOT_LANE_EVERY_OTHER, 0)),
                  to_bfloat16(VF_SHUFFLE(first, second, SOT_LANE_EVERY_OTHER, 1)));
}

#ifndef SOT_HAS_BFLOAT16 /* The two instructions of SOT_BFLOAT16_DOTS, in portable C. */

/* Adds the product of the low halves and that of the high ones to sum. */
SOT_INLINE vf vf_dot_bfloat16(vf sum, vi a, vi b) {
    return sum + low_bfloat16(a) * low_bfloat16(b) + high_bfloat16(a) * high_bfloat16(b);
}

SOT_INLINE vi vi_from_bfloat16_of(vf first, vf second) { return vi_round_to_pairs(first, second); }

#endif

#ifndef SOT_HAS_HALVES /* The low 16 bits of the first n <= VF lanes. n is even. */

typedef uint16_t sot_halves __attribute__((vector_size(2 * VF)));

SOT_INLINE vi vi_load_halves(const void *p, int n) {
    sot_halves halves = {0};
    n == VF ? __builtin_memcpy(&halves, p, sizeof halves) : __builtin_memcpy(&halves, p, (size_t)n * 2);
    return __builtin_convertvector(halves, vi);
}

SOT_INLINE void vi_store_halves(void *p, vi v, int n) {
    const sot_halves halves = __builtin_convertvector(v, sot_halves);
    n == VF ? __builtin_memcpy(p, &halves, sizeof halves) : __builtin_memcpy(p, &halves, (size_t)n * 2);
}

#endif

SOT_INLINE vf vf_load_bfloat16(const void *p, int n) { return low_bfloat16(vi_load_halves(p, n)); }

/* It adds half of the last place, and cuts. Done in floats, that keeps NaN and infinity. */
SOT_INLINE void vf_store_bfloat16(void *p, vf v, int n) {
    const vf power_of_two = (vf)((vu)v & 0xff800000);
    vi_store_halves(p, (vi)((vu)vf_fma(power_of_two, vf_splat(0x1p-8f), v) >> 16), n);
}

/* One stage of a transpose: rows `step` apart swap their off-diagonal blocks of `step` lanes. */
#define SOT_VF_LOW(i, step) ((i) & (step) ? VF + (i) - (step) : (i))
#define SOT_VF_HIGH(i, step) ((i) & (step) ? VF + (i) : (i) + (step))
#define SOT_VD_LOW(i, step) ((i) & (step) ? VD + (i) - (step) : (i))
#define SOT_VD_HIGH(i, step) ((i) & (step) ? VD + (i) : (i) + (step))
#define SOT_SWAP_BLOCKS(rows, T, W, step)                                  \
    SOT_UNROLL for (int i = 0; i < W; i++) if (!(i & step)) {              \
        T upper = rows[i], lower = rows[i + step];                         \
        rows[i] = W##_SHUFFLE(upper, lower, SOT_##W##_LOW, step);          \
        rows[i + step] = W##_SHUFFLE(upper, lower, SOT_##W##_HIGH, step);  \
    }
/* Interleaves two lanes of each group of four, which x86 does in one instruction. */
#define SOT_VF_ZIP(i, half) (((i) & ~3) + (half) + ((i) & 3) / 2 + ((i) & 1) * VF)

SOT_INLINE void vf_transpose(vf rows[VF]) {
    SOT_UNROLL for (int i = 0; i < VF; i += 4) {
        vf low01 = VF_SHUFFLE(rows[i], rows[i + 1], SOT_VF_ZIP, 0);
        vf high01 = VF_SHUFFLE(rows[i], rows[i + 1], SOT_VF_ZIP, 2);
        vf low23 = VF_SHUFFLE(rows[i + 2], rows[i + 3], SOT_VF_ZIP, 0);
        vf high23 = VF_SHUFFLE(rows[i + 2], rows[i + 3], SOT_VF_ZIP, 2);
        rows[i] = VF_SHUFFLE(low01, low23, SOT_VF_LOW, 2);
        rows[i + 1] = VF_SHUFFLE(low01, low23, SOT_VF_HIGH, 2);
        rows[i + 2] = VF_SHUFFLE(high01, high23, SOT_VF_LOW, 2);
        rows[i + 3] = VF_SHUFFLE(high01, high23, SOT_VF_HIGH, 2);
    }
#if VF > 4
    SOT_SWAP_BLOCKS(rows, vf, VF, 4)
#endif
#if VF > 8
    SOT_SWAP_BLOCKS(rows, vf, VF, 8)
#endif
}

/* Halves both the number of rows and the lanes that each row's result is spread over. */
#define SOT_FOLD_BLOCKS(rows, step, combine, W, SHUFFLE, LOW, HIGH)         \
    if (W > step) SOT_UNROLL for (int i = 0; i < step; i++)                 \
        rows[i] = combine(SHUFFLE(rows[i], rows[i + step], LOW, step % W),  \
                          SHUFFLE(rows[i], rows[i + step], HIGH, step % W))

#define SOT_FOLD_ROWS(rows, ...)           \
    SOT_FOLD_BLOCKS(rows, 8, __VA_ARGS__); \
    SOT_FOLD_BLOCKS(rows, 4, __VA_ARGS__); \
    SOT_FOLD_BLOCKS(rows, 2, __VA_ARGS__); \
    SOT_FOLD_BLOCKS(rows, 1, __VA_ARGS__)

/* Lane i of the result is the largest of rows[i]. The rows are overwritten. */
SOT_INLINE vi vi_maxima(vi *rows) {
    SOT_FOLD_ROWS(rows, vi_max, VF, VF_SHUFFLE, SOT_VF_LOW, SOT_VF_HIGH);
    return rows[0];
}

/* Lane i of the result is the sum of rows[i]. The rows are overwritten. */
SOT_INLINE vf vf_sums(vf *rows) {
    SOT_FOLD_ROWS(rows, SOT_ADD, VF, VF_SHUFFLE, SOT_VF_LOW, SOT_VF_HIGH);
    return rows[0];
}

SOT_INLINE vd vd_sums(vd *rows) {
    SOT_FOLD_ROWS(rows, SOT_ADD, VD, VD_SHUFFLE, SOT_VD_LOW, SOT_VD_HIGH);
    return rows[0];
}

SOT_INLINE void vd_transpose(vd rows[VD]) {
    SOT_SWAP_BLOCKS(rows, vd, VD, 1)
#if VD > 2
    SOT_SWAP_BLOCKS(rows, vd, VD, 2)
#endif
#if VD > 4
    SOT_SWAP_BLOCKS(rows, vd, VD, 4)
#endif
}

#endif
