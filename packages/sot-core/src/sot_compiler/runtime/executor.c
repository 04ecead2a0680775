/* Evaluates a program's sizes and runs its steps. It needs nothing but the C library. */
#include "executable.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

enum { CACHE_LINE = 64, PAGE = 4096 };

/* With Python's arithmetic. False wherever Python would raise, or would need more than 64 bits. */
static bool evaluate(int64_t op, sot_number left, sot_number right, sot_number *result) {
    int64_t a = left.integer, b = right.integer, *integer = &result->integer;
    double x = left.real, y = right.real, *real = &result->real;
    switch ((enum sot_op)op) {
    case SOT_REQUIRE: return (*integer = a);
    case SOT_ALIGN:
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

const sot_number *sot_bind(const sot_program *program, const sot_number *parameters, sot_number *room) {
    if (program->format != SOT_FORMAT) return NULL;
    const sot_number *constants = (const sot_number *)(program + 1);
    const sot_formula *formula = (const sot_formula *)(constants + program->constants);
    memcpy(room, constants, program->constants * sizeof *room);
    sot_number *registers = room + program->constants;
    for (int64_t i = 0; i < program->formulas; i++, formula++) {
        if (formula->op == SOT_PARAMETER)
            registers[i] = parameters[formula->left];
        else if (!evaluate(formula->op, registers[formula->left], registers[formula->right], &registers[i]))
            return NULL;
    }
    return registers;
}

enum sot_status sot_execute(const sot_program *program, const sot_code *code, const sot_number *registers,
                            char *const *bases, int (*is_interrupted)(void *), void *context) {
    const sot_operand *operand = sot_first_operand(program);
    for (int64_t i = 0; i < program->inputs + program->outputs; i++) operand = sot_next_operand(operand);
    const int64_t *word = (const int64_t *)operand;
    void *pointers[program->most_pointers + 1];
    sot_number numbers[program->most_numbers + 1];
    for (int64_t done = 0; done < program->steps; done++) {
        if (done && done <= program->commit && is_interrupted && is_interrupted(context))
            return SOT_INTERRUPTED;
        const sot_step *step = (const sot_step *)word;
        word = step->words;
        for (int64_t i = 0; i < step->pointers; i++, word += 3)
            pointers[i] = bases[word[0]] + registers[word[1]].integer + registers[word[2]].integer;
        for (int64_t i = 0; i < step->numbers; i++) numbers[i] = registers[*word++];
        sot_arguments arguments = {pointers, numbers, 0};
        code->parallel(registers[step->count].integer, registers[step->cycles].integer,
                       code->functions[step->function], &arguments);
        if (arguments.failed) return done < program->commit ? SOT_FAILED : SOT_TORN;
    }
    if (program->steps) code->finish();
    return SOT_DONE;
}
