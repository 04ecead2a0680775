/* The arguments of the kernels that select by value. Each writes into room for the most that it
 * could select, and says how many it has. */
#ifndef SOT_SELECTION_H
#define SOT_SELECTION_H

#include <stdint.h>

typedef struct {
    const uint8_t *mask;
    int64_t *places, *count;
    int64_t size;
} sot_compaction;

/* Keeps each box that no earlier kept one overlaps. With scores, the best come first. With labels,
 * each of the listed categories is taken by itself, and the best `most` remain unless that is -1. */
typedef struct {
    const void *boxes, *scores;
    const int64_t *labels, *categories;
    int64_t *places, *count;
    int64_t size, category_count, most;
    float overlap;
} sot_suppression;

/* From boxes[image, box, 4] and scores[image, class, box] to rows of class, score and box. */
typedef struct {
    const void *boxes, *scores;
    void *rows;
    int32_t *places, *counts;
    int64_t images, classes, size;
    int64_t background, most_in_class, most_in_image;
    enum { SOT_DROP, SOT_DECAY_LINEAR, SOT_DECAY_GAUSSIAN } method;
    int is_normalized; /* Otherwise a box includes its last row and column of pixels. */
    float least_score;
    float overlap, overlap_decay;  /* For SOT_DROP. */
    float least_decayed, sigma;    /* For the others. */
} sot_detection;

#endif
