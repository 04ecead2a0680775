/* The vector types, for an instruction set that has defined SOT_VECTOR_BYTES. */
#ifndef SOT_ARCH_TYPES_H
#define SOT_ARCH_TYPES_H

#include <stddef.h>
#include <stdint.h>

#define SOT_EXPORT __attribute__((visibility("default")))
#define SOT_INLINE static inline __attribute__((always_inline))
/* Given a count, clang unrolls before it inlines, and then keeps a tile's sums in memory. */
#if defined(__clang__)
#define SOT_UNROLL _Pragma("clang loop unroll(full)")
#else
#define SOT_UNROLL _Pragma("GCC unroll 32")
#endif

#define VF (SOT_VECTOR_BYTES / 4)
#define VD (SOT_VECTOR_BYTES / 8)

typedef float vf __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef double vd __attribute__((vector_size(SOT_VECTOR_BYTES)));
typedef int64_t vl __attribute__((vector_size(SOT_VECTOR_BYTES)));

/* Instructions that only some processors of a target have. */
enum { SOT_INTEGER_DOTS = 1, SOT_BFLOAT16_DOTS = 2 };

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
#define SOT_LANE_EVERY_OTHER(i, x) (2 * (i) + (x))
#define SOT_LANE_STRIDED(i, p) (p)[(i) * stride]

SOT_INLINE vi vi_iota(void) { return (vi){VF_LANES(SOT_LANE_XOR, 0)}; }

/* max and min, for instruction sets that have no instruction which treats NaN as we do. */
#define SOT_CHOOSE(T, Mask, mask, a, b) (T)(((Mask)(mask) & (Mask)a) | (~(Mask)(mask) & (Mask)b))
#define SOT_DEFINE_ORDER(T, Mask)                                                \
    SOT_INLINE T T##_max(T a, T b) { return SOT_CHOOSE(T, Mask, a > b, a, b); }  \
    SOT_INLINE T T##_min(T a, T b) { return SOT_CHOOSE(T, Mask, a < b, a, b); }

#endif
