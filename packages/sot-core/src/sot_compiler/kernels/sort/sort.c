/* Sorts each row, and gives the places of its elements. */
#include "sort/items.h"

SOT_INLINE item item_at(const sot_ranking *r, int64_t row, int64_t place) {
    int64_t at = row * r->length + place;
    int64_t key = r->type == SOT_RANKS_FLOAT32   ? key_of_real(((const float *)r->x)[at])
                  : r->type == SOT_RANKS_FLOAT64 ? key_of_real(((const double *)r->x)[at])
                                                 : ((const int64_t *)r->x)[at];
    return (item){r->descending ? ~key : key, place};
}

static void rank_row(const sot_ranking *r, int64_t row, item *items) {
    int64_t size = is_by_heap(r->method, r->length, r->count) ? r->count : r->length;
    for (int64_t at = 0; at < size; at++) items[at] = item_at(r, row, at);
    if (size < r->length) { /* As order_items would, without storing every item. */
        make_heap(items, size);
        for (int64_t at = size; at < r->length; at++) {
            item new = item_at(r, row, at);
            if (new.key < items->key) refill(items, size, 0, new);
        }
        sort_heap(items, size);
    } else {
        order_items(items, size, r->count, r->method);
    }
    for (int64_t at = 0; at < r->count; at++) r->places[row * r->count + at] = items[at].place;
}

typedef struct {
    const sot_ranking *ranking;
    int failed;
} job;

static void rank_rows(void *context, int64_t begin, int64_t end) {
    job *j = context;
    item *items = sot_runtime->scratch(SOT_WORKSPACE, j->ranking->length * sizeof(item));
    if (!items) j->failed = 1;
    for (int64_t row = begin; items && row < end; row++) rank_row(j->ranking, row, items);
}

SOT_EXPORT int sot_entry(const sot_ranking *r) {
    job j = {r, 0};
    sot_parallel(r->rows, r->rows * (4 * r->length + 100 * r->count), rank_rows, &j);
    return j.failed;
}
