/* What AVX2 and AVX-512 share.
 *
 * immintrin.h takes longer to parse than most kernels take to compile, and compilers rename their
 * builtins. So instructions are named in assembly, unless the compiler has to know what they do.
 */
#include "arch/types.h"

#define SOT_DEFINE_BINARY(T, name, instruction)                           \
    SOT_INLINE T T##_##name(T a, T b) {                                   \
        T r;                                                              \
        __asm__(instruction " %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));    \
        return r;                                                         \
    }
#define SOT_DEFINE_UNARY(T, name, instruction)                            \
    SOT_INLINE T T##_##name(T a) {                                        \
        T r;                                                              \
        __asm__(instruction " %1, %0" : "=v"(r) : "v"(a));                \
        return r;                                                         \
    }

SOT_DEFINE_BINARY(vf, max, "vmaxps")
SOT_DEFINE_BINARY(vd, max, "vmaxpd")
SOT_DEFINE_BINARY(vf, min, "vminps")
SOT_DEFINE_BINARY(vd, min, "vminpd")
SOT_DEFINE_BINARY(vi, max, "vpmaxsd")
SOT_DEFINE_BINARY(vu, max, "vpmaxud")
SOT_DEFINE_UNARY(vf, sqrt, "vsqrtps")
SOT_DEFINE_UNARY(vd, sqrt, "vsqrtpd")

/* In one statement, or the compiler keeps many products at once, and runs out of registers. */
SOT_INLINE vi vi_add_products_of_pairs(vi sum, vi a, vi b) {
    vi products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(a), "v"(b));
    return sum;
}

/* Without VNNI, two products are first summed in 16 bits, which holds them for codes of 7 bits. */
#define SOT_CODE_BIAS 0
#define SOT_LARGEST_CODE(extended) ((extended) ? 255 : 127)

SOT_INLINE vi vi_add_products_of_quads(vi sum, vi codes, vi signs) {
    static const vi ones = {VF_LANES(SOT_LANE_SAME, 0x10001)};
    vi products;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(codes), "v"(signs), "m"(ones));
    return sum;
}

typedef struct {
    uint32_t eax, ebx, ecx, edx;
} sot_features;

/* A virtual machine takes microseconds over this, so ask once. */
SOT_INLINE sot_features sot_extended_features(uint32_t page) {
    sot_features f = {7, 0, page, 0};
    __asm__ volatile("cpuid" : "+a"(f.eax), "=b"(f.ebx), "+c"(f.ecx), "=d"(f.edx));
    return f;
}

#if defined(__has_builtin)
#if __has_builtin(__builtin_elementwise_fma) /* From clang 22 on, there is no other. */
#define SOT_HAS_ELEMENTWISE_FMA
SOT_INLINE vf vf_fma(vf a, vf b, vf c) { return __builtin_elementwise_fma(a, b, c); }
SOT_INLINE vd vd_fma(vd a, vd b, vd c) { return __builtin_elementwise_fma(a, b, c); }
#endif
#endif

#define SOT_OPAQUE(v) __asm__("" : "+v"(v))
#define SOT_IN_REGISTER SOT_OPAQUE

SOT_INLINE void sot_relax(void) { __asm__ volatile("pause"); }
