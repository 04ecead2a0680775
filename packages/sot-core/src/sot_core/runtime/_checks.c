/* Evaluates a cache entry's guards. A model has thousands, and they run on every call.
 *
 * A program is a straight line of steps (see checks.py). A step either loads a value into the next
 * register, or tests some and ends the run with None. An operand below zero is a constant. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>

enum {
    ARGUMENT, ATTRIBUTE, ITEM, LENGTH, REFERENT, CALL,
    IS_TRUE, IS, IS_NOT, IS_OBJECT, HAS_TYPE, EQUALS, LACKS, IDENTICAL,
};
enum { REGISTERS_ON_STACK = 256, LOOK_AHEAD = 32 };

typedef struct {
    int kind, first, second, count; /* A call's `count` arguments begin at `operands[second]`. */
} Step;

/* What a step found in the last run. A model's own work pushes its Python objects out of the
 * processor's caches, and each load needs the one before. So the result is prefetched, which is
 * harmless if it has gone. It is used only while the dict that held it is unchanged. */
typedef struct {
    PyObject *result;
    uint64_t version;
} Memo;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *steps, *operands, *constants;
    int registers, outputs; /* The outputs are the last of the operands. */
    Memo *memos;            /* One for each step. */
} Evaluator;

#define VALUE(index) ((index) < 0 ? PyTuple_GET_ITEM(self->constants, ~(index)) : registers[index])

static int is_plain_dict(PyObject *object) {
    return PyDict_CheckExact(object) || PyODict_CheckExact(object);
}

/* It is new after each change to any dict. 0 if the step's answer may change without it. */
static inline uint64_t version_of(const Step *step, PyObject *container) {
#if PY_VERSION_HEX < 0x030D0000 /* From 3.13, setting an attribute leaves it as it is. */
    _Py_COMP_DIAG_PUSH
    _Py_COMP_DIAG_IGNORE_DEPR_DECLS
    if (step->second < 0 && is_plain_dict(container))
        return ((PyDictObject *)container)->ma_version_tag;
    _Py_COMP_DIAG_POP
#endif
    return 0;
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

static PyObject *call(Evaluator *self, const Step *step, PyObject **registers) {
    const int *operands = (const int *)PyBytes_AS_STRING(self->operands) + step->second;
    PyObject *arguments[step->count + 1];
    for (int index = 0; index < step->count; index++) arguments[index + 1] = VALUE(operands[index]);
    size_t count = step->count | PY_VECTORCALL_ARGUMENTS_OFFSET;
    return PyObject_Vectorcall(VALUE(step->first), arguments + 1, count, NULL);
}

static inline PyObject *load(Evaluator *self, const Step *step, PyObject **registers, PyObject *all) {
    Py_ssize_t length;
    switch (step->kind) {
    case ARGUMENT: return PySequence_GetItem(all, step->first);
    case ATTRIBUTE: return PyObject_GetAttr(VALUE(step->first), VALUE(step->second));
    case ITEM: return item(VALUE(step->first), VALUE(step->second));
    case REFERENT: return referent(VALUE(step->first));
    case LENGTH:
        length = PyObject_Length(VALUE(step->first));
        return length < 0 ? NULL : PyLong_FromSsize_t(length);
    default: return call(self, step, registers);
    }
}

/* 1 if it holds, 0 if not, and -1 on an error. */
static inline int test(int kind, PyObject *left, PyObject *right) {
    int found;
    switch (kind) {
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
    default: return left == Py_True || PyObject_IsTrue(left) > 0 ? 1 : -!!PyErr_Occurred();
    }
}

/* Mostly the keys of a dict, which are the very same objects. Else `compare` is asked. */
static int identical(PyObject *left, PyObject *right, PyObject *compare) {
    if (left == right) return 1;
    if (PyTuple_CheckExact(left) && PyTuple_CheckExact(right) && Py_SIZE(left) == Py_SIZE(right)) {
        size_t bytes = Py_SIZE(left) * sizeof(PyObject *);
        if (!memcmp(PySequence_Fast_ITEMS(left), PySequence_Fast_ITEMS(right), bytes)) return 1;
    }
    if (PyFloat_CheckExact(left) && PyFloat_CheckExact(right)) {
        double one = PyFloat_AS_DOUBLE(left), other = PyFloat_AS_DOUBLE(right);
        return !memcmp(&one, &other, sizeof one);
    }
    PyObject *answer = PyObject_CallFunctionObjArgs(compare, left, right, NULL);
    int found = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return found;
}

static PyObject *outputs(Evaluator *self, PyObject **registers) {
    const char *end = PyBytes_AS_STRING(self->operands) + PyBytes_GET_SIZE(self->operands);
    const int *operands = (const int *)end - self->outputs;
    PyObject *result = PyTuple_New(self->outputs);
    for (int index = 0; result && index < self->outputs; index++) {
        PyObject *value = VALUE(operands[index]);
        Py_INCREF(value);
        PyTuple_SET_ITEM(result, index, value);
    }
    return result;
}

static PyObject *run(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords) {
    Evaluator *self = (Evaluator *)callable;
    if (PyVectorcall_NARGS(count) != 1 || keywords)
        return PyErr_Format(PyExc_TypeError, "a check takes one sequence of arguments");
    PyObject *on_stack[REGISTERS_ON_STACK], **registers = on_stack;
    if (self->registers > REGISTERS_ON_STACK && !(registers = PyMem_New(PyObject *, self->registers)))
        return PyErr_NoMemory();

    const Step *step = (const Step *)PyBytes_AS_STRING(self->steps);
    const Step *end = step + PyBytes_GET_SIZE(self->steps) / sizeof(Step);
    int loaded = 0;
    for (Memo *memo = self->memos; step < end; step++, memo++) {
        __builtin_prefetch(memo[LOOK_AHEAD].result, 1);
        int looks_up = step->kind == ITEM || step->kind == LACKS;
        uint64_t version = looks_up ? version_of(step, VALUE(step->first)) : 0;
        if (version && version == memo->version) {
            if (step->kind == LACKS) continue;
            Py_INCREF(memo->result);
            registers[loaded++] = memo->result;
        } else if (step->kind == IDENTICAL) {
            if (identical(VALUE(step->first), VALUE(step->second), VALUE(step->count)) <= 0) break;
        } else if (step->kind >= IS_TRUE) {
            if (test(step->kind, VALUE(step->first), VALUE(step->second)) <= 0) break;
            if (version) memo->version = version;
        } else {
            if (!(registers[loaded] = load(self, step, registers, args[0]))) break;
            *memo = (Memo){registers[loaded++], version};
        }
    }
    PyObject *result = step == end ? outputs(self, registers) : NULL;
    while (loaded--) Py_DECREF(registers[loaded]);
    if (registers != on_stack) PyMem_Free(registers);
    if (result || PyErr_Occurred()) return result;
    Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *steps, *operands, *constants;
    int registers, outputs;
    if (!PyArg_ParseTuple(args, "SSO!ii", &steps, &operands, &PyTuple_Type, &constants, &registers,
                          &outputs))
        return NULL;
    Evaluator *self = (Evaluator *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    Py_INCREF(steps), Py_INCREF(operands), Py_INCREF(constants);
    self->vectorcall = run;
    self->steps = steps, self->operands = operands, self->constants = constants;
    self->registers = registers, self->outputs = outputs;
    self->memos = PyMem_Calloc(PyBytes_GET_SIZE(steps) / sizeof(Step) + LOOK_AHEAD, sizeof(Memo));
    if (!self->memos) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static int traverse(Evaluator *self, visitproc visit, void *arg) {
    Py_VISIT(self->constants);
    return 0;
}

static void destroy(Evaluator *self) {
    PyObject_GC_UnTrack(self);
    PyMem_Free(self->memos);
    Py_XDECREF(self->steps);
    Py_XDECREF(self->operands);
    Py_XDECREF(self->constants);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject EvaluatorType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.runtime._checks.Evaluator",
    .tp_basicsize = sizeof(Evaluator),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Evaluator, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = create,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)destroy,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "sot_core.runtime._checks", NULL, -1};

PyMODINIT_FUNC PyInit__checks(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &EvaluatorType) < 0) Py_CLEAR(module);
    return module;
}
