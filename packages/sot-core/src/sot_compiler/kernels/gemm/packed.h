/* The layout of a packed matrix [k][n], which is the same for every target.
 *
 * It is made of 32-bit words, as [group][word][GROUP]: a group is GROUP columns, each a lane. The
 * variant names the format, which says what a column's words are. Zeros fill the last group.
 *
 *   float32     One for each row.
 *   bfloat16    One for each two rows, the even one in the low half.
 *   bytes       A scale, and the sum of the codes, as float32. Then one for each four rows, whose
 *               signed codes are its bytes. A weight is code * scale.
 *   int8, int4  For each BLOCK rows a header, and then their BITS-bit codes. A weight is
 *               code * scale + offset; the header's low and high halves are those two, as bfloat16.
 *               Rows p and p + PAIRS are pair p, whose codes lie at the same place in the two
 *               halves of a word: in word p / FIELDS, shifted by p % FIELDS * BITS.
 */
#ifndef SOT_PACKED_H
#define SOT_PACKED_H

#include "real.h"

enum { GROUP = 16, BLOCK = 32, PAIRS = BLOCK / 2 };

#if defined(SOT_INT8) || defined(SOT_INT4)
#define SOT_QUANTIZED
#ifdef SOT_INT8
enum { BITS = 8 };
#else
enum { BITS = 4 };
#endif
enum { FIELDS = 16 / BITS, LARGEST_CODE = (1 << BITS) - 1, BLOCK_WORDS = 1 + PAIRS / FIELDS };
#elif defined(SOT_BFLOAT16)
enum { BLOCK_WORDS = BLOCK / 2 };
#elif defined(SOT_BYTES)
enum { BLOCK_WORDS = BLOCK / 4 };
#else
enum { BLOCK_WORDS = BLOCK };
#endif

#ifdef SOT_BYTES
enum { HEADER_WORDS = 2 };
#else
enum { HEADER_WORDS = 0 };
#endif

/* The routine that multiplies by this format. */
#if defined(SOT_INT8)
#define PACKED_PRODUCT sot_quantized_int8
#elif defined(SOT_INT4)
#define PACKED_PRODUCT sot_quantized_int4
#elif defined(SOT_BFLOAT16)
#define PACKED_PRODUCT sot_packed_bfloat16
#elif defined(SOT_BYTES)
#define PACKED_PRODUCT sot_packed_bytes
#else
#define PACKED_PRODUCT sot_packed_float32
#endif

/* What a range of values counts as at least, since the inverse of less would overflow. */
#define SMALLEST_RANGE 1e-33f

/* Of a column of k rows. */
SOT_INLINE int64_t words_in(int64_t k) {
#ifdef SOT_QUANTIZED
    return ceil_div(k, BLOCK) * BLOCK_WORDS;
#else
    return HEADER_WORDS + ceil_div(k * BLOCK_WORDS, BLOCK);
#endif
}

/* Where a column's first word lies, given the words of a whole group. */
SOT_INLINE int64_t column_start(int64_t column, int64_t group_words) {
    return (uint64_t)column / GROUP * group_words + (uint64_t)column % GROUP;
}

/* Paddle's relu turns NaN into 0. That would hide a NaN scale, which has spoilt other sums too. */
SOT_INLINE sot_epilogue showing_nan(sot_epilogue e) {
    if (e.activation == SOT_RELU) e.activation = SOT_CLAMP, e.low = 0, e.high = SOT_INFINITY;
    return e;
}

#endif
