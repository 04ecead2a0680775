/* The layout of a program, and the executor that runs it. runtime/programs.py writes programs.
 *
 * A program is an array of 64-bit words, with no address in it:
 *
 *     sot_program, its constants, its formulas, an operand for each input and output, its instructions
 *
 * Every size, offset and scalar is a *register*. Negative registers are the constants. Register i
 * is the result of formula i, which follows from the parameters that the caller gives. A late
 * formula also depends on a size that an instruction sets, and that instruction computes it.
 *
 * Memory is reached through *bases*: the arena, the inputs, the outputs, and the slots on the heap.
 */
#ifndef SOT_EXECUTABLE_H
#define SOT_EXECUTABLE_H

#include <stdint.h>

enum { SOT_FORMAT = 2, SOT_MAX_RANK = 16 };

typedef union {
    int64_t integer;
    double real;
} sot_number;

typedef struct {
    int64_t format, parameters, constants, formulas, inputs, outputs;
    int64_t words;     /* Of all instructions. */
    int64_t commit;    /* The word at which inputs begin to change. Only memory can fail from there on. */
    int64_t arena;     /* The register with the bytes of scratch memory. */
    int64_t most_pointers, most_numbers;
    int64_t slots;     /* On the heap. */
    int64_t sets_sizes; /* Whether running it changes the registers. */
} sot_program;

/* In the order of `Op` in formulas.py. */
enum sot_op {
    SOT_PARAMETER, SOT_VARIABLE, SOT_REQUIRE, SOT_ALIGN,
    SOT_ADD, SOT_SUB, SOT_MUL, SOT_FLOORDIV, SOT_MOD, SOT_MIN, SOT_MAX, SOT_EQ, SOT_LT, SOT_LE,
    SOT_TO_REAL, SOT_TO_INTEGER,
    SOT_REAL_ADD, SOT_REAL_SUB, SOT_REAL_MUL, SOT_REAL_TRUEDIV, SOT_REAL_POW,
    SOT_REAL_SQRT, SOT_REAL_FLOOR, SOT_REAL_CEIL, SOT_REAL_EQ, SOT_REAL_LT, SOT_REAL_LE
};

typedef struct {
    int64_t op, left, right, is_late;
} sot_formula;

/* A block is memory that only programs understand, such as what is saved for a backward pass. */
enum { SOT_BLOCK = -1 };
/* The size of a late output is set while the program runs, so the executor allocates it. */
enum sot_use { SOT_UNUSED, SOT_READ, SOT_WRITTEN, SOT_LATE };

/* A dense tensor. `dtype` is its place in ir/dtypes.py, or SOT_BLOCK. */
typedef struct {
    int64_t dtype, item_bytes, use, rank, sizes[];
} sot_operand;

/* In the order of `_Code` in programs.py. Each instruction begins with one of these. */
enum sot_opcode { SOT_STEP, SOT_SET_SIZES, SOT_ALLOCATE, SOT_SWAP, SOT_CHECK, SOT_ROUND, SOT_JUMP_UNLESS };

/* A base, and two registers to add to it. */
typedef struct {
    int64_t base, start, offset;
} sot_address;

/* Calls a function, unless `work` is 0. Its addresses follow, and then a register for each number. */
typedef struct {
    int64_t opcode, number, function, work, count, cycles, pointers, numbers;
} sot_step;

/* Its assignments follow, and then the numbers of the formulas that depend on them. */
typedef struct {
    int64_t opcode, assignments, formulas;
} sot_set_sizes;

/* The register `target` gets the int64 at an address; or with a negative base, the register `start`. */
typedef struct {
    int64_t target;
    sot_address source;
} sot_assignment;

/* Makes a base hold at least the bytes in a register. */
typedef struct {
    int64_t opcode, base, bytes, keeps_contents;
} sot_allocate;

/* SOT_SWAP exchanges the memory of two bases. SOT_CHECK fails unless the register `first` holds.
 * SOT_ROUND counts a round of a loop. SOT_JUMP_UNLESS goes to word `second` unless `first` holds. */
typedef struct {
    int64_t opcode, first, second;
} sot_simple;

/* What a step's function is given. It works on [begin, end) of the step's count. */
typedef struct {
    void *const *pointers;
    const sot_number *numbers;
    int64_t step; /* Its number, for a profile. */
    int failed;
} sot_arguments;
typedef void sot_function(void *arguments, int64_t begin, int64_t end);

/* Where an executable's machine code is in this process. */
typedef struct {
    void (*parallel)(int64_t count, int64_t cycles, sot_function *function, void *arguments);
    void (*finish)(void);
    sot_function *functions[];
} sot_code;

/* No input has changed, except after SOT_TORN. */
enum sot_status {
    SOT_DONE,
    SOT_FAILED,      /* An index or a divisor was bad, or a kernel ran out of memory. */
    SOT_UNFIT,       /* The program does not apply to a size that it has come upon. */
    SOT_TOO_LARGE,   /* There is no memory for such a size. */
    SOT_TOO_LONG,    /* Its loops have used up their rounds. */
    SOT_INTERRUPTED,
    SOT_TORN         /* Memory ran out while the inputs were being changed. */
};

/* The state of one call. */
typedef struct {
    sot_number *registers;
    char **bases;                  /* sot_base_count of them. The caller leaves the late ones NULL. */
    int64_t *capacities;           /* For each base, the bytes that the executor has allocated: 0 at first. */
    int64_t rounds;                /* How many the loops may still take in all. */
    int (*is_interrupted)(void *); /* May be NULL. It is asked now and then, before the commit. */
    void *context;
} sot_frame;

static inline int64_t sot_base_count(const sot_program *program) {
    return 1 + program->inputs + program->outputs + program->slots;
}

static inline int64_t sot_register_count(const sot_program *program) {
    return program->constants + program->formulas;
}

static inline const sot_operand *sot_first_operand(const sot_program *program) {
    return (const sot_operand *)((const int64_t *)(program + 1) + program->constants + 4 * program->formulas);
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
sot_number *sot_bind(const sot_program *program, const sot_number *parameters, sot_number *room);

enum sot_status sot_execute(const sot_program *program, const sot_code *code, sot_frame *frame);

/* Frees what the executor has allocated. To keep a late output, set its capacity to 0 first. */
void sot_release(const sot_program *program, sot_frame *frame);

#endif
