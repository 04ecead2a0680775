/* Reads columns of a packed matrix as rows of float32: an embedding, if its table is packed. */
#include "gemm/packed.h"

SOT_INLINE float from_bits(uint32_t bits) { return ((union { uint32_t bits; float x; }){bits}).x; }

SOT_INLINE float element(const uint32_t *block, int row) {
#if defined(SOT_QUANTIZED)
    const int pair = row % PAIRS, shift = row / PAIRS * 16 + pair % FIELDS * BITS;
    const uint32_t code = block[(1 + pair / FIELDS) * GROUP] >> shift & LARGEST_CODE;
    return code * from_bits(block[0] << 16) + from_bits(block[0] & ~0xffff);
#elif defined(SOT_BFLOAT16)
    return from_bits(block[row / 2 * GROUP] >> row % 2 * 16 << 16);
#else
    return from_bits(block[row * GROUP]);
#endif
}

static void unpack_columns(void *context, int64_t begin, int64_t end) {
    const sot_columns *c = context;
    for (int64_t i = begin; i < end; i++) {
        const uint32_t *block = c->packed;
        block += column_start(c->indices ? c->indices[i] : i, words_in(c->k) * GROUP);
        for (int64_t top = 0; top < c->k; top += BLOCK, block += BLOCK_WORDS * GROUP)
            for (int row = 0; row < min(c->k - top, BLOCK); row++)
                c->out[i * c->k + top + row] = element(block, row);
    }
}

SOT_EXPORT int sot_entry(const sot_columns *c) {
    sot_parallel(c->count, 3 * c->count * c->k, unpack_columns, (void *)c);
    return 0;
}
