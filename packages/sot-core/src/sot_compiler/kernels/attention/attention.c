/* Attention in blocks, with an online softmax: the matrix of scores never exists as a whole, and
 * the backward pass computes it again.
 *
 * The softmax is Paddle's. It raises each score that lies more than 64 below the largest to that
 * floor, and does the same to NaN, except in the keys that are left after the last group of eight.
 * So a row that is masked with -inf throughout gets equal weights if the keys come in eights.
 * A row whose first score is NaN is NaN throughout before that.
 *
 * With SOT_BFLOAT16, the forward pass rounds the operands of both its products.
 */
#include "attention/decoding.h"
#ifdef SOT_BFLOAT16
#include "gemm/pairs.h"
#include "gemm/rounding.h"
#endif

#ifdef SOT_BACKWARD
enum { QUERY_BLOCK = 36 };
#else
enum { QUERY_BLOCK = 24 };
#endif
enum { KEY_BLOCK = 256, PADDLE_GROUP = 8 };
#define FLOOR (-64.0f)

SOT_INLINE float *row_of(const sot_heads *x, int64_t batch, int64_t head, int64_t row) {
    return x->data + batch * x->batch + head * x->head + row * x->row;
}

/* Too few to repay packing the keys. */
SOT_INLINE int has_few_queries(const sot_attention *a) {
#ifdef SOT_BACKWARD
    return 0;
#else
    return a->queries <= 4;
#endif
}

SOT_INLINE sot_matrix rows_of(const float *data, int64_t row) {
    return (sot_matrix){(float *)data, row, 1, NULL, NULL};
}

SOT_INLINE sot_matrix rows_from(sot_matrix x, int64_t first) {
    return rows_of((float *)x.data + first * x.row, x.row);
}

/* c = a @ b, or c += a @ b. */
NOINLINE void multiply(sot_matrix c, sot_matrix a, sot_matrix b, int64_t b_panel, int64_t m,
                       int64_t n, int64_t k, int accumulates) {
    sot_product p = {m, n, k, a, b, c, .b_panel = b_panel, .accumulates = accumulates};
#ifdef SOT_BFLOAT16
    int32_t words[QUERY_BLOCK * KEY_BLOCK / 2 + SPARE_WORDS];
    if (multiplies_words(SOT_MAY_ROUND) && k <= KEY_BLOCK) {
        for (int64_t i = 0; i < m; i++)
            round_to_bfloat16(words + i * words_in(k), (float *)a.data + i * a.row, k);
        p.a = rows_of((float *)words, words_in(k)), p.rounding = SOT_IS_ROUNDED;
    }
    PACKED_PRODUCT(&p);
#else
    sot_tile_float32(&p);
#endif
}

/* Lays the rows out as the columns of b, in panels, and returns the end of what it wrote. Zeros
 * fill the last vector, so that products are written, and read again, in whole vectors. */
NOINLINE float *pack_transposed(float *packed, const float *from, int64_t row, int64_t rows,
                                int64_t depth) {
    float *last_vector = packed + rows / PANEL * PANEL * depth + rows % PANEL / VF * VF;
    if (rows % VF)
        for (int64_t j = 0; j < depth; j++) store(last_vector + j * PANEL, splat(0));
    for (int64_t i = 0; i < rows; i += PANEL)
        transpose_matrix(packed + i * depth, PANEL, from + i * row, row, min(PANEL, rows - i),
                         depth);
    return packed + round_up(rows, PANEL) * depth;
}

/* Rows that lie far apart, as those of one head do, would crowd a few sets of the cache. */
NOINLINE sot_matrix pack_rows(float *packed, const float *from, int64_t row, int64_t rows,
                              int64_t depth) {
    const int64_t padded = round_up(depth, VF);
    for (int64_t i = 0; i < rows; i++) copy_run(packed + i * padded, from + i * row, depth);
    return rows_of(packed, padded);
}

/* The largest magnitude; NaN if there is one. */
NOINLINE float magnitude(const float *x, int64_t row, int64_t rows, int64_t depth) {
    vi largest = {0};
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < depth; j += VF) {
            vi bits = (vi)vf_abs(load_upto(x + i * row + j, depth - j));
            largest = vi_select(bits > largest, bits, largest);
        }
    return vi_any(largest > 0x7f800000) ? __builtin_nanf("") : vf_max_lane((vf)largest);
}

/* The forward pass packs a head's keys and values once, and multiplies blocks of queries by them.
 * Packing the keys returns the end of what it wrote. */
#ifdef SOT_BFLOAT16

SOT_INLINE float *pack_keys(float *packed, const float *keys, const sot_attention *a) {
    const int64_t groups = ceil_div(a->keys, GROUP);
    const sot_matrix transposed = {(float *)keys, 1, a->k.row};
    pack_pairs((int32_t *)packed, transposed, a->depth, a->keys, 0, groups);
    return packed + groups * words_in(a->depth) * GROUP;
}

SOT_INLINE sot_matrix pack_values(float *packed, sot_matrix values, const sot_attention *a) {
    const int64_t groups = ceil_div(a->value_depth, GROUP);
    pack_pairs((int32_t *)packed, values, a->keys, a->value_depth, 0, groups);
    return rows_of(packed, GROUP / 2);
}

#define KEY_STRIDE(a) words_in((a)->depth)
#define KEY_PANEL(a) 0
#define VALUE_PANEL(a) (words_in((a)->keys) * GROUP)

#else

SOT_INLINE float *pack_keys(float *packed, const float *keys, const sot_attention *a) {
    return pack_transposed(packed, keys, a->k.row, a->keys, a->depth);
}

SOT_INLINE sot_matrix pack_values(float *packed, sot_matrix values, const sot_attention *a) {
    if (a->heads / a->key_heads * a->queries <= 2 * TILE_ROWS) return values;
    return pack_rows(packed, values.data, values.row, a->keys, a->value_depth);
}

#define KEY_STRIDE(a) ((a)->depth)
#define KEY_PANEL(a) (PANEL * (a)->depth)
#define VALUE_PANEL(a) 0

#endif

/* One head of keys and values, and the block of queries that is at work on it. */
typedef struct {
    const sot_attention *a;
    int64_t batch, key_head, head, first_query, queries;
    float *transposed_keys, *scores;
    int64_t scores_row;
    float key_bound; /* Negative until it is needed; NaN unless the values are tame. */
} block;

SOT_INLINE float *stats_of(const block *b, int64_t i) {
    const sot_attention *a = b->a;
    return a->stats + 2 * ((b->batch * a->heads + b->head) * a->queries + b->first_query + i);
}

/* From one query's row of `x`, which is the mask or keep. */
SOT_INLINE vf load_keys(const block *b, const sot_heads *x, const float *row, int64_t key) {
    const int64_t lanes = b->a->keys - key;
    if (x->column == 1) return load_upto(row + key, lanes);
    float values[VF] = {0};
    for (int64_t i = 0; i < min(lanes, VF); i++) values[i] = row[(key + i) * x->column];
    return load(values);
}

/* Whether a weight at the floor times any of these is nothing beside other terms. */
SOT_INLINE int is_tame(const float *x, int64_t row, int64_t rows, int64_t depth) {
    return magnitude(x, row, rows, depth) < 1e7f;
}

/* No score of the block is further from zero. NaN unless weights at the floor may be left out. */
static float bound_scores(block *b) {
    const sot_attention *a = b->a;
    if (b->key_bound < 0)
        b->key_bound =
            is_tame(row_of(&a->v, b->batch, b->key_head, 0), a->v.row, a->keys, a->value_depth)
                ? magnitude(row_of(&a->k, b->batch, b->key_head, 0), a->k.row, a->keys, a->depth)
                : __builtin_nanf("");
#ifdef SOT_BACKWARD
    const float *dout = row_of(&a->dout, b->batch, b->head, b->first_query);
    if (!is_tame(dout, a->dout.row, b->queries, a->value_depth)) return __builtin_nanf("");
#endif
    const float *q = row_of(&a->q, b->batch, b->head, b->first_query);
    const float bound = magnitude(q, a->q.row, b->queries, a->depth) * b->key_bound * a->depth *
                        __builtin_fabsf(a->scale);
    return bound < 1e9f ? bound : __builtin_nanf("");
}

/* The keys from this one on have weights at the floor, which no sum can tell from zero. */
static int64_t count_visible_keys(block *b) {
    const sot_attention *a = b->a;
    /* For a few queries, the bound would cost as much as the keys that it saves. */
    if (a->keys <= 2 * VF || has_few_queries(a)) return a->keys;
    if (a->causal) {
        const int64_t visible = round_up(b->first_query + b->queries, VF);
        return visible < a->keys && bound_scores(b) < FLOOR - SOT_FUTURE / 2 ? visible : a->keys;
    }
    if (!a->mask.data) return a->keys;
    const float *masks = row_of(&a->mask, b->batch, b->head, b->first_query);
    const float last = masks[(b->queries - 1) * a->mask.row + (a->keys - 1) * a->mask.column];
    if (!(last < 16 * FLOOR)) return a->keys;
    const float score_bound = bound_scores(b);
    if (__builtin_isnan(score_bound)) return a->keys;
    int64_t visible = 1;
    for (int64_t i = 0; i < (a->mask.row ? b->queries : 1); i++) {
        const float *mask = masks + i * a->mask.row;
        const int64_t own_key = min(b->first_query + i, a->keys - 1);
        /* Any one key's score is a lower bound of the largest. */
        const float reference = __builtin_fmaxf(mask[0], mask[own_key * a->mask.column]);
        if (!(__builtin_fabsf(reference) < -16 * FLOOR)) return a->keys;
        const float hidden = reference - 2 * score_bound + 2 * FLOOR;
        for (int64_t key = (a->keys - 1) / VF * VF; key + VF > visible && key >= 0; key -= VF)
            if (vi_any(~(load_keys(b, &a->mask, mask, key) < hidden) &
                       (vi_iota() < (int32_t)min(a->keys - key, VF))))
                visible = key + VF;
    }
    return min(round_up(visible, VF), a->keys);
}

static void multiply_scores(const block *b, sot_matrix q, int64_t first_key, int64_t keys) {
    const sot_attention *a = b->a;
    const int64_t depth = a->depth;
    if (has_few_queries(a)) {
        const float *k = row_of(&a->k, b->batch, b->key_head, first_key);
        for (int64_t i = 0; i < b->queries; i++)
            score_keys(b->scores + i * b->scores_row, (float *)q.data + i * q.row, k, a->k.row,
                       keys, depth);
        return;
    }
    multiply(rows_of(b->scores, b->scores_row), q,
             rows_of(b->transposed_keys + first_key * KEY_STRIDE(a), PANEL), KEY_PANEL(a),
             b->queries, round_up(keys, VF), depth, 0);
}

/* One query's products with a block of keys. */
typedef struct {
    const block *block;
    float *scores;
    const float *mask, *keep;
    float scale;
    int64_t first_key, keys, past; /* The keys that are not in the query's future. */
    int64_t plain; /* So many of those lie in whole vectors, with a contiguous mask and keep. */
} score_row;

SOT_INLINE score_row score_row_of(const block *b, int64_t i, int64_t first_key, int64_t keys) {
    const sot_attention *a = b->a;
    const int64_t query = b->first_query + i;
    const float *mask = a->mask.data ? row_of(&a->mask, b->batch, b->head, query) : NULL;
    const float *keep = a->keep.data ? row_of(&a->keep, b->batch, b->head, query) : NULL;
    const int64_t past = a->causal ? min(keys, query + 1 - first_key) : keys;
    const int is_spread = (mask && a->mask.column != 1) || (keep && a->keep.column != 1);
    float *scores = b->scores + i * b->scores_row;
    return (score_row){b,         scores, mask, keep, a->scale,
                       first_key, keys,   past, is_spread ? 0 : past & -VF};
}

/* Zero in place of what is not kept, from key j on. */
SOT_INLINE vf kept(const score_row *r, int64_t j, vf x) {
    if (!r->keep) return x;
    const int64_t key = r->first_key + j;
    const vf keep =
        j < r->plain ? load(r->keep + key) : load_keys(r->block, &r->block->a->keep, r->keep, key);
    return (vf)((vi)x & (keep != 0));
}

/* The scaled and masked scores from key j on. */
SOT_INLINE vf masked(const score_row *r, int64_t j) {
    if (__builtin_expect(j < r->plain, 1)) {
        const vf score = rounded(load(r->scores + j) * r->scale);
        return r->mask ? kept(r, j, score) + load(r->mask + r->first_key + j) : score;
    }
    vf score = kept(r, j, rounded(load_upto(r->scores + j, r->keys - j) * r->scale));
    if (r->mask) score += load_keys(r->block, &r->block->a->mask, r->mask, r->first_key + j);
    score = vf_select(vi_iota() < (int32_t)(r->past - j), score, score + SOT_FUTURE);
    return vf_select(vi_iota() < (int32_t)(r->keys - j), score, splat(-SOT_INFINITY));
}

SOT_INLINE vf weight_of(vf score, vf largest) {
    const vf below = vf_max(score - largest, splat(FLOOR));
#ifdef SOT_BFLOAT16
    return vf_rough_exp2(below * 1.44269504f);
#else
    vu n;
    vf r = vf_reduce_by_ln2(below, &n), scale = vf_power_of_two(n);
    return vf_fma(vf_expm1_near_zero(r), scale, scale);
#endif
}

typedef struct {
    const sot_attention *attention;
    int64_t parts; /* Into which each head's queries are cut. */
    int failed;
} job;

#ifndef SOT_BACKWARD

static void scale_row(float *row, int64_t count, float factor) {
    for (int64_t j = 0; j < count; j += VF)
        store_upto(row + j, load_upto(row + j, count - j) * factor, count - j);
}

/* Scales and masks the scores in place, and returns each lane's largest. */
SOT_INLINE vf mask_scores(score_row r) {
    vf largest = splat(-SOT_INFINITY);
    for (int64_t j = 0; j < r.keys; j += VF) {
        const vf score = masked(&r, j);
        store(r.scores + j, score);
        largest = vf_max(score, largest);
    }
    return largest;
}

/* Turns one query's scores into weights, and returns each lane's sum. */
SOT_INLINE vf weigh(float *scores, int64_t keys, int64_t first_ungrouped, float largest) {
    vf sum = splat(0);
    for (int64_t j = first_ungrouped; j < keys; j++)
        if (__builtin_isnan(scores[j] - largest)) sum = splat(__builtin_nanf(""));
    int64_t j = 0;
    for (; j + VF <= keys; j += VF) {
        const vf weight = weight_of(load(scores + j), splat(largest));
        store(scores + j, weight);
        sum += weight;
    }
    if (j == keys) return sum;
    const vi is_key = vi_iota() < (int32_t)(keys - j);
    const vf weight = (vf)((vi)weight_of(load(scores + j), splat(largest)) & is_key);
    store(scores + j, weight);
    return sum + weight;
}

static void multiply_values(const block *b, float *out, sot_matrix values, int64_t first_key,
                            int64_t keys) {
    const sot_attention *a = b->a;
    if (!has_few_queries(a))
        return multiply(rows_of(out, a->out.row), rows_of(b->scores, b->scores_row), values,
                        VALUE_PANEL(a), b->queries, a->value_depth, keys, first_key > 0);
    for (int64_t i = 0; i < b->queries; i++)
        mix_values(out + i * a->out.row, b->scores + i * b->scores_row, values.data, values.row,
                   keys, a->value_depth, first_key > 0);
}

SOT_INLINE void fetch_row(const sot_heads *x, const block *b, int64_t head, int64_t row, int64_t depth) {
    const float *data = row_of(x, b->batch, head, row);
    for (int64_t j = 0; j < depth; j += LINE) __builtin_prefetch(data + j, 0, 2);
}

/* A head's rows are short and far apart, so the processor would not fetch them by itself. */
SOT_INLINE void fetch_for_next_head(const block *b, int64_t row) {
    const sot_attention *a = b->a;
    fetch_row(&a->q, b, b->head + 1, row, a->depth);
    fetch_row(&a->out, b, b->head + 1, row, a->value_depth);
    fetch_row(&a->k, b, b->key_head + 1, row, a->depth);
    fetch_row(&a->v, b, b->key_head + 1, row, a->value_depth);
}

static void attend(block *b, sot_matrix values) {
    const sot_attention *a = b->a;
    const sot_matrix q = rows_of(row_of(&a->q, b->batch, b->head, b->first_query), a->q.row);
    float *out = row_of(&a->out, b->batch, b->head, b->first_query);
    float largest[QUERY_BLOCK], rises_to[QUERY_BLOCK];
    vf sums[QUERY_BLOCK];
    const int64_t visible = count_visible_keys(b);
    for (int64_t i = 0; i < b->queries; i++) largest[i] = -SOT_INFINITY;
again:
    for (int64_t first = 0; first < visible; first += KEY_BLOCK) {
        const int64_t keys = min(KEY_BLOCK, visible - first);
        multiply_scores(b, q, first, keys);
        for (int64_t i = 0; i < b->queries; i++)
            rises_to[i] = vf_max_lane(mask_scores(score_row_of(b, i, first, keys)));
        const int64_t grouped = a->evens_masked_rows ? a->keys / PADDLE_GROUP * PADDLE_GROUP : 0;
        const int64_t first_ungrouped = max(grouped - first, 0);
        for (int64_t i = 0; i < b->queries; i++) {
            if (!first) {
                fetch_for_next_head(b, b->first_query + i);
                const float first_score = b->scores[i * b->scores_row];
                largest[i] = __builtin_isnan(first_score) ? first_score
                             : largest[i] > rises_to[i]   ? largest[i]
                                                          : rises_to[i];
                sums[i] = splat(0);
            } else if (rises_to[i] > largest[i] && rises_to[i] == SOT_INFINITY) {
                largest[i] = SOT_INFINITY; /* Every weight is at the floor then, the earlier too. */
                goto again;
            } else if (rises_to[i] > largest[i]) {
                float shrink = weight_of(splat(largest[i]), splat(rises_to[i]))[0];
                largest[i] = rises_to[i], sums[i] *= shrink;
                scale_row(out + i * a->out.row, a->value_depth, shrink);
            }
            sums[i] += weigh(b->scores + i * b->scores_row, keys, first_ungrouped, largest[i]);
        }
        multiply_values(b, out, rows_from(values, first), first, keys);
    }
    for (int64_t i = 0; i < b->queries; i++) {
        if (!visible) {
            clear_run(out + i * a->out.row, a->value_depth);
            continue;
        }
        const float inverse = 1 / vf_sum(sums[i]);
        scale_row(out + i * a->out.row, a->value_depth, inverse);
        if (!a->stats) continue;
        float *stats = stats_of(b, i);
        stats[0] = largest[i], stats[1] = inverse;
    }
}

static void run_task(block *b, float *workspace, int64_t part, int64_t parts) {
    const sot_attention *a = b->a;
    const int64_t group = a->heads / a->key_heads, blocks = ceil_div(a->queries, QUERY_BLOCK);
    sot_matrix values = rows_of(row_of(&a->v, b->batch, b->key_head, 0), a->v.row);
    if (!has_few_queries(a)) values = pack_values(workspace, values, a);
    /* Parts take turns, because under a causal mask the later queries cost more. */
    for (int64_t index = part; index < group * blocks; index += parts) {
        b->head = b->key_head * group + index / blocks;
        b->first_query = index % blocks * QUERY_BLOCK;
        b->queries = min(QUERY_BLOCK, a->queries - b->first_query);
        attend(b, values);
    }
}

#else

typedef struct {
    float *transposed_values, *score_grads, *queries, *out_grads;
    sot_matrix keys, key_grads, value_grads;
} packed_operands;

/* Turns one query's scores into weights, and the weights' gradients into the scores'. */
SOT_INLINE void differentiate(score_row r, float *grads, const float *stats, float mean_grad,
                              float negligible) {
    const vf largest = splat(stats[0]), inverse = splat(stats[1]);
    for (int64_t j = 0; j < r.keys; j += VF) {
        vf weight = weight_of(masked(&r, j), largest) * inverse;
        weight = (vf)((vi)weight & ~(weight < negligible));
        store(r.scores + j, weight);
        store(grads + j, kept(&r, j, weight * (load(grads + j) - mean_grad)) * r.scale);
    }
}

static void attend(block *b, const packed_operands *packed) {
    const sot_attention *a = b->a;
    const int64_t depth = a->depth, value_depth = a->value_depth, row = b->scores_row;
#define QUERY_ROWS(x) row_of(&a->x, b->batch, b->head, b->first_query)
    const sot_matrix q = pack_rows(packed->queries, QUERY_ROWS(q), a->q.row, b->queries, depth);
    const sot_matrix dout =
        pack_rows(packed->out_grads, QUERY_ROWS(dout), a->dout.row, b->queries, value_depth);
    float mean_grads[QUERY_BLOCK]; /* The weighted mean of the weights' gradients is dout . out. */
    for (int64_t i = 0; i < b->queries; i++) {
        const float *x = QUERY_ROWS(out) + i * a->out.row, *y = packed->out_grads + i * dout.row;
        vf sum = splat(0);
        for (int64_t j = 0; j < value_depth; j += VF)
            sum = vf_fma(load_upto(x + j, value_depth - j), load_upto(y + j, value_depth - j), sum);
        mean_grads[i] = vf_sum(sum);
    }
    /* Products with a weight at the floor would be subnormal, and so slow. */
    const float negligible = __builtin_isnan(bound_scores(b)) ? 0 : 1e-27f;
    const int64_t visible = count_visible_keys(b);
    for (int64_t first = 0; first < max(visible, 1); first += KEY_BLOCK) {
        const int64_t keys = min(KEY_BLOCK, visible - first);
        multiply_scores(b, q, first, keys);
        multiply(rows_of(packed->score_grads, row), dout,
                 rows_of(packed->transposed_values + first * value_depth, PANEL),
                 PANEL * value_depth, b->queries, round_up(keys, VF), value_depth, 0);
        for (int64_t i = 0; i < b->queries; i++)
            differentiate(score_row_of(b, i, first, keys), packed->score_grads + i * row,
                          stats_of(b, i), mean_grads[i], negligible);
        multiply(rows_from(packed->value_grads, first), (sot_matrix){b->scores, 1, row, NULL, NULL},
                 dout, 0, keys, value_depth, b->queries, 1);
        multiply(rows_from(packed->key_grads, first),
                 (sot_matrix){packed->score_grads, 1, row, NULL, NULL}, q, 0, keys, depth,
                 b->queries, 1);
        multiply(rows_of(QUERY_ROWS(dq), a->dq.row), rows_of(packed->score_grads, row),
                 rows_from(packed->keys, first), 0, b->queries, depth, keys, first > 0);
    }
}

static void run_task(block *b, float *workspace, int64_t part, int64_t parts) {
    const sot_attention *a = b->a;
    const int64_t group = a->heads / a->key_heads, blocks = ceil_div(a->queries, QUERY_BLOCK);
    packed_operands packed = {.transposed_values = workspace};
    packed.score_grads = pack_transposed(workspace, row_of(&a->v, b->batch, b->key_head, 0),
                                         a->v.row, a->keys, a->value_depth);
    packed.queries = packed.score_grads + QUERY_BLOCK * b->scores_row;
    packed.out_grads = packed.queries + QUERY_BLOCK * round_up(a->depth, VF);
    packed.keys = pack_rows(packed.out_grads + QUERY_BLOCK * round_up(a->value_depth, VF),
                            row_of(&a->k, b->batch, b->key_head, 0), a->k.row, a->keys, a->depth);
    packed.key_grads = rows_from(packed.keys, a->keys);
    packed.value_grads =
        rows_of(rows_from(packed.key_grads, a->keys).data, round_up(a->value_depth, VF));
    clear_run(packed.key_grads.data, a->keys * (packed.key_grads.row + packed.value_grads.row));
    for (int64_t index = part; index < group * blocks; index += parts) {
        b->head = b->key_head * group + index / blocks;
        b->first_query = index % blocks * QUERY_BLOCK;
        b->queries = min(QUERY_BLOCK, a->queries - b->first_query);
        attend(b, &packed);
    }
    for (int64_t key = 0; key < a->keys; key++) {
        copy_run(row_of(&a->dk, b->batch, b->key_head, key), rows_from(packed.key_grads, key).data,
                 a->depth);
        copy_run(row_of(&a->dv, b->batch, b->key_head, key),
                 rows_from(packed.value_grads, key).data, a->value_depth);
    }
}

#endif

static void run_tasks(void *context, int64_t begin, int64_t end) {
    job *j = context;
    const sot_attention *a = j->attention;
    const int64_t scores_row = round_up(min(a->keys, KEY_BLOCK), LINE) + LINE;
    const int64_t depths = round_up(a->depth, LINE) + round_up(a->value_depth, LINE);
    float *workspace =
        scratch(SOT_WORKSPACE, 2 * QUERY_BLOCK * scores_row +
                                   (3 * round_up(a->keys, PANEL) + QUERY_BLOCK) * depths);
    if (!workspace) return set_failed(&j->failed);
    for (int64_t task = begin; task < end; task++) {
        block b = {.a = a,
                   .batch = task / j->parts / a->key_heads,
                   .key_head = task / j->parts % a->key_heads,
                   .scores = workspace,
                   .scores_row = scores_row,
                   .transposed_keys = workspace + QUERY_BLOCK * scores_row,
                   .key_bound = -1};
        float *rest = b.transposed_keys;
        if (!has_few_queries(a)) rest = pack_keys(rest, row_of(&a->k, b.batch, b.key_head, 0), a);
        run_task(&b, rest, task % j->parts, j->parts);
    }
}

SOT_EXPORT int sot_entry(const sot_attention *a) {
    const int64_t heads = a->batch * a->key_heads;
    const int64_t cost = fma_cycles(a->batch * a->heads * max(a->queries, 8) * a->keys *
                                    (a->depth + a->value_depth + 32));
    job j = {a, 1, 0};
#ifndef SOT_BACKWARD /* There, all the queries of a head add to the same gradients. */
    const int64_t threads = cost < SOT_PARALLEL_CYCLES ? 1 : sot_threads();
    /* Each part packs the keys and values again, so it takes the fewest that go round. */
    const int64_t blocks = a->heads / a->key_heads * ceil_div(a->queries, QUERY_BLOCK);
    while (j.parts < blocks && 8 * heads * j.parts < 7 * round_up(heads * j.parts, threads)) j.parts++;
#endif
    sot_parallel(heads * j.parts, cost, run_tasks, &j);
    return j.failed;
}
