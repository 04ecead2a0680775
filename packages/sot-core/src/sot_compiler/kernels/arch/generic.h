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

/* Stores the low byte of each lane. */
SOT_INLINE void vi_store_bytes(void *p, vi v) {
    for (int i = 0; i < VF; i++) ((uint8_t *)p)[i] = (uint8_t)v[i];
}

/* Whether partial loads and stores cost no more than whole ones. */
#define SOT_HAS_FREE_MASKS 0

/* Whether any lane of a comparison's result is set. */
SOT_INLINE int vi_any(vi mask) {
    int32_t any = 0;
    for (int i = 0; i < VF; i++) any |= mask[i];
    return any != 0;
}

/* max is `a > b ? a : b` and min is `a < b ? a : b`, so a NaN in b comes through. */
SOT_DEFINE_ORDER(vf, vi)
SOT_DEFINE_ORDER(vd, vl)
SOT_DEFINE_ORDER(vi, vi)
SOT_DEFINE_ORDER(vu, vi)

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
 * the high ones to sum. `extended` is a constant, and 1 only with SOT_INTEGER_DOTS. */
SOT_INLINE vi vi_dot_pairs(vi sum, vi a, vi b, const int extended) {
    const vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16);
    return sum + low + (a >> 16) * (b >> 16);
}

/* Each lane of `codes` is four unsigned bytes, and of `signs` four signed ones. Adds the four
 * products (code - SOT_CODE_BIAS) * sign to sum. No code may exceed SOT_LARGEST_CODE. */
#define SOT_CODE_BIAS 0
#define SOT_LARGEST_CODE(extended) 255
SOT_INLINE vi vi_dot_quads(vi sum, vi codes, vi signs, const int extended) {
    SOT_UNROLL for (int shift = 0; shift < 32; shift += 8)
        sum += (codes >> shift & 0xff) * ((vi)((vu)signs << (24 - shift)) >> 24);
    return sum;
}

/* The extensions that some processors of this kind have, and those that this one has. Tests define
 * SOT_ONLY_EXTENSIONS to run the code of processors with fewer, or here, with more. */
#ifdef SOT_ONLY_EXTENSIONS
#define SOT_POSSIBLE_EXTENSIONS (SOT_ONLY_EXTENSIONS)
#else
#define SOT_POSSIBLE_EXTENSIONS 0
#endif
SOT_INLINE int sot_find_extensions(void) { return SOT_POSSIBLE_EXTENSIONS; }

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
