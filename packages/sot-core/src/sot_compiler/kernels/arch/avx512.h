/* AVX-512 F, BW, DQ and VL: x86-64-v4. Its extension is VNNI. */
#define SOT_VECTOR_BYTES 64
#define SOT_REGISTERS 32

#include "arch/x86.h"

SOT_INLINE vf sot_load_words(const void *p, int n) {
    return __builtin_ia32_loadups512_mask(p, (vf){0}, (uint16_t)((1u << n) - 1));
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) {
    __builtin_ia32_storeups512_mask(p, v, (uint16_t)((1u << n) - 1));
}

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

#define SOT_MAY_HAVE_EXTENSION 1

/* A virtual machine takes microseconds over this, so ask once. */
SOT_INLINE int sot_has_extension(void) {
    uint32_t eax = 7, ebx, ecx = 0, edx;
    __asm__("cpuid" : "+a"(eax), "=b"(ebx), "+c"(ecx), "=d"(edx));
    return ecx >> 11 & 1;
}
