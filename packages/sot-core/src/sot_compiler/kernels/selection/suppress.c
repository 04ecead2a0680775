/* Greedy suppression among one list of boxes, as paddle.vision.ops.nms does it. */
#include "selection/boxes.h"

static real shared_extent(const real *a, const real *b) {
    real extent = (a[2] < b[2] ? a[2] : b[2]) - (a[0] > b[0] ? a[0] : b[0]);
    return extent > 0 ? extent : 0;
}

static int overlaps(const real *a, const real *b, float threshold) {
    real shared = times(shared_extent(a, b), shared_extent(a + 1, b + 1));
    real both = times(a[2] - a[0], a[3] - a[1]) + times(b[2] - b[0], b[3] - b[1]);
    return shared / (both - shared) > threshold;
}

/* Moves the survivors to the front, and gives their number. */
static int64_t survivors(const sot_suppression *s, item *items, int64_t size) {
    const real *boxes = s->boxes;
    int64_t count = 0;
    if (s->scores) order_items(items, size, size, SOT_UNSTABLE);
    for (int64_t next = 0; next < size; next++) {
        int64_t kept = 0;
        while (kept < count && !overlaps(boxes + 4 * items[kept].place, boxes + 4 * items[next].place, s->overlap)) kept++;
        if (kept == count) items[count++] = items[next];
    }
    return count;
}

static item candidate_at(const sot_suppression *s, int64_t place) {
    return by_falling(s->scores ? ((const real *)s->scores)[place] : 0, place);
}

static int64_t survivors_by_category(const sot_suppression *s, item *items) {
    int64_t *is_kept = s->places, count = 0;
    for (int64_t place = 0; place < s->size; place++) is_kept[place] = 0;
    for (const int64_t *category = s->categories; category < s->categories + s->category_count; category++) {
        int64_t size = 0;
        for (int64_t place = 0; place < s->size; place++)
            if (s->labels[place] == *category) items[size++] = candidate_at(s, place);
        for (size = survivors(s, items, size); size--;) is_kept[items[size].place] = 1;
    }
    for (int64_t place = 0; place < s->size; place++)
        if (is_kept[place]) items[count++] = candidate_at(s, place);
    int64_t wanted = s->most < 0 ? count : min(s->most, count);
    if (wanted) order_items(items, count, wanted, s->most < 0 ? SOT_UNSTABLE : SOT_TOP);
    return wanted;
}

SOT_EXPORT int sot_entry(const sot_suppression *s) {
    item *items = sot_runtime->scratch(SOT_WORKSPACE, s->size * sizeof(item));
    if (!items) return 1;
    for (int64_t place = 0; !s->labels && place < s->size; place++) items[place] = candidate_at(s, place);
    *s->count = s->labels ? survivors_by_category(s, items) : survivors(s, items, s->size);
    for (int64_t at = 0; at < *s->count; at++) s->places[at] = items[at].place;
    return 0;
}
