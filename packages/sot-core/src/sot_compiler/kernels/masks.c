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

enum { WORDS = 312, MIDDLE = 156, WIDTH = SOT_VECTOR_BYTES / 8 };

typedef uint64_t words __attribute__((vector_size(8 * WIDTH), aligned(8)));
typedef int8_t flags __attribute__((vector_size(WIDTH), aligned(1)));

/* Each word follows from three earlier ones, so a block is computed behind the one before it. */
static void next_block(uint64_t *state) {
    for (int i = 0; i < WORDS; i += WIDTH) {
        const uint64_t *old = state + i;
        words upper = *(const words *)old & ~0x7FFFFFFFull;
        words mixed = upper | (*(const words *)(old + 1) & 0x7FFFFFFF);
        words twist = -(mixed & 1) & 0xB5026F5AA96619E9ull;
        *(words *)(state + WORDS + i) = *(const words *)(old + MIDDLE) ^ (mixed >> 1) ^ twist;
    }
    memcpy(state, state + WORDS, WORDS * sizeof *state);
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

/* Rewrites `text`, which must have room for 21 characters a number. */
SOT_EXPORT void sot_draw_masks(char *text, const mask *masks, int64_t count) {
    uint64_t state[2 * WORDS] = {0};
    char *cursor = text;
    for (int i = 0; i < WORDS; i++) state[i] = strtoull(cursor, &cursor, 10);
    int64_t used = strtoll(cursor, &cursor, 10);

    for (const mask *m = masks; m < masks + count; m++) {
        for (int64_t done = 0; done < m->size;) {
            if (used >= WORDS) next_block(state), used = 0;
            int64_t length = m->size - done < WORDS - used ? m->size - done : WORDS - used;
            uint8_t kept[WORDS + WIDTH];
            for (int64_t i = 0; i < length; i += WIDTH)
                *(flags *)(kept + i) = are_kept(state + used + i, m->threshold);
            memcpy(m->out + done, kept, length);
            done += length, used += length;
        }
    }

    for (int i = 0; i < WORDS; i++) text += sprintf(text, "%" PRIu64 " ", state[i]);
    sprintf(text, "%" PRId64, used);
}
