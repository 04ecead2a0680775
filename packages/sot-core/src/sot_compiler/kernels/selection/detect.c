/* A detector's last step: suppression within each class, and then the best of each image. A box
 * that overlaps a better one is dropped, as in multiclass_nms3, or loses score, as in matrix_nms.
 */
#include <math.h>

#include "selection/boxes.h"

typedef struct {
    int64_t class, box;
    real score;
} finding;

/* One image, and the room to work on it. */
typedef struct {
    const sot_detection *how;
    const real *boxes;
    item *items;
    finding *found;
    real *worst_overlaps;
    int64_t count;
} search;

static real area(const real *box, real edge) {
    return box[2] < box[0] || box[3] < box[1] ? 0 : times(box[2] - box[0] + edge, box[3] - box[1] + edge);
}

static real shared_extent(const real *a, const real *b, real edge) {
    return (b[2] < a[2] ? b[2] : a[2]) - (a[0] < b[0] ? b[0] : a[0]) + edge;
}

/* Their intersection over their union. */
static real overlap(const search *s, int64_t first, int64_t second) {
    const real *a = s->boxes + 4 * first, *b = s->boxes + 4 * second, edge = !s->how->is_normalized;
    if (b[0] > a[2] || b[2] < a[0] || b[1] > a[3] || b[3] < a[1]) return 0;
    real shared = times(shared_extent(a, b, edge), shared_extent(a + 1, b + 1, edge));
    return shared / (area(a, edge) + area(b, edge) - shared);
}

static int64_t at_most(int64_t limit, int64_t count) { return limit < 0 ? count : min(limit, count); }

static void drop_overlapping(search *s, int64_t class, const real *scores, int64_t size) {
    const finding *first = s->found + s->count;
    real allowed = s->how->overlap;
    order_items(s->items, size, size, SOT_STABLE);
    for (int64_t next = 0; next < at_most(s->how->most_in_class, size); next++) {
        const int64_t box = s->items[next].place;
        const finding *kept = first, *end = s->found + s->count;
        while (kept < end && overlap(s, box, kept->box) <= allowed) kept++;
        if (kept < end) continue;
        s->found[s->count++] = (finding){class, box, scores[box]};
        if (s->how->overlap_decay < 1 && allowed > 0.5) allowed *= s->how->overlap_decay;
    }
}

/* A better box counts for less if it is overlapped itself, by `worst`. */
static real decay(const sot_detection *how, real shared, real worst) {
    if (how->method == SOT_DECAY_LINEAR) return (1.0 - shared) / (1.0 - worst);
    real power = (times(worst, worst) - times(shared, shared)) * how->sigma;
    return sizeof(real) == 4 ? expf(power) : exp(power);
}

static void decay_overlapping(search *s, int64_t class, const real *scores, int64_t size) {
    const int64_t count = at_most(s->how->most_in_class, size);
    sort_least(s->items, size, count);
    for (int64_t next = 0; next < count; next++) {
        const int64_t box = s->items[next].place;
        real worst = 0, factor = 1;
        for (int64_t better = 0; better < next; better++) {
            real shared = overlap(s, box, s->items[better].place);
            real each = decay(s->how, shared, s->worst_overlaps[better]);
            if (worst < shared) worst = shared;
            if (each < factor) factor = each;
        }
        s->worst_overlaps[next] = worst;
        real score = factor * scores[box];
        if (next ? !(score <= s->how->least_decayed) : score > s->how->least_decayed)
            s->found[s->count++] = (finding){class, box, score};
    }
}

/* Leaves in `items` the findings that remain, in the order of the result. */
static int64_t choose_best(search *s) {
    const int drops = s->how->method == SOT_DROP;
    const int64_t count = at_most(s->how->most_in_image, s->count);
    for (int64_t at = 0; at < s->count; at++)
        s->items[at] = by_falling(drops ? (float)s->found[at].score : s->found[at].score, at);
    if (!drops) {
        sort_least(s->items, s->count, count);
    } else if (count < s->count) {
        order_items(s->items, s->count, s->count, SOT_STABLE);
        for (int64_t at = 0; at < count; at++) s->items[at].key = s->found[s->items[at].place].class * count + at;
        order_items(s->items, count, count, SOT_UNSTABLE);
    }
    return count;
}

SOT_EXPORT int sot_entry(const sot_detection *d) {
    const int64_t most = d->classes * at_most(d->most_in_class, d->size), items = max(most, d->size);
    const int64_t bytes = items * sizeof(item) + most * sizeof(finding) + d->size * sizeof(real);
    search s = {d, .items = sot_runtime->scratch(SOT_WORKSPACE, bytes)};
    if (!s.items) return 1;
    s.found = (finding *)(s.items + items), s.worst_overlaps = (real *)(s.found + most);
    real *row = d->rows;
    int32_t *place = d->places;
    for (int64_t image = 0; image < d->images; image++) {
        s.boxes = (const real *)d->boxes + 4 * image * d->size, s.count = 0;
        for (int64_t class = 0; class < d->classes; class++) {
            if (class == d->background) continue;
            const real *scores = (const real *)d->scores + (image * d->classes + class) * d->size;
            int64_t size = 0;
            for (int64_t box = 0; box < d->size; box++)
                if (d->method == SOT_DROP ? scores[box] > d->least_score : !(scores[box] <= d->least_score))
                    s.items[size++] = by_falling(scores[box], box);
            (d->method == SOT_DROP ? drop_overlapping : decay_overlapping)(&s, class, scores, size);
        }
        d->counts[image] = choose_best(&s);
        for (int64_t at = 0; at < d->counts[image]; at++, row += 6) {
            const finding *best = s.found + s.items[at].place;
            row[0] = best->class, row[1] = best->score;
            __builtin_memcpy(row + 2, s.boxes + 4 * best->box, 4 * sizeof(real));
            *place++ = image * d->size + best->box;
        }
    }
    return 0;
}
