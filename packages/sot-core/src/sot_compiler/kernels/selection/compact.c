/* The places of a mask's true elements. */
#include "kernels.h"

SOT_EXPORT int sot_entry(const sot_compaction *c) {
    int64_t count = 0, at = 0;
    for (uint64_t word; at + 8 <= c->size; at += 8) {
        __builtin_memcpy(&word, c->mask + at, 8);
        /* Without a branch on each element, which would often be mispredicted. */
        for (int i = 0; word && i < 8; i++) c->places[count] = at + i, count += c->mask[at + i] != 0;
    }
    for (; at < c->size; at++) c->places[count] = at, count += c->mask[at] != 0;
    *c->count = count;
    return 0;
}
