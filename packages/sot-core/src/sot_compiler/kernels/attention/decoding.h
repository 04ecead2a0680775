/* The two products of attention for one query, which read keys and values where they are. */
#ifndef SOT_DECODING_H
#define SOT_DECODING_H

#include "real.h"

enum { KEYS = VF < 8 ? VF : 8, COLUMNS = 64 / VF < 8 ? 64 / VF : 8 }; /* Of a tile. */

/* scores[j] = query . keys[j], in whole vectors. */
NOINLINE void score_keys(float *scores, const float *query, const float *keys, int64_t row,
                         int64_t count, int64_t depth) {
    for (int64_t first = 0; first < count; first += VF) {
        vf sums[VF];
        SOT_UNROLL for (int part = 0; part < VF; part += KEYS) {
            const float *key[KEYS];
            SOT_UNROLL for (int j = 0; j < KEYS; j++) {
                key[j] = keys + min(first + part + j, count - 1) * row;
                sums[part + j] = splat(0);
            }
            int64_t at = 0;
            for (; at + VF <= depth; at += VF) {
                const vf x = load(query + at);
                SOT_UNROLL for (int j = 0; j < KEYS; j++)
                    sums[part + j] = fmadd(x, load(key[j] + at), sums[part + j]);
            }
            const int64_t left = depth - at;
            if (left) SOT_UNROLL for (int j = 0; j < KEYS; j++)
                sums[part + j] += vf_load_n(query + at, left) * vf_load_n(key[j] + at, left);
        }
        store(scores + first, vf_sums(sums));
    }
}

SOT_INLINE void mix_columns(float *out, const float *weights, const float *values, int64_t row,
                            int64_t count, int64_t lanes, int accumulates, const int vectors) {
#define EACH_VECTOR SOT_UNROLL for (int v = 0; v < vectors; v++)
    vf sums[COLUMNS];
    EACH_VECTOR sums[v] = accumulates ? load_upto(out + v * VF, lanes) : splat(0);
    for (int64_t j = 0; j < count; j++, values += row) {
        const vf weight = splat(weights[j]);
        EACH_VECTOR sums[v] = fmadd(weight, load_upto(values + v * VF, lanes), sums[v]);
    }
    EACH_VECTOR store_upto(out + v * VF, sums[v], lanes);
#undef EACH_VECTOR
}

/* out = weights @ values, or out += that. */
NOINLINE void mix_values(float *out, const float *weights, const float *values, int64_t row,
                         int64_t count, int64_t depth, int accumulates) {
    for (int64_t at = 0, vectors; at < depth; at += vectors * VF) {
        vectors = depth - at >= COLUMNS * VF ? COLUMNS : depth - at >= 2 * VF ? 2 : 1;
        if (vectors == COLUMNS)
            mix_columns(out + at, weights, values + at, row, count, VF, accumulates, COLUMNS);
        else if (vectors == 2)
            mix_columns(out + at, weights, values + at, row, count, VF, accumulates, 2);
        else
            mix_columns(out + at, weights, values + at, row, count, depth - at, accumulates, 1);
    }
}

#endif
