/* AVX2 with FMA: x86-64-v3. */
#define SOT_VECTOR_BYTES 32
#define SOT_REGISTERS 16

#include "arch/x86.h"

SOT_INLINE vf sot_load_words(const void *p, int n) {
    return __builtin_ia32_maskloadps256(p, vi_iota() < n);
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) {
    __builtin_ia32_maskstoreps256(p, vi_iota() < n, v);
}

SOT_INLINE int vi_any(vi mask) { return __builtin_ia32_movmskps256((vf)mask) != 0; }

#ifndef SOT_HAS_ELEMENTWISE_FMA
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps256(a, b, c); }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return __builtin_ia32_vfmaddpd256(a, b, c); }
#endif

SOT_INLINE vi vi_dot_pairs(vi sum, vi a, vi b, const int extended) {
    return vi_add_products_of_pairs(sum, a, b);
}

#define SOT_MAY_HAVE_EXTENSION 0
SOT_INLINE int sot_has_extension(void) { return 0; }
