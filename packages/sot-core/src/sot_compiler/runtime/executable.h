/* The layout of a program, and the executor that runs it. runtime/programs.py writes programs.
 *
 * A program is an array of 64-bit words, with no address in it:
 *
 *     sot_program, its constants, its formulas, an operand for each input and output, its steps
 *
 * Every size, offset and scalar is a *register*. Negative registers are the constants. Register i
 * is the result of formula i, which follows from the parameters that the caller gives.
 */
#ifndef SOT_EXECUTABLE_H
#define SOT_EXECUTABLE_H

#include <stdint.h>

enum { SOT_FORMAT = 1, SOT_MAX_RANK = 16 };

typedef union {
    int64_t integer;
    double real;
} sot_number;

typedef struct {
    int64_t format, parameters, constants, formulas, inputs, outputs, steps;
    int64_t commit;    /* The first step that changes an input. None from there on can fail. */
    int64_t arena;     /* The register with the bytes of scratch memory. */
    int64_t most_pointers, most_numbers;
} sot_program;

/* In the order of `Op` in formulas.py. */
enum sot_op {
    SOT_PARAMETER, SOT_REQUIRE, SOT_ALIGN,
    SOT_ADD, SOT_SUB, SOT_MUL, SOT_FLOORDIV, SOT_MOD, SOT_MIN, SOT_MAX, SOT_EQ, SOT_LT, SOT_LE,
    SOT_TO_REAL, SOT_TO_INTEGER,
    SOT_REAL_ADD, SOT_REAL_SUB, SOT_REAL_MUL, SOT_REAL_TRUEDIV, SOT_REAL_POW,
    SOT_REAL_SQRT, SOT_REAL_FLOOR, SOT_REAL_CEIL, SOT_REAL_EQ, SOT_REAL_LT, SOT_REAL_LE
};

typedef struct {
    int64_t op, left, right;
} sot_formula;

/* A block is memory that only programs understand, such as what is saved for a backward pass. */
enum { SOT_BLOCK = -1 };
enum sot_use { SOT_UNUSED, SOT_READ, SOT_WRITTEN };

/* A dense tensor. `dtype` is its place in ir/dtypes.py, or SOT_BLOCK. */
typedef struct {
    int64_t dtype, item_bytes, use, rank, sizes[];
} sot_operand;

/* The words are, for each pointer, a base and two registers to add to it; then a register for each
 * number. Base 0 is the arena, and the operands follow. */
typedef struct {
    int64_t function, count, cycles, pointers, numbers, words[];
} sot_step;

/* What a step's function is given. It works on [begin, end) of the step's count. */
typedef struct {
    void *const *pointers;
    const sot_number *numbers;
    int failed;
} sot_arguments;
typedef void sot_function(void *arguments, int64_t begin, int64_t end);

/* Where an executable's machine code is in this process. */
typedef struct {
    void (*parallel)(int64_t count, int64_t cycles, sot_function *function, void *arguments);
    void (*finish)(void);
    sot_function *functions[];
} sot_code;

enum sot_status {
    SOT_DONE,
    SOT_FAILED,      /* An index or a divisor was bad, or memory ran out. No input has changed. */
    SOT_INTERRUPTED, /* No input has changed. */
    SOT_TORN         /* Memory ran out while the inputs were being changed. */
};

static inline int64_t sot_register_count(const sot_program *program) {
    return program->constants + program->formulas;
}

static inline const sot_operand *sot_first_operand(const sot_program *program) {
    return (const sot_operand *)((const int64_t *)(program + 1) + program->constants + 3 * program->formulas);
}

static inline const sot_operand *sot_next_operand(const sot_operand *operand) {
    return (const sot_operand *)(operand->sizes + operand->rank);
}

static inline int64_t sot_bytes(const sot_operand *operand, const sot_number *registers) {
    int64_t bytes = operand->item_bytes;
    for (int axis = 0; axis < operand->rank; axis++) bytes *= registers[operand->sizes[axis]].integer;
    return bytes;
}

/* Computes the registers in `room`, which holds sot_register_count numbers. It returns register 0,
 * or NULL if the program does not apply to these parameters. */
const sot_number *sot_bind(const sot_program *program, const sot_number *parameters, sot_number *room);

/* `bases` has the arena, then the inputs and the outputs. Between the steps before the commit, it
 * asks `is_interrupted`, which may be NULL. */
enum sot_status sot_execute(const sot_program *program, const sot_code *code, const sot_number *registers,
                            char *const *bases, int (*is_interrupted)(void *), void *context);

#endif
