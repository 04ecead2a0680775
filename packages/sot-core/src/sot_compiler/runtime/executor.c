/* Evaluates a program's sizes and runs its instructions. It needs nothing but the C library. */
#include "executable.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, PAGE = 4096 };

/* With Python's arithmetic. False wherever Python would raise, or would need more than 64 bits. */
static bool evaluate(int64_t op, sot_number left, sot_number right, sot_number *result) {
    int64_t a = left.integer, b = right.integer, *integer = &result->integer;
    double x = left.real, y = right.real, *real = &result->real;
    switch ((enum sot_op)op) {
    case SOT_REQUIRE: return (*integer = a);
    case SOT_ALIGN:
        if (a < 0) a = 0; /* In a branch that will not be taken. */
        /* The extra line keeps equal buffers from falling on the same sets of the cache. */
        if (__builtin_add_overflow(a, CACHE_LINE - 1 + CACHE_LINE * (a >= PAGE), integer)) return false;
        *integer -= *integer % CACHE_LINE;
        break;
    case SOT_ADD: return !__builtin_add_overflow(a, b, integer);
    case SOT_SUB: return !__builtin_sub_overflow(a, b, integer);
    case SOT_MUL: return !__builtin_mul_overflow(a, b, integer);
    case SOT_FLOORDIV:
    case SOT_MOD: {
        if (b == 0 || (b == -1 && a == INT64_MIN)) return false;
        bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
        *integer = op == SOT_MOD ? a % b + rounds_up * b : a / b - rounds_up;
        break;
    }
    case SOT_MIN: *integer = a < b ? a : b; break;
    case SOT_MAX: *integer = a > b ? a : b; break;
    case SOT_EQ: *integer = a == b; break;
    case SOT_LT: *integer = a < b; break;
    case SOT_LE: *integer = a <= b; break;
    case SOT_TO_REAL: *real = (double)a; break;
    case SOT_TO_INTEGER:
        if (!(fabs(x) < 0x1p63)) return false;
        *integer = (int64_t)x;
        break;
    case SOT_REAL_ADD: *real = x + y; break;
    case SOT_REAL_SUB: *real = x - y; break;
    case SOT_REAL_MUL: *real = x * y; break;
    case SOT_REAL_TRUEDIV: *real = x / y; return y != 0;
    case SOT_REAL_POW: *real = pow(x, y); return isfinite(*real) || !isfinite(x) || !isfinite(y);
    case SOT_REAL_SQRT: *real = sqrt(x); return !(x < 0);
    case SOT_REAL_FLOOR: *real = floor(x); break;
    case SOT_REAL_CEIL: *real = ceil(x); break;
    case SOT_REAL_EQ: *integer = x == y; break;
    case SOT_REAL_LT: *integer = x < y; break;
    case SOT_REAL_LE: *integer = x <= y; break;
    default: return false;
    }
    return true;
}

static const sot_formula *formulas_of(const sot_program *program) {
    return (const sot_formula *)((const sot_number *)(program + 1) + program->constants);
}

sot_number *sot_bind(const sot_program *program, const sot_number *parameters, sot_number *room) {
    if (program->format != SOT_FORMAT) return NULL;
    const sot_formula *formula = formulas_of(program);
    memcpy(room, program + 1, program->constants * sizeof *room);
    sot_number *registers = room + program->constants;
    for (int64_t i = 0; i < program->formulas; i++, formula++) {
        if (formula->is_late)
            registers[i].integer = 0;
        else if (formula->op == SOT_PARAMETER)
            registers[i] = parameters[formula->left];
        else if (!evaluate(formula->op, registers[formula->left], registers[formula->right], &registers[i]))
            return NULL;
    }
    return registers;
}

static void *resolve(const sot_address *address, const sot_frame *frame) {
    /* As a number, since the base of an empty buffer may be NULL. */
    int64_t offset = frame->registers[address->start].integer + frame->registers[address->offset].integer;
    return (void *)((uintptr_t)frame->bases[address->base] + offset);
}

static enum sot_status set_sizes(const sot_program *program, const sot_set_sizes *set, sot_frame *frame) {
    const sot_assignment *assignments = (const sot_assignment *)(set + 1);
    sot_number *registers = frame->registers, values[set->assignments];
    for (int64_t i = 0; i < set->assignments; i++) {
        const sot_address *source = &assignments[i].source;
        values[i] = source->base < 0 ? registers[source->start] : *(const sot_number *)resolve(source, frame);
    }
    for (int64_t i = 0; i < set->assignments; i++) registers[assignments[i].target] = values[i];
    const int64_t *number = (const int64_t *)(assignments + set->assignments);
    for (const int64_t *end = number + set->formulas; number < end; number++) {
        const sot_formula *formula = formulas_of(program) + *number;
        if (evaluate(formula->op, registers[formula->left], registers[formula->right], &registers[*number])) continue;
        return formula->op == SOT_ADD || formula->op == SOT_MUL ? SOT_TOO_LARGE : SOT_UNFIT;
    }
    return SOT_DONE;
}

static enum sot_status reserve(const sot_allocate *wanted, sot_frame *frame) {
    int64_t bytes = frame->registers[wanted->bytes].integer, held = frame->capacities[wanted->base];
    if (bytes <= held) return SOT_DONE;
    char *old = held ? frame->bases[wanted->base] : NULL;
    void *fresh;
    /* Doubling makes appends cheap. If that much cannot be had, just enough may. */
    if (wanted->keeps_contents && bytes / 2 < held && !posix_memalign(&fresh, CACHE_LINE, 2 * held))
        bytes = 2 * held;
    else if (posix_memalign(&fresh, CACHE_LINE, bytes))
        return SOT_TOO_LARGE;
    if (wanted->keeps_contents && held) memcpy(fresh, old, held);
    free(old);
    frame->bases[wanted->base] = fresh, frame->capacities[wanted->base] = bytes;
    return SOT_DONE;
}

static void swap(sot_frame *frame, int64_t first, int64_t second) {
    char *data = frame->bases[first];
    int64_t capacity = frame->capacities[first];
    frame->bases[first] = frame->bases[second], frame->capacities[first] = frame->capacities[second];
    frame->bases[second] = data, frame->capacities[second] = capacity;
}

enum sot_status sot_execute(const sot_program *program, const sot_code *code, sot_frame *frame) {
    const sot_operand *operand = sot_first_operand(program);
    for (int64_t i = 0; i < program->inputs + program->outputs; i++) operand = sot_next_operand(operand);
    const int64_t *const first = (const int64_t *)operand, *const commit = first + program->commit;
    const sot_number *registers = frame->registers;
    void *pointers[program->most_pointers + 1];
    sot_number numbers[program->most_numbers + 1];
    enum sot_status status = SOT_DONE;
    bool has_worked = false;
    for (const int64_t *word = first; word < first + program->words && status == SOT_DONE;) {
        const int64_t *const start = word;
        const sot_simple *simple = (const sot_simple *)word;
        bool may_pause = start > first && start <= commit && (*word == SOT_STEP || *word == SOT_ROUND);
        if (may_pause && frame->is_interrupted && frame->is_interrupted(frame->context)) return SOT_INTERRUPTED;
        word = (const int64_t *)(simple + 1);
        switch ((enum sot_opcode)*start) {
        case SOT_STEP: {
            const sot_step *step = (const sot_step *)start;
            const sot_address *addresses = (const sot_address *)(step + 1);
            const int64_t *given = (const int64_t *)(addresses + step->pointers);
            word = given + step->numbers;
            if (registers[step->work].integer <= 0) break;
            for (int64_t i = 0; i < step->pointers; i++) pointers[i] = resolve(&addresses[i], frame);
            for (int64_t i = 0; i < step->numbers; i++) numbers[i] = registers[given[i]];
            sot_arguments arguments = {pointers, numbers, step->number, 0};
            code->parallel(registers[step->count].integer, registers[step->cycles].integer,
                           code->functions[step->function], &arguments);
            has_worked = true;
            if (arguments.failed) status = SOT_FAILED;
            break;
        }
        case SOT_SET_SIZES: {
            const sot_set_sizes *set = (const sot_set_sizes *)start;
            word = (const int64_t *)((const sot_assignment *)(set + 1) + set->assignments) + set->formulas;
            status = set_sizes(program, set, frame);
            break;
        }
        case SOT_ALLOCATE:
            word = (const int64_t *)((const sot_allocate *)start + 1);
            status = reserve((const sot_allocate *)start, frame);
            break;
        case SOT_SWAP: swap(frame, simple->first, simple->second); break;
        case SOT_CHECK: status = registers[simple->first].integer ? SOT_DONE : SOT_UNFIT; break;
        case SOT_ROUND: status = frame->rounds-- > 0 ? SOT_DONE : SOT_TOO_LONG; break;
        case SOT_JUMP_UNLESS: word = registers[simple->first].integer ? word : first + simple->second; break;
        }
        if (status != SOT_DONE && start >= commit) status = SOT_TORN;
    }
    if (has_worked) code->finish();
    return status;
}

void sot_release(const sot_program *program, sot_frame *frame) {
    for (int64_t base = 1 + program->inputs; base < sot_base_count(program); base++)
        if (frame->capacities[base]) free(frame->bases[base]);
}
