/* AVX2 with FMA: x86-64-v3. Its extension is AVX-VNNI. */
#define SOT_VECTOR_BYTES 32
#define SOT_REGISTERS 16

#include "arch/x86.h"

SOT_INLINE vf sot_load_words(const void *p, int n) {
    return __builtin_ia32_maskloadps256(p, vi_iota() < n);
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) {
    __builtin_ia32_maskstoreps256(p, vi_iota() < n, v);
}

#define SOT_LANE_OF_HALF(i, x) ((i) % 2 * 4)

SOT_INLINE void vi_store_bytes(void *p, vi v) {
    __asm__("vpshufb %1, %0, %0" : "+x"(v) : "x"((vi){VF_LANES(SOT_LANE_SAME, 0x0c080400)}));
    const int64_t bytes = ((vl)VF_SHUFFLE(v, v, SOT_LANE_OF_HALF, 0))[0];
    __builtin_memcpy(p, &bytes, sizeof bytes);
}

#define SOT_HAS_HALVES
typedef uint16_t sot_halves __attribute__((vector_size(2 * VF), aligned(1), may_alias));

SOT_INLINE vi vi_load_halves(const void *p, int n) {
    vi v;
    if (n == VF)
        __asm__("vpmovzxwd %1, %0" : "=x"(v) : "m"(*(const sot_halves *)p));
    else
        __asm__("vpmovzxwd %x1, %0" : "=x"(v) : "x"(sot_load_words(p, n / 2)));
    return v;
}

/* The high 16 bits of each lane are zero. */
SOT_INLINE void vi_store_halves(void *p, vi v, int n) {
    __asm__("vpackusdw %0, %0, %0; vpermq $8, %0, %0" : "+x"(v));
    if (n == VF)
        __asm__("vmovdqu %x1, %0" : "=m"(*(sot_halves *)p) : "x"(v));
    else
        sot_store_words(p, (vf)v, n / 2);
}

#define SOT_HAS_FREE_MASKS 0

SOT_INLINE int vi_any(vi mask) { return __builtin_ia32_movmskps256((vf)mask) != 0; }

#ifndef SOT_HAS_ELEMENTWISE_FMA
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps256(a, b, c); }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return __builtin_ia32_vfmaddpd256(a, b, c); }
#endif

/* The assemblers that came with older compilers do not know AVX-VNNI. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define SOT_POSSIBLE_EXTENSIONS SOT_INTEGER_DOTS
#define SOT_VNNI(name, sum, a, b) \
    __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
#define SOT_POSSIBLE_EXTENSIONS 0
#define SOT_VNNI(name, sum, a, b) __builtin_trap()
#endif

SOT_INLINE vi vi_dot_pairs(vi sum, vi a, vi b, const int extended) {
    if (!extended) return vi_add_products_of_pairs(sum, a, b);
    SOT_VNNI("vpdpwssd", sum, a, b);
    return sum;
}

SOT_INLINE vi vi_dot_quads(vi sum, vi codes, vi signs, const int extended) {
    if (!extended) return vi_add_products_of_quads(sum, codes, signs);
    SOT_VNNI("vpdpbusd", sum, codes, signs);
    return sum;
}

SOT_INLINE int sot_find_extensions(void) {
    const int has_vnni = sot_extended_features(0).eax >= 1 && sot_extended_features(1).eax >> 4 & 1;
    return has_vnni ? SOT_POSSIBLE_EXTENSIONS : 0;
}
