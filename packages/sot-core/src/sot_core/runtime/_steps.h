/* The steps of a guard program, and what each one does. checks.py assembles them.
 *
 * A step either loads a value into the next register, or tests some values. An operand below zero
 * is a constant. */
#ifndef SOT_STEPS_H
#define SOT_STEPS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>

enum {
    ARGUMENT, ATTRIBUTE, ITEM, LENGTH, REFERENT, CLASS_ATTRIBUTE, CALL,
    IS_TRUE, IS, IS_NOT, IS_OBJECT, HAS_TYPE, EQUALS, LACKS, IDENTICAL, DISTINCT,
};

typedef struct {
    int kind, first, second;
    int third;  /* For a step with a list, its length. The list begins at `operands[second]`. */
    int target; /* The register that a load fills. */
} Step;

typedef struct {
    const Step *steps;
    const int *operands, *outputs;
    PyObject **constants;
    int step_count, constant_count, register_count, output_count;
} Program;

#define VALUE(index) ((index) < 0 ? program->constants[~(index)] : registers[index])

static inline bool is_load(const Step *step) { return step->kind < IS_TRUE; }

static inline bool has_list(const Step *step) { return step->kind == CALL || step->kind == DISTINCT; }

static int is_plain_dict(PyObject *object) {
    return PyDict_CheckExact(object) || PyODict_CheckExact(object);
}

static PyObject *referent(PyObject *reference) {
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *object;
    if (PyWeakref_GetRef(reference, &object)) return object;
    Py_RETURN_NONE;
#else
    PyObject *object = PyWeakref_GetObject(reference);
    Py_XINCREF(object);
    return object;
#endif
}

/* NULL without an error means that the key is missing. */
static PyObject *item(PyObject *container, PyObject *key) {
    if (!is_plain_dict(container)) return PyObject_GetItem(container, key);
    PyObject *found = PyDict_GetItemWithError(container, key);
    Py_XINCREF(found);
    return found;
}

static PyObject *class_attribute(PyObject *class, PyObject *name, PyObject *missing) {
    if (!PyType_Check(class) || !PyUnicode_Check(name)) return NULL;
    PyObject *found = _PyType_Lookup((PyTypeObject *)class, name);
    if (!found) found = missing;
    Py_INCREF(found);
    return found;
}

static PyObject *call(const Program *program, const Step *step, PyObject **registers) {
    const int *operands = program->operands + step->second;
    PyObject *arguments[step->third + 1];
    for (int index = 0; index < step->third; index++) arguments[index + 1] = VALUE(operands[index]);
    size_t count = step->third | PY_VECTORCALL_ARGUMENTS_OFFSET;
    return PyObject_Vectorcall(VALUE(step->first), arguments + 1, count, NULL);
}

static inline PyObject *load(const Program *program, const Step *step, PyObject **registers,
                             PyObject *arguments) {
    Py_ssize_t length;
    switch (step->kind) {
    case ARGUMENT: return PySequence_GetItem(arguments, step->first);
    case ATTRIBUTE: return PyObject_GetAttr(VALUE(step->first), VALUE(step->second));
    case ITEM: return item(VALUE(step->first), VALUE(step->second));
    case REFERENT: return referent(VALUE(step->first));
    case CLASS_ATTRIBUTE:
        return class_attribute(VALUE(step->first), VALUE(step->second), VALUE(step->third));
    case LENGTH:
        length = PyObject_Length(VALUE(step->first));
        return length < 0 ? NULL : PyLong_FromSsize_t(length);
    default: return call(program, step, registers);
    }
}

/* Mostly the keys of a dict, which are the very same objects. */
static bool is_plainly_identical(PyObject *left, PyObject *right) {
    if (PyTuple_CheckExact(left) && PyTuple_CheckExact(right) && Py_SIZE(left) == Py_SIZE(right)) {
        size_t bytes = Py_SIZE(left) * sizeof(PyObject *);
        return !memcmp(PySequence_Fast_ITEMS(left), PySequence_Fast_ITEMS(right), bytes);
    }
    if (PyFloat_CheckExact(left) && PyFloat_CheckExact(right)) {
        double one = PyFloat_AS_DOUBLE(left), other = PyFloat_AS_DOUBLE(right);
        return !memcmp(&one, &other, sizeof one);
    }
    return left == right;
}

static int identical(PyObject *left, PyObject *right, PyObject *compare) {
    if (is_plainly_identical(left, right)) return 1;
    PyObject *answer = PyObject_CallFunctionObjArgs(compare, left, right, NULL);
    int found = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return found;
}

static int by_address(const void *left, const void *right) {
    const uintptr_t a = *(const uintptr_t *)left, b = *(const uintptr_t *)right;
    return (a > b) - (a < b);
}

static int are_distinct(const Program *program, const Step *step, PyObject **registers) {
    uintptr_t *addresses = PyMem_New(uintptr_t, step->third);
    if (!addresses) return PyErr_NoMemory(), -1;
    for (int i = 0; i < step->third; i++) addresses[i] = (uintptr_t)VALUE(program->operands[step->second + i]);
    qsort(addresses, step->third, sizeof *addresses, by_address);
    int next = 1;
    while (next < step->third && addresses[next] != addresses[next - 1]) next++;
    PyMem_Free(addresses);
    return next == step->third;
}

/* 1 if it holds, 0 if not, and -1 on an error. */
static inline int test(const Program *program, const Step *step, PyObject **registers) {
    if (step->kind == DISTINCT) return are_distinct(program, step, registers);
    PyObject *left = VALUE(step->first), *right = VALUE(step->second);
    int found;
    switch (step->kind) {
    case IS: return left == right;
    case IS_NOT: return left != right;
    case IS_OBJECT: return left == right && right != Py_None;
    case HAS_TYPE: return (PyObject *)Py_TYPE(left) == right;
    case EQUALS:
        if (left == right) return 1;
        return Py_TYPE(left) == Py_TYPE(right) ? PyObject_RichCompareBool(left, right, Py_EQ) : 0;
    case LACKS:
        found = PyDict_Check(left) ? PyDict_Contains(left, right) : PySequence_Contains(left, right);
        return found < 0 ? -1 : !found;
    case IDENTICAL: return identical(left, right, VALUE(step->third));
    default: return left == Py_True || PyObject_IsTrue(left) > 0 ? 1 : -!!PyErr_Occurred();
    }
}

/* Whether the run goes on. If not, there may be an error. */
static inline bool take(const Program *program, const Step *step, PyObject **registers,
                        PyObject *arguments) {
    if (!is_load(step)) return test(program, step, registers) > 0;
    return (registers[step->target] = load(program, step, registers, arguments));
}

#endif
