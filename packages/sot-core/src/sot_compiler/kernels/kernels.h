/* What generated code and the hand-written kernels know of each other.
 *
 * Each kernel is a library of its own with one entry, `int sot_entry(const arguments *)`, which
 * returns 1 if it ran out of memory. Callers reach it through a pointer that the toolchain declares
 * with SOT_IMPORT and fills after loading, so that nothing waits for anything else to be built.
 * Sizes and strides count elements. But a tensor that is "narrow" is stored in bfloat16, and has an
 * even number of channels or columns. Its strides and offsets count words of two elements, so that
 * code which only cuts, copies or pads it need not know.
 */
#ifndef SOT_KERNELS_H
#define SOT_KERNELS_H

#include "selection/selection.h"
#include "vector.h"

#define SOT_IMPORT(name) SOT_EXPORT int (*name)(const void *arguments)

/* ---- Threads and scratch memory (threads.c) ---- */

typedef void sot_body(void *context, int64_t begin, int64_t end);

/* A kernel may call another while it holds scratch memory, so each use has a slot. */
enum sot_slot {
    SOT_PACKED_A,
    SOT_PACKED_B,
    SOT_PARTIAL_SUMS,
    SOT_IMAGE,
    SOT_FILTERS,
    SOT_OFFSETS,
    SOT_WORKSPACE,
    SOT_DOUBTS,
    SOT_CENTRES,
    SOT_WIDENED,
    SOT_SLOTS
};

typedef struct {
    int (*threads)(void);
    void (*parallel)(int64_t count, sot_body *body, void *context);
    /* The calling thread's buffer for the slot, valid until it asks again; NULL without memory. */
    void *(*scratch)(enum sot_slot slot, int64_t bytes);
    int64_t level2_bytes;
    /* In place of Paddle's count, from now on. 0 is one for each core that the process may use. */
    void (*set_threads)(int count);
    /* Call it after a run, with no scratch memory in use. Frees what is large and lies idle. */
    void (*trim)(void);
} sot_services;

SOT_EXPORT const sot_services *sot_runtime;

/* Handing work to another core and fetching its results back costs a few microseconds. */
#define SOT_PARALLEL_CYCLES 30000

SOT_INLINE int sot_threads(void) { return sot_runtime->threads(); }

/* Runs body over [0, count) in pieces. `cost` is roughly the cycles that the whole takes. */
SOT_INLINE void sot_parallel(int64_t count, int64_t cost, sot_body *body, void *context) {
    if (cost >= SOT_PARALLEL_CYCLES && count > 1)
        sot_runtime->parallel(count, body, context);
    else if (count > 0)
        body(context, 0, count);
}

/* ---- Arguments of the kernels ---- */

/* Paddle's relu turns NaN into 0, which a clamp does not. */
enum sot_activation { SOT_IDENTITY, SOT_RELU, SOT_CLAMP, SOT_HARDSWISH, SOT_SILU, SOT_GELU };

/* out = activation((sum + bias[column]) * scale[column] + shift[column] + addend[row, column])
 *       * gain[column] + offset[column].
 * Each step is optional, and is rounded as eager rounds it. */
typedef struct {
    const void *bias, *scale, *shift;
    const void *gain, *offset; /* Only after an activation. */
    const void *addend; /* Laid out as out. Only for packed.c may it be out itself. */
    enum sot_activation activation;
    int is_rough;     /* Whether SiLU and GELU need only the accuracy of bfloat16. */
    double low, high; /* Of the clamp. */
} sot_epilogue;

/* Element (i, j) is data[i * row + j * column]. Tables of offsets may stand in for the products. */
typedef struct {
    void *data;
    int64_t row, column;
    const int64_t *rows, *columns;
} sot_matrix;

/* Rows of memory that will be needed next, which tile.c fetches little by little. */
typedef struct {
    const char *row;
    int64_t rows, bytes, stride;
    int64_t pace; /* The cache lines to fetch for each SOT_FETCH_STEPS steps of a whole tile. */
    int64_t done; /* The bytes of this row that have been fetched. */
} sot_ahead;

#define SOT_FETCH_STEPS 16

/* Of a row of 8-bit codes: an element is (code - SOT_CODE_BIAS) * scale + offset. */
typedef struct {
    float scale, offset;
} sot_grid;

/* What a product with packed weights does to its left operand: see gemm/rounding.h. */
enum sot_rounding { SOT_KEEP_WIDE, SOT_MAY_ROUND, SOT_IS_ROUNDED };

/* Which of a kernel's tensors are narrow: the left operand or image; the result with its addend. */
typedef struct {
    int in, out;
} sot_storage;

/* c[m, n] = epilogue(a[m, k] @ b[k, n]), for the routines of gemm/. */
typedef struct {
    int64_t m, n, k;
    sot_matrix a, b, c;
    sot_epilogue epilogue;
    int64_t b_panel; /* If not 0, b is packed in panels, or groups, that lie this far apart. */
    sot_ahead *ahead; /* Given if there is memory to fetch meanwhile. */
    int accumulates;  /* For tile.c and packed.c: the sums go on from what c holds. */
    int streams;      /* For tile.c: b is read along its rows, which needs no fetching. */
    /* The rest is for packed weights. */
    int64_t run; /* Each of a.columns starts so many neighbouring columns. */
    enum sot_rounding rounding;
    const float *factors;  /* For each column of a: it is multiplied by them as it is rounded. */
    const float *offsets;  /* And then these are added. */
    const void *wide;      /* For centred.c: b once more, in bfloat16 and without the factors. */
    const sot_grid *grids; /* For each row of an a that is rounded to 8 bits. */
    sot_storage narrow;    /* For packed.c. */
} sot_product;

#define SOT_BATCH_RANK 3

typedef struct {
    sot_product product;
    int (*multiply)(const void *product); /* The kernel for one block: tile.c or dot.c. */
    int in_place;                         /* The operands need no blocks and no packing. */
    int batch_rank;
    struct {
        int64_t size, a, b, c;
    } batch[SOT_BATCH_RANK];
} sot_gemm;

/* The product of a convolution's first group, and how far each operand moves to the next group. */
typedef struct {
    sot_product product;
    int64_t count, a, b, c;
} sot_groups;

/* out[item] = the matrix in[item], packed as gemm/packed.h describes. */
typedef struct {
    void *out;
    int64_t items, k, n, item;
    sot_matrix in;
} sot_packing;

/* out[i] = column indices[i] of a packed matrix; or column i, without indices. */
typedef struct {
    float *out;
    const void *packed;
    const int64_t *indices;
    int64_t count, k;
} sot_columns;

#define SOT_COPY_RANK 6

typedef struct {
    void *out;
    const void *in;
    int rank;
    struct {
        int64_t size, out, in;
    } axes[SOT_COPY_RANK];
} sot_copy;

/* One spatial axis of a convolution or a pooling, in the forward direction. */
typedef struct {
    int64_t in, out, size, stride, padding, dilation;
} sot_window;

/* y = conv(x, weight). The kernel's variant says which of the three it writes. */
typedef struct {
    void *x, *weight, *y;
    int64_t batch, in_channels, out_channels, groups;
    sot_window h, w;
    struct {
        int64_t image, channel, row, column;
    } x_stride; /* y is dense and channels-last, and so is x when it is written. */
    sot_epilogue epilogue;
    int (*narrow_groups)(const void *groups); /* groups.c, if it suits groups that fit a vector. */
    const void *transformed;                  /* For packed_winograd.c and sliding.c. */
    enum sot_rounding rounding;               /* These three as for a product. */
    const float *factors;
    const void *wide;
    int (*multiply)(const void *product); /* For packed_conv.c, if it is not the format's own. */
    sot_storage narrow;                   /* For packed_conv.c and sliding.c. */
} sot_conv;

/* The pointwise product's a is the depthwise convolution's y, which is in no tensor. */
typedef struct {
    sot_conv depthwise;
    sot_product pointwise;
    int (*convolve)(const void *conv), (*multiply)(const void *product);
} sot_separable;

enum sot_pool_kind { SOT_POOL_MAX, SOT_POOL_SUM };

/* y = pool(x); or, if dx is given, y holds the gradient. */
typedef struct {
    enum sot_pool_kind kind;
    void *x, *y, *dx;
    int64_t batch, channels;
    sot_window h, w;
    int is_narrow; /* x and y, if there is no gradient. */
} sot_pooling;

/* y[region] = the bins of x[images[region]] within spans[region]: left, top, width and height. */
typedef struct {
    const void *x, *spans;
    const int64_t *images;
    void *y;
    int64_t count, channels, height, width, rows, columns;
    int64_t samples; /* Along each side of a bin; 0 is one for each pixel. */
} sot_regions;

/* places[row] = where the first `count` elements of x[row] are, once that is in order. */
typedef struct {
    const void *x;
    int64_t *places;
    int64_t rows, length, count;
    enum { SOT_RANKS_FLOAT32, SOT_RANKS_FLOAT64, SOT_RANKS_INT64 } type;
    enum { SOT_UNSTABLE, SOT_STABLE, SOT_TOP, SOT_TOP_UNSORTED } method;
    int descending;
} sot_ranking;

#define SOT_FUTURE (-1e4f)

typedef struct {
    float *data;
    int64_t batch, head, row, column;
} sot_heads;

/* out = softmax((keep ? q @ k^T * scale : 0) + mask) @ v; or, if dout is given, the three
 * gradients. The mask is optional, and so is keep if there is a mask. */
typedef struct {
    int64_t batch, heads, key_heads, queries, keys, depth, value_depth;
    sot_heads q, k, v, mask, keep, out, dout, dq, dk, dv;
    float *stats; /* Each query's largest score, and the inverse of its sum of weights. */
    float scale;
    int causal;            /* In place of a mask: SOT_FUTURE is added for the keys after a query. */
    int evens_masked_rows; /* Whether this Paddle's softmax is the vectorised one. */
} sot_attention;

#endif
