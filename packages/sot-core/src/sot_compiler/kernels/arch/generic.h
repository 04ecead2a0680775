/* Portable C, for vectors of any width. It also defines what every instruction set must offer. */
#ifndef SOT_VECTOR_BYTES
#define SOT_VECTOR_BYTES 16
#endif
#define SOT_REGISTERS (SOT_VECTOR_BYTES == 64 ? 32 : 16)

#include "arch/types.h"

/* The first n 32-bit words, n <= VF, and zeros. Memory beyond them is not touched. */
SOT_INLINE vf sot_load_words(const void *p, int n) {
    vf v = {0};
    __builtin_memcpy(&v, p, (size_t)n * 4);
    return v;
}

SOT_INLINE void sot_store_words(void *p, vf v, int n) { __builtin_memcpy(p, &v, (size_t)n * 4); }

/* Whether any lane of a comparison's result is set. */
SOT_INLINE int vi_any(vi mask) {
    int32_t any = 0;
    for (int i = 0; i < VF; i++) any |= mask[i];
    return any != 0;
}

/* max is `a > b ? a : b` and min is `a < b ? a : b`, so a NaN in b comes through. */
SOT_DEFINE_ORDER(vf, vi)
SOT_DEFINE_ORDER(vd, vl)

SOT_INLINE vf vf_sqrt(vf a) {
    for (int i = 0; i < VF; i++) a[i] = __builtin_sqrtf(a[i]);
    return a;
}

SOT_INLINE vd vd_sqrt(vd a) {
    for (int i = 0; i < VD; i++) a[i] = __builtin_sqrt(a[i]);
    return a;
}

/* a * b + c, rounded once or twice. */
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return a * b + c; }

/* Each lane of a and b is two signed halves. Adds the product of the low halves and the product of
 * the high ones to sum. `extended` is a constant, and 1 only if sot_has_extension() is true. */
SOT_INLINE vi vi_dot_pairs(vi sum, vi a, vi b, const int extended) {
    const vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16);
    return sum + low + (a >> 16) * (b >> 16);
}

/* Whether some processors of this kind have a quicker vi_dot_pairs, and whether this one does. */
#define SOT_MAY_HAVE_EXTENSION 0
SOT_INLINE int sot_has_extension(void) { return 0; }

/* Hides where a vector came from: the compiler neither loads it again nor fuses it with its use. */
#define SOT_OPAQUE(v) __asm__("" : "+m"(v))
/* The same where that costs nothing, and otherwise nothing. */
#define SOT_IN_REGISTER(v) (void)(v)

/* One turn of a loop that waits for another thread. */
SOT_INLINE void sot_relax(void) {
#ifdef __x86_64__
    __asm__ volatile("pause");
#endif
}
