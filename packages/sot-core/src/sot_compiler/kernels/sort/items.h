/* Sorts items, each a key and the place that it came from.
 *
 * Paddle leaves the order of equal elements to its C++ library, and programs can see that order. So
 * this makes the same choices as GNU's: quicksort on a median of three down to runs of 16, heapsort
 * where that goes too deep, and a heap for a few of many.
 */
#ifndef SOT_ITEMS_H
#define SOT_ITEMS_H

#include "kernels.h"

enum { SHORT_RUN = 16, FEW = 64, MOST_SCANNED = 64 };

/* Keys are integers that ascend in the wanted order, so one comparison serves every dtype. */
typedef struct {
    int64_t key, place;
} item;

SOT_INLINE int64_t key_of_real(double value) {
    if (value != value) return INT64_MAX;
    union {
        double real;
        int64_t bits;
    } same = {value};
    return same.bits < 0 ? INT64_MIN - same.bits : same.bits;
}

SOT_INLINE void exchange(item *a, item *b) {
    item kept = *a;
    *a = *b, *b = kept;
}

/* Fills a hole in a heap: the hole sinks to the bottom, and the new item rises from there. */
static __attribute__((unused)) void refill(item *heap, int64_t size, int64_t hole, item new) {
    int64_t top = hole;
    for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && heap[child + 1].key >= heap[child].key;
        heap[hole] = heap[child];
    }
    for (int64_t parent; hole > top && heap[parent = (hole - 1) / 2].key < new.key; hole = parent)
        heap[hole] = heap[parent];
    heap[hole] = new;
}

static __attribute__((unused)) void make_heap(item *items, int64_t size) {
    for (int64_t at = size / 2 - 1; at >= 0; at--) refill(items, size, at, items[at]);
}

/* The heap's largest item and the outsider change places. */
SOT_INLINE void trade(item *heap, int64_t size, item *outsider) {
    item new = *outsider;
    *outsider = heap[0];
    refill(heap, size, 0, new);
}

static __attribute__((unused)) void sort_heap(item *heap, int64_t size) {
    while (--size > 0) trade(heap, size, heap + size);
}

/* Stable, like the library's insertion sort. Each item goes to the count of those before it. */
static __attribute__((unused)) void sort_short_run(item *items, int64_t size) {
    typedef int64_t four __attribute__((vector_size(32)));
    item run[SHORT_RUN] = {0};
    for (int64_t at = 0; at < size; at++) run[at] = items[at];
    for (int64_t first = 0; first < size; first += 4) {
        const item *own = run + first;
        const four keys = {own[0].key, own[1].key, own[2].key, own[3].key};
        const four places = (four){0, 1, 2, 3} + first;
        four ranks = {0};
        /* A comparison that holds gives -1. */
        for (int64_t other = 0; other < size; other++)
            ranks -= (run[other].key < keys) | ((run[other].key == keys) & (other < places));
        for (int64_t at = 0; at < 4 && first + at < size; at++) items[ranks[at]] = own[at];
    }
}

/* Makes the first of the partition's exchanges, and narrows [*low, *high] to the rest. Listing the
 * misplaced items of each end takes no branch on a key, which would be mispredicted half the time. */
SOT_INLINE void exchange_in_blocks(item *items, int64_t pivot, int64_t *low, int64_t *high) {
    int64_t lefts[MOST_SCANNED], rights[MOST_SCANNED], left = *low, right = *high;
    int first_left = 0, first_right = 0, end_left = 0, end_right = 0;
    for (int64_t half; (half = (right - left + 1) / 2) > 0;) {
        const int64_t count = half < MOST_SCANNED ? half : MOST_SCANNED;
        if (first_left == end_left) {
            first_left = end_left = 0;
            for (const int64_t end = left + count; left < end; left++)
                lefts[end_left] = left, end_left += items[left].key >= pivot;
        }
        if (first_right == end_right) {
            first_right = end_right = 0;
            for (const int64_t end = right - count; right > end; right--)
                rights[end_right] = right, end_right += items[right].key <= pivot;
        }
        while (first_left < end_left && first_right < end_right)
            exchange(items + lefts[first_left++], items + rights[first_right++]);
        if (count < SHORT_RUN) break;
    }
    *low = first_left < end_left ? lefts[first_left] : left;
    *high = first_right < end_right ? rights[first_right] : right;
}

/* Gives the size of the lower part. */
static int64_t partition(item *items, int64_t size) {
    item *a = items + 1, *b = items + size / 2, *c = items + size - 1;
    if (a->key >= b->key) {
        item *other = a;
        a = b, b = other;
    }
    exchange(items, b->key < c->key ? b : a->key < c->key ? c : a);
    int64_t pivot = items->key, low = 1, high = size - 1;
    exchange_in_blocks(items, pivot, &low, &high);
    for (;; low++, high--) {
        while (items[low].key < pivot) low++;
        while (pivot < items[high].key) high--;
        if (low >= high) return low;
        exchange(items + low, items + high);
    }
}

SOT_INLINE int depth_for(int64_t size) { return 2 * (63 - __builtin_clzll(size | 1)); }

static __attribute__((unused)) void sort(item *items, int64_t size, int depth) {
    for (; size > SHORT_RUN && depth; depth--) {
        int64_t lower = partition(items, size);
        sort(items + lower, size - lower, depth - 1);
        size = lower;
    }
    if (size <= SHORT_RUN) return sort_short_run(items, size);
    make_heap(items, size);
    sort_heap(items, size);
}

/* Puts the right item at `rank`, with none larger before it. */
static __attribute__((unused)) void select_rank(item *items, int64_t size, int64_t rank) {
    for (int depth = depth_for(size); size > 3 && depth; depth--) {
        int64_t lower = partition(items, size);
        if (lower > rank)
            size = lower;
        else
            items += lower, size -= lower, rank -= lower;
    }
    if (size <= 3) return sort_short_run(items, size);
    make_heap(items, rank + 1);
    for (int64_t at = rank + 1; at < size; at++)
        if (items[at].key < items->key) trade(items, rank + 1, items + at);
    exchange(items, items + rank);
}

static __attribute__((unused)) void order_ties_by_place(item *items, int64_t size) {
    for (int64_t first = 0, end; first < size; first = end) {
        int64_t key = items[first].key;
        for (end = first; end < size && items[end].key == key; end++)
            items[end].key = items[end].place;
        sort(items + first, end - first, depth_for(end - first));
    }
}

/* Puts the least `count` items first, in order. */
SOT_INLINE void sort_least(item *items, int64_t size, int64_t count) {
    make_heap(items, count);
    for (int64_t at = count; count && at < size; at++)
        if (items[at].key < items->key) trade(items, count, items + at);
    sort_heap(items, count);
}

SOT_INLINE int is_by_heap(int method, int64_t size, int64_t count) {
    return (method == SOT_TOP || method == SOT_TOP_UNSORTED) && count * FEW < size;
}

/* By a method of sot_ranking. A stable sort leaves only the places intact. */
SOT_INLINE void order_items(item *items, int64_t size, int64_t count, int method) {
    if (is_by_heap(method, size, count)) {
        sort_least(items, size, count);
    } else if (method == SOT_TOP || method == SOT_TOP_UNSORTED) {
        select_rank(items, size, count - 1);
        if (method == SOT_TOP) sort(items, count - 1, depth_for(count - 1));
    } else {
        sort(items, size, depth_for(size));
        if (method == SOT_STABLE) order_ties_by_place(items, size);
    }
}

#endif
