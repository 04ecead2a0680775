/* Vector types of the widest width the processor has, and what C's operators lack for them.
 *
 * immintrin.h takes longer to parse than most kernels take to compile, so the few instructions
 * that need naming are reached through builtins. Every function has a portable form as well.
 */
#ifndef SOT_VECTOR_H
#define SOT_VECTOR_H

#include <stddef.h>
#include <stdint.h>

#define SOT_EXPORT __attribute__((visibility("default")))
#define SOT_INLINE static inline __attribute__((always_inline))
/* Given a count, clang unrolls before it inlines, and then keeps a tile's sums in memory. */
#if defined(__clang__)
#define SOT_UNROLL _Pragma("clang loop unroll(full)")
#else
#define SOT_UNROLL _Pragma("GCC unroll 16")
#endif

#ifndef SOT_VECTOR_BYTES
#if defined(__AVX512F__)
#define SOT_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define SOT_VECTOR_BYTES 32
#else
#define SOT_VECTOR_BYTES 16
#endif
#endif

#if SOT_VECTOR_BYTES == 64 || defined(__aarch64__)
#define SOT_REGISTERS 32
#else
#define SOT_REGISTERS 16
#endif

#if SOT_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define SOT_AVX512
#elif SOT_VECTOR_BYTES == 32 && defined(__AVX2__) && defined(__FMA__)
#define SOT_AVX2
#endif

#define VF (SOT_VECTOR_BYTES / 4)
#define VD (SOT_VECTOR_BYTES / 8)

typedef float vf __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef double vd __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef int64_t vl __attribute__((vector_size(SOT_VECTOR_BYTES)));

/* VF_LANES(f, x) is f(0, x), f(1, x), ... for each lane. */
#define SOT_LANES_2(f, x, i) f(i, x), f(i + 1, x)
#define SOT_LANES_4(f, x, i) SOT_LANES_2(f, x, i), SOT_LANES_2(f, x, i + 2)
#define SOT_LANES_8(f, x, i) SOT_LANES_4(f, x, i), SOT_LANES_4(f, x, i + 4)
#if VF == 16
#define VF_LANES(f, x) SOT_LANES_8(f, x, 0), SOT_LANES_8(f, x, 8)
#define VD_LANES(f, x) SOT_LANES_8(f, x, 0)
#elif VF == 8
#define VF_LANES(f, x) SOT_LANES_8(f, x, 0)
#define VD_LANES(f, x) SOT_LANES_4(f, x, 0)
#else
#define VF_LANES(f, x) SOT_LANES_4(f, x, 0)
#define VD_LANES(f, x) SOT_LANES_2(f, x, 0)
#endif

/* Lane i of the result is lane index(i, x) of a followed by b. */
#if defined(__clang__)
#define VF_SHUFFLE(a, b, index, x) __builtin_shufflevector(a, b, VF_LANES(index, x))
#define VD_SHUFFLE(a, b, index, x) __builtin_shufflevector(a, b, VD_LANES(index, x))
#else
#define VF_SHUFFLE(a, b, index, x) __builtin_shuffle(a, b, (vi){VF_LANES(index, x)})
#define VD_SHUFFLE(a, b, index, x) __builtin_shuffle(a, b, (vl){VD_LANES(index, x)})
#endif

#define SOT_LANE_SAME(i, x) (x)
#define SOT_LANE_XOR(i, x) ((i) ^ (x))
#define SOT_LANE_STRIDED(i, p) (p)[(i) * stride]

SOT_INLINE vi vi_iota(void) { return (vi){VF_LANES(SOT_LANE_XOR, 0)}; }
SOT_INLINE vf vf_from_vi(vi v) { return __builtin_convertvector(v, vf); }

/* The first n 32-bit words, n <= VF. Memory beyond them is not touched. */
SOT_INLINE vf sot_load_words(const void *p, int n) {
#if defined(SOT_AVX512)
    return __builtin_ia32_loadups512_mask(p, (vf){0}, (uint16_t)((1u << n) - 1));
#elif defined(SOT_AVX2)
    return __builtin_ia32_maskloadps256(p, vi_iota() < n);
#else
    vf v = {0};
    __builtin_memcpy(&v, p, (size_t)n * 4);
    return v;
#endif
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) {
#if defined(SOT_AVX512)
    __builtin_ia32_storeups512_mask(p, v, (uint16_t)((1u << n) - 1));
#elif defined(SOT_AVX2)
    __builtin_ia32_maskstoreps256(p, vi_iota() < n, v);
#else
    __builtin_memcpy(p, &v, (size_t)n * 4);
#endif
}

SOT_INLINE int vi_any(vi mask) {
#if defined(SOT_AVX512)
    return __builtin_ia32_cmpd512_mask(mask, (vi){0}, 4 /* not equal */, 0xffff) != 0;
#elif defined(SOT_AVX2)
    return __builtin_ia32_movmskps256((vf)mask) != 0;
#else
    int32_t any = 0;
    for (int i = 0; i < VF; i++) any |= mask[i];
    return any != 0;
#endif
}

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

/* max is `a > b ? a : b` and min is `a < b ? a : b`, so a NaN in b comes through. */
#if defined(SOT_AVX512) || defined(SOT_AVX2)
#define SOT_DEFINE_ORDER(T, Mask, suffix, sqrt)                            \
    SOT_INLINE T T##_max(T a, T b) {                                       \
        T r;                                                               \
        __asm__("vmax" suffix " %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));   \
        return r;                                                          \
    }                                                                      \
    SOT_INLINE T T##_min(T a, T b) {                                       \
        T r;                                                               \
        __asm__("vmin" suffix " %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));   \
        return r;                                                          \
    }                                                                      \
    SOT_INLINE T T##_sqrt(T a) {                                           \
        T r;                                                               \
        __asm__("vsqrt" suffix " %1, %0" : "=v"(r) : "v"(a));              \
        return r;                                                          \
    }
#else
#define SOT_DEFINE_ORDER(T, Mask, suffix, sqrt)                                   \
    SOT_INLINE T T##_max(T a, T b) { return T##_select((Mask)(a > b), a, b); }    \
    SOT_INLINE T T##_min(T a, T b) { return T##_select((Mask)(a < b), a, b); }    \
    SOT_INLINE T T##_sqrt(T a) {                                                  \
        for (size_t i = 0; i < sizeof a / sizeof a[0]; i++) a[i] = sqrt(a[i]);    \
        return a;                                                                 \
    }
#endif

SOT_DEFINE_ORDER(vf, vi, "ps", __builtin_sqrtf)
SOT_DEFINE_ORDER(vd, vl, "pd", __builtin_sqrt)

SOT_INLINE float vf_max_lane(vf v) { SOT_FOLD(v, VF, vf_max); return v[0]; }

#if defined(SOT_AVX512)
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4); }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4); }
#elif defined(SOT_AVX2)
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps256(a, b, c); }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return __builtin_ia32_vfmaddpd256(a, b, c); }
#else
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return a * b + c; }
#endif

SOT_INLINE vf vf_abs(vf v) { return (vf)((vi)v & INT32_MAX); }
SOT_INLINE vf vf_copysign(vf v, vf sign) { return (vf)((vi)vf_abs(v) | ((vi)sign & INT32_MIN)); }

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

/* Halves both the number of rows and the lanes that each row's sum is spread over. */
#define SOT_ADD_BLOCKS(rows, step, W, SHUFFLE, LOW, HIGH)           \
    if (W > step) SOT_UNROLL for (int i = 0; i < step; i++)         \
        rows[i] = SHUFFLE(rows[i], rows[i + step], LOW, step % W) + \
                  SHUFFLE(rows[i], rows[i + step], HIGH, step % W)

#define SOT_ADD_ROWS(rows, ...)            \
    SOT_ADD_BLOCKS(rows, 8, __VA_ARGS__);  \
    SOT_ADD_BLOCKS(rows, 4, __VA_ARGS__);  \
    SOT_ADD_BLOCKS(rows, 2, __VA_ARGS__);  \
    SOT_ADD_BLOCKS(rows, 1, __VA_ARGS__)

/* Lane i of the result is the sum of rows[i]. The rows are overwritten. */
SOT_INLINE vf vf_sums(vf *rows) {
    SOT_ADD_ROWS(rows, VF, VF_SHUFFLE, SOT_VF_LOW, SOT_VF_HIGH);
    return rows[0];
}

SOT_INLINE vd vd_sums(vd *rows) {
    SOT_ADD_ROWS(rows, VD, VD_SHUFFLE, SOT_VD_LOW, SOT_VD_HIGH);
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
