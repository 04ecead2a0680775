/* A shortcut through a guard program whose objects have not changed since it last held.
 *
 * A model's own work pushes its Python objects out of the processor's caches, and each step of a
 * program waits for the one before it. But most steps depend only on a few words of memory, such
 * as the version of a dict. A shortcut lists those words as witnesses, which are all read at once,
 * and the few steps that are left.
 *
 *     layer = arguments[0]                       arguments[0] is at the same address
 *     type(layer) is Linear                 =>   its class, and the address of its dict
 *     layer.__dict__["training"] is False        the version of that dict
 *     matches(layer.__dict__["weight"])          and then this step, on the remembered weight
 *
 * A shortcut owns no object. Its witnesses are in the order of the steps, so those before one
 * prove that the object which it lies in is still alive. No Python runs between two of them.
 */
#ifndef SOT_SHORTCUTS_H
#define SOT_SHORTCUTS_H

#include "_steps.h"

enum { NO_STEP = -1 };

/* A word that must have the value; or else a step that must find it, and runs no Python. */
typedef struct {
    const void *word; /* With a step, what that reads first. */
    uintptr_t value;
    int step;
    int subject; /* The operand that the word belongs to. */
} Witness;

/* What has been learned of an operand from the shortcuts that did not last. */
enum {
    MOVES = 1,   /* It holds another object in each run. */
    CHANGES = 2, /* Its object's words change. */
};

typedef struct {
    int users, hits;
    int witness_count, step_count, kept_count;
    Witness *witnesses;
    int *steps, *kept;  /* The steps that are left, and the witnessed registers that those read. */
    PyObject **found;   /* The registers of the run that it was made from. */
    uint64_t *versions; /* Of those that are dicts. */
} Shortcut;

static void release(Shortcut *shortcut) {
    if (!shortcut || --shortcut->users) return;
    PyMem_Free(shortcut->witnesses), PyMem_Free(shortcut->steps), PyMem_Free(shortcut->kept);
    PyMem_Free(shortcut->found), PyMem_Free(shortcut->versions), PyMem_Free(shortcut);
}

/* The word that is new after each change to any dict, if the object has one. */
static const uint64_t *version_in(PyObject *object) {
#if PY_VERSION_HEX < 0x030D0000 /* From 3.13, setting an attribute leaves it as it is. */
    _Py_COMP_DIAG_PUSH
    _Py_COMP_DIAG_IGNORE_DEPR_DECLS
    if (is_plain_dict(object)) return &((PyDictObject *)object)->ma_version_tag;
    _Py_COMP_DIAG_POP
#endif
    return NULL;
}

static inline uintptr_t word_at(const void *address) {
    uintptr_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

/* The first witness that fails, or NULL. */
static const Witness *first_failure(const Shortcut *shortcut, const Program *program,
                                    PyObject *arguments) {
    enum { LOOK_AHEAD = 96 };
    const Witness *witness = shortcut->witnesses, *end = witness + shortcut->witness_count;
    for (; witness < end; witness++) {
        if (end - witness > LOOK_AHEAD) __builtin_prefetch(witness[LOOK_AHEAD].word);
        if (witness->step == NO_STEP) {
            if (word_at(witness->word) != witness->value) return witness;
            continue;
        }
        const Step *step = &program->steps[witness->step];
        uintptr_t answer;
        if (is_load(step)) {
            PyObject *value = load(program, step, shortcut->found, arguments);
            answer = (uintptr_t)value;
            Py_XDECREF(value);
        } else {
            answer = test(program, step, shortcut->found);
        }
        if (answer != witness->value) return PyErr_Clear(), witness;
    }
    return NULL;
}

/* ---- Making a shortcut from a run that has held ---- */

/* What the witnesses so far prove of a register. */
enum {
    HAS_ADDRESS = 1, /* It is a living object at the same address, though perhaps a new one. */
    HAS_VALUE = 2,   /* If it is a number, a string or a tuple, it is as it was. */
    IS_SAME = HAS_ADDRESS | HAS_VALUE,
    TYPE_IS_WATCHED = 4,
    VERSION_IS_WATCHED = 8,
    IS_NEEDED = 16,
};

typedef struct {
    const Program *program;
    PyObject **registers;
    const uint8_t *habits; /* These two are indexed by operands, and so from below zero. */
    uint8_t *proofs;
    Shortcut *shortcut;
    int capacity;
    bool failed;
} Maker;

static void add_witness(Maker *m, Witness witness) {
    Shortcut *shortcut = m->shortcut;
    if (shortcut->witness_count == m->capacity) {
        m->capacity = 2 * m->capacity + 64;
        Witness *more = PyMem_Realloc(shortcut->witnesses, m->capacity * sizeof(Witness));
        if (!more) {
            m->failed = true, m->capacity = shortcut->witness_count;
            return;
        }
        shortcut->witnesses = more;
    }
    shortcut->witnesses[shortcut->witness_count++] = witness;
}

static void watch(Maker *m, int subject, const void *word) {
    add_witness(m, (Witness){word, word_at(word), NO_STEP, subject});
}

/* Has the step itself run again. That suits one that only reads a container. */
static int watch_step(Maker *m, const Step *step) {
    const Program *program = m->program;
    PyObject **registers = m->registers, *subject = step->kind == ARGUMENT ? NULL : VALUE(step->first);
    const uintptr_t answer = is_load(step) ? (uintptr_t)registers[step->target] : 1;
    add_witness(m, (Witness){subject, answer, step - program->steps});
    return HAS_ADDRESS;
}

/* Whether it is the first time that this is asked of the operand. */
static bool is_first(Maker *m, int operand, int flag) {
    const bool first = !(m->proofs[operand] & flag);
    m->proofs[operand] |= flag;
    return first;
}

static void watch_type(Maker *m, int operand, PyObject *object) {
    /* An object of a static type cannot be given another class, unless it is a module. */
    const bool is_fixed = !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) &&
                          !PyModule_Check(object) && m->proofs[operand] & HAS_VALUE;
    if (!is_fixed && is_first(m, operand, TYPE_IS_WATCHED)) watch(m, operand, &object->ob_type);
}

static bool watch_version(Maker *m, int operand, PyObject *dict) {
    if (!version_in(dict) || m->habits[operand] & CHANGES) return false;
    if (is_first(m, operand, VERSION_IS_WATCHED)) watch(m, operand, version_in(dict));
    return true;
}

/* CPython takes a class's version away when it, or one of its bases, changes. */
static bool watch_class(Maker *m, int operand, PyTypeObject *class) {
#if PY_VERSION_HEX < 0x030A0000
    if (!PyType_HasFeature(class, Py_TPFLAGS_VALID_VERSION_TAG)) return false;
    watch(m, operand, &class->tp_flags);
#endif
    if (!class->tp_version_tag) return false;
    watch(m, operand, &class->tp_version_tag);
    return true;
}

static bool is_named(PyObject *name, const char *text) {
    return !PyUnicode_CompareWithASCIIString(name, text);
}

/* The word that an attribute is read from, for those that guards mostly ask for. */
static PyObject **field_of(PyObject *object, PyObject *name) {
    if (PyCell_Check(object) && is_named(name, "cell_contents"))
        return &((PyCellObject *)object)->ob_ref;
    if (is_named(name, "__dict__")) return PyType_Check(object) ? NULL : _PyObject_GetDictPtr(object);
    if (!PyFunction_Check(object)) return NULL;
    PyFunctionObject *function = (PyFunctionObject *)object;
    if (is_named(name, "__code__")) return &function->func_code;
    if (is_named(name, "__globals__")) return &function->func_globals;
    if (is_named(name, "__closure__")) return &function->func_closure;
    return is_named(name, "__defaults__") ? &function->func_defaults : NULL;
}

/* Of an ITEM or a LACKS in a dict. */
static int settle_look_up(Maker *m, const Step *step, PyObject *dict, PyObject *key) {
    if (!PyUnicode_CheckExact(key) && !PyLong_CheckExact(key)) return 0;
    return watch_version(m, step->first, dict) ? IS_SAME : watch_step(m, step);
}

static int settle_element(Maker *m, const Step *step, PyObject *sequence, PyObject *key) {
    if (!PyLong_CheckExact(key)) return 0;
    if (PyTuple_CheckExact(sequence) && (m->proofs[step->first] & IS_SAME) == IS_SAME) return IS_SAME;
    return PyTuple_CheckExact(sequence) || PyList_CheckExact(sequence) ? watch_step(m, step) : 0;
}

/* tuple(d), the keys of a dict in their order. */
static int settle_keys(Maker *m, int operand, PyObject *dict) {
    if (!(m->proofs[operand] & HAS_ADDRESS) || !is_plain_dict(dict)) return 0;
    if (m->habits[operand] & CHANGES) return 0;
    watch_type(m, operand, dict);
    if (!watch_version(m, operand, dict)) return 0;
    /* An OrderedDict counts the changes of its order in one of its own fields. */
    const Py_ssize_t end = Py_TYPE(dict)->tp_basicsize;
    for (Py_ssize_t at = sizeof(PyDictObject); at < end; at += sizeof(uintptr_t))
        watch(m, operand, (char *)dict + at);
    return HAS_VALUE;
}

/* Of a step that looks into its first operand. */
static int settle_reading(Maker *m, const Step *step, PyObject *object, PyObject *name) {
    const bool changes = m->habits[step->first] & CHANGES;
    PyObject **field;
    switch (step->kind) {
    case ITEM:
    case LACKS:
        if (is_plain_dict(object)) return settle_look_up(m, step, object, name);
        return step->kind == ITEM ? settle_element(m, step, object, name) : 0;
    case LENGTH:
        if (changes) return 0;
        if (is_plain_dict(object))
            watch(m, step->first, &((PyDictObject *)object)->ma_used);
        else if (PyList_CheckExact(object) || PyTuple_CheckExact(object))
            watch(m, step->first, &((PyVarObject *)object)->ob_size);
        else
            return 0;
        return HAS_VALUE;
    case ATTRIBUTE:
        if (changes || !(field = field_of(object, name)) || *field != m->registers[step->target]) return 0;
        watch(m, step->first, field);
        return HAS_ADDRESS;
    case CLASS_ATTRIBUTE:
        if (step->third >= 0) return 0;
        if (!changes && watch_class(m, step->first, (PyTypeObject *)object)) return IS_SAME;
        return watch_step(m, step);
    default: return step->first < 0 ? watch_step(m, step) | HAS_VALUE : 0; /* A referent. */
    }
}

static bool is_scalar(PyObject *x) {
    return PyLong_CheckExact(x) || PyFloat_CheckExact(x) || PyUnicode_CheckExact(x);
}

/* Adds the witnesses of a step's answer, and says what they prove of it. 0 leaves it to be run. */
static int settle(Maker *m, const Step *step) {
    const Program *program = m->program;
    PyObject **registers = m->registers;
    if (is_load(step) && m->habits[step->target] & MOVES) return 0;
    if (step->kind == ARGUMENT) return watch_step(m, step);
    if (step->kind == CALL) {
        if (step->first >= 0 || VALUE(step->first) != (PyObject *)&PyTuple_Type || step->third != 1) return 0;
        const int operand = program->operands[step->second];
        return settle_keys(m, operand, VALUE(operand));
    }
    if (step->kind == DISTINCT) {
        int all = HAS_ADDRESS;
        for (int i = 0; i < step->third; i++) all &= m->proofs[program->operands[step->second + i]];
        return all;
    }
    PyObject *left = VALUE(step->first), *right = VALUE(step->second);
    const int both = m->proofs[step->first] & m->proofs[step->second] & IS_SAME;
    const bool are_one = both & HAS_ADDRESS && left == right;
    switch (step->kind) {
    case IS_TRUE: return both & HAS_ADDRESS && left == Py_True;
    case IS:
    case IS_NOT:
    case IS_OBJECT: return both & HAS_ADDRESS;
    case EQUALS: return are_one || (both & HAS_VALUE && is_scalar(left));
    case IDENTICAL: return are_one || (both & HAS_VALUE && is_plainly_identical(left, right));
    default:
        if (!(both & HAS_ADDRESS)) return 0;
        if (step->kind != HAS_TYPE && step->kind != LENGTH && step->second >= 0) return 0;
        watch_type(m, step->first, left);
        return step->kind == HAS_TYPE ? 1 : settle_reading(m, step, left, right);
    }
}

/* Whether the step still has its answer: another thread may have changed it since the run. */
static bool still_holds(const Maker *m, const Step *step, PyObject *arguments) {
    if (!is_load(step)) return test(m->program, step, m->registers) > 0;
    PyObject *now = load(m->program, step, m->registers, arguments), *then = m->registers[step->target];
    bool holds = now == then;
    if (now && step->kind == LENGTH) holds = PyLong_AsSsize_t(now) == PyLong_AsSsize_t(then);
    if (now && step->kind == CALL) holds = is_plainly_identical(now, then);
    Py_XDECREF(now);
    return holds;
}

static void need(Maker *m, int operand) { m->proofs[operand] |= IS_NEEDED; }

/* Lists the steps that are left, with those that make a new object for them. */
static void list_the_rest(Maker *m, const bool *is_settled) {
    const Program *program = m->program;
    Shortcut *shortcut = m->shortcut;
    for (int index = 0; index < program->output_count; index++) need(m, program->outputs[index]);
    int *first = shortcut->steps + program->step_count;
    for (int index = program->step_count - 1; index >= 0; index--) {
        const Step *step = &program->steps[index];
        const int proof = is_load(step) ? m->proofs[step->target] : 0;
        if (is_settled[index] && !(proof & IS_NEEDED)) continue;
        if (proof & HAS_ADDRESS) {
            shortcut->kept[shortcut->kept_count++] = step->target;
            continue;
        }
        *--first = index, shortcut->step_count++;
        if (step->kind == ARGUMENT) continue;
        need(m, step->first);
        if (has_list(step))
            for (int i = 0; i < step->third; i++) need(m, program->operands[step->second + i]);
        else
            need(m, step->second);
        if (step->kind == IDENTICAL || step->kind == CLASS_ATTRIBUTE) need(m, step->third);
    }
    memmove(shortcut->steps, first, shortcut->step_count * sizeof(int));
}

/* NULL, with no error, if there is no memory or the guards no longer hold. */
static Shortcut *make_shortcut(const Program *program, PyObject **registers, PyObject *arguments,
                               const uint8_t *habits) {
    const size_t count = program->register_count;
    Shortcut *shortcut = PyMem_Malloc(sizeof(Shortcut));
    if (!shortcut) return NULL;
    *shortcut = (Shortcut){.users = 1, .steps = PyMem_New(int, program->step_count),
                           .kept = PyMem_New(int, count), .found = PyMem_New(PyObject *, count),
                           .versions = PyMem_Calloc(count, sizeof(uint64_t))};
    bool *is_settled = PyMem_New(bool, program->step_count);
    uint8_t *proofs = PyMem_Calloc(program->constant_count + count, 1);
    Maker m = {program, registers, habits, proofs + program->constant_count, shortcut};
    m.failed = !(shortcut->steps && shortcut->kept && shortcut->found && shortcut->versions &&
                 is_settled && proofs);
    if (proofs) memset(proofs, IS_SAME, program->constant_count);
    for (int index = 0; index < program->step_count && !m.failed; index++) {
        const Step *step = &program->steps[index];
        const int proof = settle(&m, step);
        is_settled[index] = proof;
        if (proof && !still_holds(&m, step, arguments)) m.failed = true;
        if (!is_load(step)) continue;
        PyObject *object = shortcut->found[step->target] = registers[step->target];
        m.proofs[step->target] = proof;
        if (version_in(object)) shortcut->versions[step->target] = *version_in(object);
    }
    if (!m.failed) list_the_rest(&m, is_settled);
    PyMem_Free(is_settled), PyMem_Free(proofs);
    if (!m.failed) return shortcut;
    PyErr_Clear();
    release(shortcut);
    return NULL;
}

/* Notes why a shortcut has failed, in a run whose guards all hold. */
static void learn(uint8_t *habits, const Shortcut *shortcut, const Witness *failure,
                  const Program *program, PyObject **registers) {
    if (failure->step == NO_STEP) habits[failure->subject] |= CHANGES;
    for (const Step *step = program->steps; step < program->steps + program->step_count; step++) {
        if (!is_load(step) || step->kind == LENGTH || step->kind == CALL) continue; /* Always new. */
        PyObject *object = registers[step->target];
        if (object != shortcut->found[step->target])
            habits[step->target] |= MOVES;
        else if (version_in(object) && *version_in(object) != shortcut->versions[step->target])
            habits[step->target] |= CHANGES;
    }
}

#endif
