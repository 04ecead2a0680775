/* Packs a matrix that changes from call to call, as packed.h lays out bfloat16. */
#ifndef SOT_PAIRS_H
#define SOT_PAIRS_H

#include "gemm/packed.h"

SOT_INLINE vi pairs_of(vf first, vf second, int extended) {
    return extended ? vi_from_bfloat16_of(first, second) : vi_round_to_pairs(first, second);
}

#define ALTERNATELY(i, half) ((half) * VF / 2 + (i) / 2 + (i) % 2 * VF)

/* The pairs of neighbours from x on, of which `left` elements are there. */
SOT_INLINE vi neighbours(const float *x, int64_t left, int extended) {
    if (left >= 2 * VF) return pairs_of(load(x), load(x + VF), extended);
    return pairs_of(load_upto(x, left), left > VF ? load_upto(x + VF, left - VF) : splat(0), extended);
}

/* The pairs (even[i], odd[i]) of so many lanes. Without `odd`, that is zero. */
SOT_INLINE vi interleaved(const float *even, const float *odd, int64_t lanes, int extended) {
    const vf low = load_upto(even, lanes), high = odd ? load_upto(odd, lanes) : splat(0);
    return pairs_of(VF_SHUFFLE(low, high, ALTERNATELY, 0), VF_SHUFFLE(low, high, ALTERNATELY, 1), extended);
}

/* The groups from `begin` to `end` of b[k][n], whose rows or columns are contiguous. */
NOINLINE void pack_pairs(int32_t *packed, sot_matrix b, int64_t k, int64_t n, int64_t begin,
                         int64_t end) {
    const int extended = has_extension(SOT_BFLOAT16_DOTS);
    const int64_t words = words_in(k), last = min(end * GROUP, round_up(n, VF));
    const float *data = b.data;
    if (b.column == 1) {
        for (int64_t i = 0; i < k; i += 2)
            for (int64_t j = begin * GROUP; j < last; j += VF) {
                const float *x = data + i * b.row + j;
                vi_store(packed + column_start(j, words * GROUP) + i / 2 * GROUP,
                         interleaved(x, i + 1 < k ? x + b.row : NULL, n - j, extended));
            }
        return;
    }
    for (int64_t j = begin * GROUP; j < last; j += VF)
        for (int64_t word = 0; word < words; word += VF) {
            const int64_t left = k - 2 * word;
            vf square[VF];
            SOT_UNROLL for (int lane = 0; lane < VF; lane++) {
                const float *x = data + min(j + lane, n - 1) * b.column + 2 * word;
                square[lane] = (vf)neighbours(x, left, extended);
            }
            transpose(square);
            int32_t *out = packed + column_start(j, words * GROUP) + word * GROUP;
            SOT_UNROLL for (int i = 0; i < VF; i++)
                if (word + i < words) store(out + i * GROUP, square[i]);
        }
}

#endif
