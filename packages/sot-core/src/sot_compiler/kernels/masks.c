/* Dropout masks from the 64-bit Mersenne Twister, number for number as Paddle draws them.
 *
 * The state comes and goes as the text that C++ streams give std::mt19937_64: its words, and then
 * how many of them have been used.
 */
#include "kernels.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 312, MIDDLE = 156, WIDTH = SOT_VECTOR_BYTES / 8, MOST_SHARES = 16 };

typedef uint64_t words __attribute__((vector_size(8 * WIDTH), aligned(8)));
typedef int8_t flags __attribute__((vector_size(WIDTH), aligned(1)));

typedef struct {
    _Alignas(64) uint64_t state[WORDS + WIDTH]; /* The first words again, after the last. */
    int64_t used;
} generator;

SOT_INLINE void twist(uint64_t *state, int i, int partner) {
    const words upper = *(const words *)(state + i) & ~0x7FFFFFFFull;
    const words mixed = upper | (*(const words *)(state + i + 1) & 0x7FFFFFFF);
    const words odd = -(mixed & 1) & 0xB5026F5AA96619E9ull;
    *(words *)(state + i) = *(const words *)(state + partner) ^ (mixed >> 1) ^ odd;
}

static void next_block(generator *g) {
    twist(g->state, 0, MIDDLE);
    memcpy(g->state + WORDS, g->state, sizeof(words));
    int i = WIDTH;
    for (; i < MIDDLE; i += WIDTH) twist(g->state, i, i + MIDDLE);
    for (; i < WORDS; i += WIDTH) twist(g->state, i, i - MIDDLE);
    g->used = 0;
}

static void skip(generator *g, int64_t count) {
    while (count > WORDS - g->used) count -= WORDS - g->used, next_block(g);
    g->used += count;
}

SOT_INLINE flags are_kept(const uint64_t *state, uint64_t threshold) {
    words x = *(const words *)state;
    x ^= (x >> 29) & 0x5555555555555555ull;
    x ^= (x << 17) & 0x71D67FFFEDA60000ull;
    x ^= (x << 37) & 0xFFF7EEE000000000ull;
    x ^= x >> 43;
    return -__builtin_convertvector(x >= threshold, flags);
}

typedef struct {
    uint8_t *out;
    int64_t size;
    uint64_t threshold; /* An element is kept if its number is at least this. */
} mask;

static void draw(generator *g, uint8_t *out, int64_t count, uint64_t threshold) {
    while (count > 0) {
        if (g->used >= WORDS) next_block(g);
        const int64_t length = count < WORDS - g->used ? count : WORDS - g->used;
        const uint64_t *numbers = g->state + g->used;
        int64_t i = 0;
        for (; i + WIDTH <= length; i += WIDTH) *(flags *)(out + i) = are_kept(numbers + i, threshold);
        if (i < length) {
            const flags last = are_kept(numbers + i, threshold);
            memcpy(out + i, &last, length - i);
        }
        out += length, count -= length, g->used += length;
    }
}

/* All the masks are one run of elements. Each share of it has a generator that stands at its start. */
typedef struct {
    const mask *masks;
    int64_t size, shares;
    generator generators[MOST_SHARES];
} job;

static void draw_shares(void *context, int64_t begin, int64_t end) {
    job *j = context;
    for (int64_t share = begin; share < end; share++) {
        int64_t first = j->size * share / j->shares, left = j->size * (share + 1) / j->shares - first;
        for (const mask *m = j->masks; left > 0; m++) {
            const int64_t rest = m->size - first, count = rest < left ? rest : left;
            if (rest > 0) draw(&j->generators[share], m->out + first, count, m->threshold), left -= count;
            first = rest > 0 ? 0 : -rest;
        }
    }
}

/* Rewrites `text`, which must have room for 21 characters a number. */
SOT_EXPORT void sot_draw_masks(char *text, const mask *masks, int64_t count) {
    job j;
    j.masks = masks, j.size = 0, j.shares = sot_threads() < MOST_SHARES ? sot_threads() : MOST_SHARES;
    for (int64_t i = 0; i < count; i++) j.size += masks[i].size;
    generator *g = j.generators;
    *g = (generator){0};
    char *cursor = text;
    for (int i = 0; i < WORDS; i++) g->state[i] = strtoull(cursor, &cursor, 10);
    g->used = strtoll(cursor, &cursor, 10);

    /* Skipping numbers costs a third of what drawing them does. */
    for (int64_t share = 1; share < j.shares; share++, g++) {
        g[1] = g[0];
        skip(g + 1, j.size * share / j.shares - j.size * (share - 1) / j.shares);
    }
    sot_parallel(j.shares, j.size, draw_shares, &j);

    for (int i = 0; i < WORDS; i++) text += sprintf(text, "%" PRIu64 " ", g->state[i]);
    sprintf(text, "%" PRId64, g->used);
}
