/* What the hand-written kernels share. Each is written for `real`, and built for each dtype. */
#ifndef SOT_REAL_H
#define SOT_REAL_H

#include "kernels.h"
#include "vmath.h"

#ifdef SOT_FLOAT64
typedef double real;
typedef vd vec;
typedef vl mask;
#define LANES VD
#define VEC(name) vd_##name
#define SHUFFLE VD_SHUFFLE
#define LANE_LIST VD_LANES
#define FOLD(v, combine) SOT_FOLD(v, VD, combine)
#define KERNEL(name) sot_##name##_float64
#else
typedef float real;
typedef vf vec;
typedef vi mask;
#define LANES VF
#define VEC(name) vf_##name
#define SHUFFLE VF_SHUFFLE
#define LANE_LIST VF_LANES
#define FOLD(v, combine) SOT_FOLD(v, VF, combine)
#define KERNEL(name) sot_##name##_float32
#endif

#define load VEC(load)
#define store VEC(store)
#define splat VEC(splat)
#define fmadd VEC(fma)
#define transpose VEC(transpose)

/* The tile of a product that stays in registers: TILE_ROWS by PANEL. */
enum {
    TILE_ROWS = 6,
    TILE_VECTORS = SOT_REGISTERS / 8,
    PANEL = TILE_VECTORS * LANES,
    LINE = 64 / sizeof(real),
};

#define NOINLINE static __attribute__((noinline, unused))

SOT_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
SOT_INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
SOT_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SOT_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* The size, a multiple of `unit`, that cuts `total` evenly into pieces of about `limit` at most. */
SOT_INLINE int64_t even_piece(int64_t total, int64_t limit, int64_t unit) {
    if (total <= limit) return round_up(max(total, 1), unit);
    return round_up(ceil_div(total, ceil_div(total, max(limit / unit, 1) * unit)), unit);
}

/* Roughly the cycles that so many multiply-adds take. */
SOT_INLINE int64_t fma_cycles(int64_t count) { return count / (2 * LANES); }

/* Rows of `count` elements, to be fetched while tile.c does so many multiply-adds. */
SOT_INLINE sot_ahead fetching(const real *data, int64_t rows, int64_t count, int64_t stride,
                              int64_t work) {
    const int64_t bytes = count * sizeof(real) + (uintptr_t)data % 64;
    const int64_t turns = work / (SOT_FETCH_STEPS * TILE_ROWS * PANEL) + 1;
    const int64_t pace = min(ceil_div(rows * ceil_div(bytes, 64), turns), SOT_FETCH_STEPS);
    return (sot_ahead){(const char *)data - (uintptr_t)data % 64, rows, bytes,
                       stride * sizeof(real), pace};
}

static inline int has_extension(int extension) {
    static int known = -1;
    int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (found < 0) __atomic_store_n(&known, found = sot_find_extensions(), __ATOMIC_RELAXED);
#ifdef SOT_ONLY_EXTENSIONS
    found &= SOT_ONLY_EXTENSIONS;
#endif
    return found & extension & SOT_POSSIBLE_EXTENSIONS;
}

SOT_INLINE real *scratch(enum sot_slot slot, int64_t count) {
    return sot_runtime->scratch(slot, count * (int64_t)sizeof(real));
}

/* Keeps the compiler from loading a vector again for each of its uses. */
SOT_INLINE vec in_register(vec v) {
    SOT_IN_REGISTER(v);
    return v;
}

/* A whole vector, or only the n > 0 lanes that are left. */
SOT_INLINE vec load_upto(const real *p, int64_t n) {
    return n >= LANES ? load(p) : VEC(load_n)(p, n);
}

SOT_INLINE void store_upto(real *p, vec v, int64_t n) {
    if (n >= LANES)
        store(p, v);
    else
        VEC(store_n)(p, v, n);
}

/* The same with no branch where that is free, for the edge of a tile. */
#define IS_PARTIAL(n) (SOT_HAS_FREE_MASKS && !__builtin_constant_p(n))

SOT_INLINE vec load_lanes(const real *p, int64_t n) {
    return IS_PARTIAL(n) ? VEC(load_n)(p, min(n, LANES)) : load_upto(p, n);
}

SOT_INLINE void store_lanes(real *p, vec v, int64_t n) {
    IS_PARTIAL(n) ? VEC(store_n)(p, v, min(n, LANES)) : store_upto(p, v, n);
}

/* The same for the lanes from element i of a row, which may be narrow. */
SOT_INLINE vec load_stored(const real *row, int64_t i, int64_t n, const int is_narrow) {
#ifndef SOT_FLOAT64
    if (is_narrow) return vf_load_bfloat16((const uint16_t *)row + i, min(n, VF));
#endif
    return load_lanes(row + i, n);
}

SOT_INLINE void store_stored(real *row, int64_t i, vec v, int64_t n, const int is_narrow) {
#ifndef SOT_FLOAT64
    if (is_narrow) return vf_store_bfloat16((uint16_t *)row + i, v, min(n, VF));
#endif
    store_lanes(row + i, v, n);
}

/* out[j * out_row + i] = in[i * in_row + j], for one square of LANES. */
SOT_INLINE void transpose_square(real *out, int64_t out_row, const real *in, int64_t in_row) {
    vec rows[LANES];
    SOT_UNROLL for (int i = 0; i < LANES; i++) rows[i] = load(in + i * in_row);
    transpose(rows);
    SOT_UNROLL for (int j = 0; j < LANES; j++) store(out + j * out_row, rows[j]);
}

/* The same for any number of rows and columns of `in`. */
NOINLINE void transpose_matrix(real *out, int64_t out_row, const real *in, int64_t in_row,
                               int64_t rows, int64_t columns) {
    if (rows < LANES || columns < LANES) {
        for (int64_t j = 0; j < columns; j++) {
            int64_t i = 0;
            for (; i + LANES <= rows; i += LANES)
                store(out + j * out_row + i, VEC(gather)(in + i * in_row + j, in_row));
            for (; i < rows; i++) out[j * out_row + i] = in[i * in_row + j];
        }
        return;
    }
    /* The last square of each side overlaps the one before it. */
    for (int64_t top = 0; top < rows; top += LANES)
        for (int64_t left = 0; left < columns; left += LANES) {
            int64_t i = min(top, rows - LANES), j = min(left, columns - LANES);
            transpose_square(out + j * out_row + i, out_row, in + i * in_row + j, in_row);
        }
}

SOT_INLINE void copy_run(real *out, const real *in, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store(out + i, load(in + i));
    if (i < count) VEC(store_n)(out + i, VEC(load_n)(in + i, count - i), count - i);
}

SOT_INLINE void widen_run(real *out, const real *narrow, int64_t count) {
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES)
        store_upto(out + i, load_stored(narrow, i, left, 1), left);
}

SOT_INLINE void add_run(real *out, const real *in, int64_t count) {
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES)
        store_upto(out + i, load_upto(out + i, left) + load_upto(in + i, left), left);
}

SOT_INLINE void clear_run(real *out, int64_t count) {
    __builtin_memset(out, 0, (size_t)count * sizeof(real));
}

SOT_INLINE vec absolute(vec value) { return (vec)((mask)value & ~(mask)splat(-0.0)); }

SOT_INLINE vec clamp(vec value, real low, real high) {
    return VEC(min)(splat(high), VEC(max)(splat(low), value));
}

/* Keeps the compiler from fusing a product with the sum that follows it. */
SOT_INLINE vec rounded(vec v) {
    SOT_OPAQUE(v);
    return v;
}

SOT_INLINE vec hardswish(vec value) { return clamp(value + 3, 0, 6) * value * ((real)1 / 6); }

/* These take too much code to repeat for each vector of a tile. Only float32 is given them. */
NOINLINE void activate_slowly(vec *values, int64_t count, const sot_epilogue *e) {
#ifndef SOT_FLOAT64
#define EACH_SPILLED for (vec *x = values; x < values + count; x++)
    if (e->is_rough && e->activation == SOT_SILU)
        EACH_SPILLED *x = vf_rough_silu(*x);
    else if (e->is_rough)
        EACH_SPILLED *x = vf_rough_gelu(*x);
    else if (e->activation == SOT_SILU)
        EACH_SPILLED *x *= vf_sigmoid(*x);
    else
        EACH_SPILLED *x *= vf_erf(*x * 0.70710678f) * 0.5f + 0.5f;
#endif
}

/* Applies an epilogue to a tile in registers, whose vectors EACH_ROW EACH_VECTOR walks. The last
 * two arguments load from `from`: a vector's columns, and its place in a matrix laid out as out. */
#define FINISH_TILE(e, sum, columns, elements) \
    FINISH_TILE_WITH(e, sum, columns, EACH_ROW EACH_VECTOR sum += elements)
/* The same, with a statement that adds the addend. */
#define FINISH_TILE_WITH(e, sum, columns, add_elements)                             \
    do {                                                                            \
        const real *from;                                                           \
        ADD_COLUMNS((e)->bias, sum, columns);                                       \
        SCALE_COLUMNS((e)->scale, sum, columns);                                    \
        ADD_COLUMNS((e)->shift, sum, columns);                                      \
        if ((from = (e)->addend)) { add_elements; }                                 \
        if ((e)->activation == SOT_IDENTITY) break;                                 \
        if ((e)->activation == SOT_RELU) {                                          \
            EACH_ROW EACH_VECTOR sum = VEC(max)(sum, splat(0));                     \
        } else if ((e)->activation == SOT_HARDSWISH) {                              \
            EACH_ROW EACH_VECTOR sum = hardswish(sum);                              \
        } else if ((e)->activation == SOT_CLAMP) {                                  \
            EACH_ROW EACH_VECTOR sum = clamp(sum, (real)(e)->low, (real)(e)->high); \
        } else {                                                                    \
            vec spilled[32], *next = spilled;                                       \
            EACH_ROW EACH_VECTOR *next++ = sum;                                     \
            activate_slowly(spilled, next - spilled, e);                            \
            next = spilled;                                                         \
            EACH_ROW EACH_VECTOR sum = *next++;                                     \
        }                                                                           \
        SCALE_COLUMNS((e)->gain, sum, columns);                                     \
        ADD_COLUMNS((e)->offset, sum, columns);                                     \
    } while (0)
#define ADD_COLUMNS(vector, sum, columns) \
    if ((from = (vector))) EACH_VECTOR {  \
        const vec term = columns;         \
        EACH_ROW sum += term;             \
    }
#define SCALE_COLUMNS(vector, sum, columns)   \
    if ((from = (vector))) EACH_VECTOR {      \
        const vec factor = columns;           \
        EACH_ROW sum = rounded(sum * factor); \
    }

/* The epilogue of n lanes that start at `column`, and at `offset` in out. */
SOT_INLINE vec apply_epilogue(const sot_epilogue *e, vec value, int64_t column, int64_t offset,
                              int64_t n) {
#define EACH_ROW
#define EACH_VECTOR
    FINISH_TILE(e, value, load_upto(from + column, n), load_upto(from + offset, n));
#undef EACH_ROW
#undef EACH_VECTOR
    return value;
}

/* The epilogue of the part of out that starts at `column`, and at `offset`. */
SOT_INLINE sot_epilogue epilogue_from(sot_epilogue e, int64_t column, int64_t offset) {
    if (e.bias) e.bias = (const real *)e.bias + column;
    if (e.scale) e.scale = (const real *)e.scale + column;
    if (e.shift) e.shift = (const real *)e.shift + column;
    if (e.gain) e.gain = (const real *)e.gain + column;
    if (e.offset) e.offset = (const real *)e.offset + column;
    if (e.addend) e.addend = (const real *)e.addend + offset;
    return e;
}

SOT_INLINE int64_t items_in(const sot_gemm *g) {
    int64_t items = 1;
    for (int axis = 0; axis < g->batch_rank; axis++) items *= g->batch[axis].size;
    return items;
}

/* One product of a batch. */
SOT_INLINE sot_product item_of(const sot_gemm *g, int64_t item) {
    sot_product p = g->product;
    for (int axis = g->batch_rank - 1; axis >= 0; item /= g->batch[axis--].size) {
        const int64_t index = item % g->batch[axis].size;
        p.a.data = (real *)p.a.data + index * g->batch[axis].a;
        p.b.data = (real *)p.b.data + index * g->batch[axis].b;
        p.c.data = (real *)p.c.data + index * g->batch[axis].c;
        p.epilogue = epilogue_from(p.epilogue, 0, index * g->batch[axis].c);
    }
    return p;
}

/* How the pieces of a parallel loop report that they ran out of memory. */
SOT_INLINE void set_failed(int *failed) { __atomic_store_n(failed, 1, __ATOMIC_RELAXED); }

#endif
