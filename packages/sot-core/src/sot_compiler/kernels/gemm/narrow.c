/* gemm.c's products in bfloat16. Each operand has contiguous rows or contiguous columns.
 *
 * A band of a is rounded, and stays in the cache. Panels of b are rounded as they are packed, and
 * packed.c multiplies the two. Meanwhile the next panel is fetched from memory.
 */
#include "gemm/batches.h"
#include "gemm/pairs.h"

enum { MOST_DEPTH = 512, BAND_WORDS = 96 << 10, FEWEST_ROWS = 192, WIDTH = 4 * GROUP, BURST = 32 };

/* Rows a multiple of 1024 bytes apart would all fall in the same few sets of the cache. */
SOT_INLINE int64_t row_of_words(int64_t k) {
    const int64_t words = round_up(words_in(k), VF);
    return words % (16 * LINE) ? words : words + LINE;
}

/* Fills whole squares of VF rows by VF words. */
static void round_band(int32_t *out, sot_matrix a, int64_t m, int64_t k) {
    const int extended = has_extension(SOT_BFLOAT16_DOTS);
    const int64_t row = row_of_words(k), words = words_in(k);
    const float *data = a.data;
    if (a.column == 1) {
        for (int64_t i = 0; i < m; i++)
            for (int64_t word = 0; word < words; word += VF)
                vi_store(out + i * row + word, neighbours(data + i * a.row + 2 * word, k - 2 * word, extended));
        return;
    }
    for (int64_t word = 0; word < words; word += VF)
        for (int64_t top = 0; top < m; top += VF) {
            vf square[VF];
            SOT_UNROLL for (int lane = 0; lane < VF; lane++) {
                const int64_t term = 2 * min(word + lane, words - 1);
                const float *x = data + term * a.column + top;
                square[lane] = (vf)interleaved(x, term + 1 < k ? x + a.column : NULL, m - top, extended);
            }
            transpose(square);
            SOT_UNROLL for (int i = 0; i < VF; i++) store(out + (top + i) * row + word, square[i]);
        }
}

/* `after` is the b that comes next, which has `depth` rows. */
static int multiply_band(const sot_product *p, sot_matrix after, int64_t depth) {
    const int64_t k = p->k, row = row_of_words(k);
    /* The processor drops a long burst of fetches, so a few rows are multiplied after each. */
    const int64_t height = round_up(ceil_div(p->m, max(k * WIDTH / LINE / BURST, 1)), TILE_ROWS);
    const int64_t strips = ceil_div(p->m, height);
    int32_t *band = (int32_t *)scratch(SOT_PARTIAL_SUMS, round_up(p->m, VF) * row + 1);
    int32_t *panel = (int32_t *)scratch(SOT_PACKED_B, WIDTH * words_in(k) + 1);
    if (!band || !panel) return 1;
    round_band(band, p->a, p->m, k);
    for (int64_t left = 0; left < p->n; left += WIDTH) {
        sot_product ready = *p;
        narrow(&ready, 0, p->m, left, min(WIDTH, p->n - left));
        pack_pairs(panel, ready.b, k, ready.n, 0, ceil_div(ready.n, GROUP));
        sot_matrix next = ready.b;
        next.data = (float *)next.data + WIDTH * next.column;
        const int64_t rest = p->n - left - WIDTH;
        ready.a = (sot_matrix){band, row, 1}, ready.b = (sot_matrix){panel};
        ready.k = round_up(k, 2), ready.rounding = SOT_MAY_ROUND, ready.narrow.in = 1;
        for (int64_t strip = 0; strip < strips; strip++) {
            if (rest > 0)
                fetch_share(next, k, min(WIDTH, rest), strip, strips);
            else
                fetch_share(after, depth, min(WIDTH, p->n), strip, strips);
            sot_product part = ready;
            narrow(&part, strip * height, min(height, p->m - strip * height), 0, ready.n);
            if (PACKED_PRODUCT(&part)) return 1;
        }
    }
    return 0;
}

static int multiply_blocks(const sot_gemm *g, const sot_product *whole) {
    const int64_t depth = even_piece(whole->k, MOST_DEPTH, BLOCK);
    const int64_t height = even_piece(whole->m, max(BAND_WORDS / row_of_words(depth), FEWEST_ROWS), TILE_ROWS);
    for (int64_t top = 0; top < whole->m; top += height)
        for (int64_t first = 0; first < max(whole->k, 1); first += depth) {
            sot_product p = *whole;
            narrow(&p, top, min(height, p.m - top), 0, p.n);
            narrow_depth(&p, first, min(depth, p.k - first));
            sot_matrix after = p.b;
            after.data = (float *)after.data + depth * after.row;
            if (multiply_band(&p, after, max(min(depth, whole->k - first - depth), 0))) return 1;
        }
    return 0;
}

SOT_EXPORT int sot_entry(const sot_gemm *g) {
    const sot_product *p = &g->product;
    const int64_t items = items_in(g), cost = fma_cycles(items * p->m * p->n * max(p->k, 1));
    return items && p->m && p->n ? multiply_batch(g, cost) : 0;
}
