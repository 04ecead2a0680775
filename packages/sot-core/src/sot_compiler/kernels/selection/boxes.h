/* What the two kinds of suppression share. A box is its left, top, right and bottom. */
#ifndef SOT_BOXES_H
#define SOT_BOXES_H

#include "real.h"
#include "sort/items.h"

/* Never fused with an addition: an overlap is compared with a threshold, so its last bit counts. */
SOT_INLINE real times(real a, real b) {
    volatile real product = a * b;
    return product;
}

SOT_INLINE item by_falling(double score, int64_t place) { return (item){~key_of_real(score), place}; }

#endif
