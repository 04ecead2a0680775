/* The transforms of Winograd's F(4x4, 3x3), on a vector of channels at a time. */
#ifndef SOT_WINOGRAD_H
#define SOT_WINOGRAD_H

#include "real.h"

/* The polynomials are evaluated at 0, +-P, +-Q and infinity. These lose fewer bits than 1 and 2. */
#define P ((real)0.625)
#define Q ((real)1.5)
/* Lagrange's denominators. They are applied to the outputs, which are fewer than weights. */
#define AT_0 (1 / (P * P * Q * Q))
#define AT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define AT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))

enum { TILE = 4, SIDE = 6, PLANES = SIDE * SIDE, TAPS = 9 };

/* ---- The transforms along one axis, from in[i * from] to out[i * to] ---- */

SOT_INLINE void spread_image(vec *out, int to, const vec *in, int from) {
    vec even_p = in[4 * from] - Q * Q * in[2 * from], odd_p = in[3 * from] - Q * Q * in[from];
    vec even_q = in[4 * from] - P * P * in[2 * from], odd_q = in[3 * from] - P * P * in[from];
    out[0] = even_p - P * P * (in[2 * from] - Q * Q * in[0]);
    out[to] = even_p + P * odd_p, out[2 * to] = even_p - P * odd_p;
    out[3 * to] = even_q + Q * odd_q, out[4 * to] = even_q - Q * odd_q;
    out[5 * to] = (in[5 * from] - Q * Q * in[3 * from]) - P * P * odd_p;
}

SOT_INLINE void spread_filter(vec *out, int to, const vec *in, int from) {
    vec even_p = in[0] + P * P * in[2 * from], even_q = in[0] + Q * Q * in[2 * from];
    out[0] = in[0], out[5 * to] = in[2 * from];
    out[to] = even_p + P * in[from], out[2 * to] = even_p - P * in[from];
    out[3 * to] = even_q + Q * in[from], out[4 * to] = even_q - Q * in[from];
}

SOT_INLINE void collect_image(vec *out, int to, const vec *in, int from) {
    vec even_p = in[from] + in[2 * from], odd_p = in[from] - in[2 * from];
    vec even_q = in[3 * from] + in[4 * from], odd_q = in[3 * from] - in[4 * from];
    out[0] = AT_0 * in[0] + AT_P * even_p + AT_Q * even_q;
    out[to] = AT_P * P * odd_p + AT_Q * Q * odd_q;
    out[2 * to] = AT_P * P * P * even_p + AT_Q * Q * Q * even_q;
    out[3 * to] = in[5 * from] + AT_P * P * P * P * odd_p + AT_Q * Q * Q * Q * odd_q;
}

/* The transpose of collect_image. */
SOT_INLINE void spread_gradient(vec *out, int to, const vec *in, int from) {
    vec even_p = AT_P * in[0] + AT_P * P * P * in[2 * from];
    vec odd_p = in[from] + P * P * in[3 * from];
    vec even_q = AT_Q * in[0] + AT_Q * Q * Q * in[2 * from];
    vec odd_q = in[from] + Q * Q * in[3 * from];
    out[0] = AT_0 * in[0], out[5 * to] = in[3 * from];
    out[to] = even_p + AT_P * P * odd_p, out[2 * to] = even_p - AT_P * P * odd_p;
    out[3 * to] = even_q + AT_Q * Q * odd_q, out[4 * to] = even_q - AT_Q * Q * odd_q;
}

/* The transpose of spread_filter. */
SOT_INLINE void collect_filter(vec *out, int to, const vec *in, int from) {
    vec even_p = in[from] + in[2 * from], even_q = in[3 * from] + in[4 * from];
    out[0] = in[0] + even_p + even_q;
    out[to] = P * (in[from] - in[2 * from]) + Q * (in[3 * from] - in[4 * from]);
    out[2 * to] = in[5 * from] + P * P * even_p + Q * Q * even_q;
}

#define EACH(i, count) SOT_UNROLL for (int i = 0; i < (count); i++)

/* Transforms a square of `size`, whose (i, j) is `element`, and stores it in the planes. */
#define SPREAD(transform, size, element, planes, plane)           \
    do {                                                          \
        vec line[SIDE], half[SIDE][size];                         \
        EACH(j, size) {                                           \
            EACH(i, size) line[i] = (element);                    \
            transform(&half[0][j], size, line, 1);                \
        }                                                         \
        real *next = (planes);                                    \
        EACH(i, SIDE) {                                           \
            transform(line, 1, half[i], 1);                       \
            EACH(j, SIDE) store(next, line[j]), next += (plane);  \
        }                                                         \
    } while (0)

/* Loads from the planes, and transforms them to the square out[size][size]. */
#define COLLECT(transform, size, out, planes, plane)              \
    do {                                                          \
        vec line[SIDE], half[SIDE][size];                         \
        const real *next = (planes);                              \
        EACH(i, SIDE) {                                           \
            EACH(j, SIDE) line[j] = load(next), next += (plane);  \
            transform(half[i], 1, line, 1);                       \
        }                                                         \
        EACH(j, size) transform(&out[0][j], size, &half[0][j], size); \
    } while (0)

#endif
