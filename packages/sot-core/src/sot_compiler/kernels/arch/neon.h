/* Arm's Advanced SIMD, as every aarch64 processor has it. Its extension is the dot product. */
#define SOT_VECTOR_BYTES 16
#define SOT_REGISTERS 32

#include <arm_neon.h>
#include <sys/auxv.h>

#include "arch/types.h"

/* There are no masked loads and stores. */
SOT_INLINE vf sot_load_words(const void *p, int n) {
    typedef float word __attribute__((aligned(1), may_alias));
    const word *words = p;
    if (n >= 4) return (vf)vld1q_u8(p);
    return (vf){n > 0 ? words[0] : 0, n > 1 ? words[1] : 0, n > 2 ? words[2] : 0, 0};
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) {
    typedef float word __attribute__((aligned(1), may_alias));
    word *words = p;
    if (n >= 4) return vst1q_u8(p, (uint8x16_t)v);
    if (n > 0) words[0] = v[0];
    if (n > 1) words[1] = v[1];
    if (n > 2) words[2] = v[2];
}

SOT_INLINE void vi_store_bytes(void *p, vi v) {
    const int16x4_t halves = vmovn_s32((int32x4_t)v);
    const int32_t bytes = vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(halves, halves)), 0);
    __builtin_memcpy(p, &bytes, sizeof bytes);
}

#define SOT_HAS_FREE_MASKS 0

SOT_INLINE int vi_any(vi mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }

SOT_DEFINE_ORDER(vf, vi)
SOT_DEFINE_ORDER(vd, vl)
SOT_DEFINE_ORDER(vi, vi)
SOT_DEFINE_ORDER(vu, vi)

SOT_INLINE vf vf_sqrt(vf a) { return (vf)vsqrtq_f32((float32x4_t)a); }
SOT_INLINE vd vd_sqrt(vd a) { return (vd)vsqrtq_f64((float64x2_t)a); }

SOT_INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)b, (float32x4_t)a);
}

SOT_INLINE vd vd_fma(vd a, vd b, vd c) {
    return (vd)vfmaq_f64((float64x2_t)c, (float64x2_t)b, (float64x2_t)a);
}

SOT_INLINE vi vi_dot_pairs(vi sum, vi a, vi b, const int extended) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + (vi)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

/* It multiplies bytes of one kind only, so codes are made signed. */
#define SOT_CODE_BIAS 128
#define SOT_LARGEST_CODE(extended) 255

SOT_INLINE vi vi_dot_quads(vi sum, vi codes, vi signs, const int extended) {
    const int8x16_t x = (int8x16_t)((vu)codes ^ 0x80808080), y = (int8x16_t)signs;
    if (extended) {
        __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
                : "+w"(sum)
                : "w"(x), "w"(y));
        return sum;
    }
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y)), high = vmull_high_s8(x, y);
    return sum + (vi)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}

#define SOT_POSSIBLE_EXTENSIONS SOT_INTEGER_DOTS

SOT_INLINE int sot_find_extensions(void) {
    return getauxval(AT_HWCAP) & 1 << 20 /* ASIMDDP */ ? SOT_INTEGER_DOTS : 0;
}

#define SOT_OPAQUE(v) __asm__("" : "+w"(v))
#define SOT_IN_REGISTER SOT_OPAQUE

SOT_INLINE void sot_relax(void) { __asm__ volatile("yield"); }
