/* Sorts items, each a key and the place that it came from.
 *
 * Paddle leaves the order of equal elements to its C++ library, and programs can see that order. So
 * this makes the same choices as GNU's: quicksort on a median of three down to runs of 16, heapsort
 * where that goes too deep, and a heap for a few of many.
 */
#ifndef SOT_ITEMS_H
#define SOT_ITEMS_H

#include "kernels.h"

enum { SHORT_RUN = 16, FEW = 64 };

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

static __attribute__((unused)) void insertion_sort(item *items, int64_t size) {
    for (int64_t next = 1; next < size; next++) {
        item new = items[next];
        int64_t at = next;
        for (; at > 0 && new.key < items[at - 1].key; at--) items[at] = items[at - 1];
        items[at] = new;
    }
}

/* Gives the size of the lower part. */
static int64_t partition(item *items, int64_t size) {
    item *a = items + 1, *b = items + size / 2, *c = items + size - 1;
    if (a->key >= b->key) {
        item *other = a;
        a = b, b = other;
    }
    exchange(items, b->key < c->key ? b : a->key < c->key ? c : a);
    for (int64_t pivot = items->key, low = 1, high = size - 1;; low++, high--) {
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
    if (size <= SHORT_RUN) return insertion_sort(items, size);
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
    if (size <= 3) return insertion_sort(items, size);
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
