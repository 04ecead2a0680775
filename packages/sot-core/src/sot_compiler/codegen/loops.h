/* What generated loops are written in: a vector of VF lanes for every dtype.
 * In vectors a bool is a mask of 32 bits; elsewhere it is one byte. */
#include "kernels.h"
#include "vmath.h"

#pragma GCC diagnostic ignored "-Wpsabi"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LANES(count) _Pragma("GCC unroll 1") for (int l = 0; l < (count); l++)
#define CONVERT(v, T) __builtin_convertvector(v, v_##T)

typedef float s_float32;
typedef double s_float64;
typedef uint8_t s_bool, s_uint8;
typedef int8_t s_int8;
typedef int16_t s_int16;
typedef int32_t s_int32;
typedef int64_t s_int64;

#define DEFINE_VECTOR(T) typedef s_##T v_##T __attribute__((vector_size(VF * sizeof(s_##T))))
typedef vf v_float32;
typedef vi v_int32, v_bool;
DEFINE_VECTOR(float64);
DEFINE_VECTOR(int64);
DEFINE_VECTOR(int16);
DEFINE_VECTOR(int8);
DEFINE_VECTOR(uint8);

#define SPLAT(T, x) ((v_##T){VF_LANES(SOT_LANE_SAME, x)})

/* `count` elements, `step` apart, where the vector's lanes are as wide as the elements. */
#define LOAD(T, p, step, count)                                                  \
    ({                                                                           \
        v_##T loaded = {0};                                                      \
        if ((step) == 1 && (count) == VF) __builtin_memcpy(&loaded, p, sizeof loaded); \
        else LANES(count) loaded[l] = (p)[l * (step)];                           \
        loaded;                                                                  \
    })
#define STORE(T, p, step, count, v)                                              \
    ({                                                                           \
        v_##T stored = v;                                                        \
        if ((step) == 1 && (count) == VF) __builtin_memcpy(p, &stored, sizeof stored); \
        else LANES(count) (p)[l * (step)] = stored[l];                           \
    })

/* gcc takes splats and comparisons of vectors wider than a register apart lane by lane,
 * so these use halves. */
#define EVEN_LANE(i, unused) (2 * (i))
#define DOUBLED_LANE(i, first) ((first) + (i) / 2)
#define SPLAT_WIDE(T, Half, x) \
    ((union { Half half[2]; v_##T whole; }){{Half##_splat(x), Half##_splat(x)}}).whole
#define HALVES(T, Half, v) ((union { v_##T whole; Half half[2]; }){v})
#define COMPARE_WIDE(T, Half, a, op, b)                                               \
    VF_SHUFFLE((vi)(HALVES(T, Half, a).half[0] op HALVES(T, Half, b).half[0]),        \
               (vi)(HALVES(T, Half, a).half[1] op HALVES(T, Half, b).half[1]), EVEN_LANE, 0)
#define SELECT_HALF(T, Half, mask, a, b, which)                                       \
    Half##_select((vl)VF_SHUFFLE(mask, mask, DOUBLED_LANE, which * VF / 2),           \
                  HALVES(T, Half, a).half[which], HALVES(T, Half, b).half[which])
#define SELECT_WIDE(T, Half, mask, a, b)                                              \
    ((union { Half half[2]; v_##T whole; }){                                          \
        {SELECT_HALF(T, Half, mask, a, b, 0), SELECT_HALF(T, Half, mask, a, b, 1)}}).whole

#define LANE_OF(i, v) (v)[i]
SOT_INLINE vi widened(v_uint8 bytes) { return (vi){VF_LANES(LANE_OF, bytes)}; }

/* Both pass NaN on: a mask of all ones is one. */
SOT_INLINE vf vf_maximum(vf a, vf b) { return (vf)((vi)vf_max(a, b) | (a != a)); }
SOT_INLINE vf vf_minimum(vf a, vf b) { return (vf)((vi)vf_min(a, b) | (a != a)); }
SOT_INLINE float vf_maximum_lane(vf v) { SOT_FOLD(v, VF, vf_maximum); return v[0]; }
SOT_INLINE float vf_minimum_lane(vf v) { SOT_FOLD(v, VF, vf_minimum); return v[0]; }
