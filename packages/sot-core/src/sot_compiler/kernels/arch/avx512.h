/* AVX-512 F, BW, DQ and VL: x86-64-v4. Its extensions are VNNI and BF16. */
#define SOT_VECTOR_BYTES 64
#define SOT_REGISTERS 32

#include "arch/x86.h"

SOT_INLINE vf sot_load_words(const void *p, int n) {
    return __builtin_ia32_loadups512_mask(p, (vf){0}, (uint16_t)((1u << n) - 1));
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) {
    __builtin_ia32_storeups512_mask(p, v, (uint16_t)((1u << n) - 1));
}

SOT_INLINE void vi_store_bytes(void *p, vi v) {
    typedef char bytes __attribute__((vector_size(VF), aligned(1), may_alias));
    __asm__("vpmovdb %1, %0" : "=m"(*(bytes *)p) : "v"(v));
}

#define SOT_HAS_FREE_MASKS 1

SOT_INLINE int vi_any(vi mask) {
    return __builtin_ia32_cmpd512_mask(mask, (vi){0}, 4 /* not equal */, 0xffff) != 0;
}

#ifndef SOT_HAS_ELEMENTWISE_FMA
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4); }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4); }
#endif

SOT_INLINE vi vi_dot_pairs(vi sum, vi a, vi b, const int extended) {
    if (!extended) return vi_add_products_of_pairs(sum, a, b);
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

SOT_INLINE vi vi_dot_quads(vi sum, vi codes, vi signs, const int extended) {
    if (!extended) return vi_add_products_of_quads(sum, codes, signs);
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(signs));
    return sum;
}

#define SOT_HAS_BFLOAT16

SOT_INLINE vf vf_dot_bfloat16(vf sum, vi a, vi b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* Volatile, or the compiler might run it before the test for the extension. */
SOT_INLINE vi vi_from_bfloat16_of(vf first, vf second) {
    vi pairs;
    __asm__ volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
}

#define SOT_HAS_HALVES
typedef uint16_t sot_halves __attribute__((vector_size(2 * VF), aligned(1), may_alias));

SOT_INLINE vi vi_load_halves(const void *p, int n) {
    vi v;
    if (__builtin_constant_p(n) && n == VF)
        __asm__("vpmovzxwd %1, %0" : "=v"(v) : "m"(*(const sot_halves *)p));
    else
        __asm__("vpmovzxwd %1, %0%{%2%}%{z%}"
                : "=v"(v)
                : "m"(*(const sot_halves *)p), "Yk"((uint16_t)((1u << n) - 1)));
    return v;
}

SOT_INLINE void vi_store_halves(void *p, vi v, int n) {
    sot_halves halves;
    __asm__("vpmovdw %1, %0" : "=v"(halves) : "v"(v));
    if (__builtin_constant_p(n) && n == VF)
        *(sot_halves *)p = halves;
    else
        __asm__("vmovdqu16 %1, %0%{%2%}"
                : "+m"(*(sot_halves *)p)
                : "v"(halves), "Yk"((uint16_t)((1u << n) - 1)));
}

#define SOT_POSSIBLE_EXTENSIONS (SOT_INTEGER_DOTS | SOT_BFLOAT16_DOTS)

/* Processors with AMX have BF16 too, but multiply slower with it than in float32. */
SOT_INLINE int sot_find_extensions(void) {
    const sot_features first = sot_extended_features(0);
    const int has_amx = first.edx >> 22 & 1, has_vnni = first.ecx >> 11 & 1;
    const int has_bf16 = first.eax >= 1 && sot_extended_features(1).eax >> 5 & 1;
    return (has_vnni ? SOT_INTEGER_DOTS : 0) | (has_bf16 && !has_amx ? SOT_BFLOAT16_DOTS : 0);
}
