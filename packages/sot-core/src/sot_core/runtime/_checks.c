/* Evaluates a cache entry's guards. A model has thousands, and they run on every call. */
#include "_shortcuts.h"
#include "_steps.h"

enum { REGISTERS_ON_STACK = 256 };
/* Making a shortcut costs about two runs. One that has served LASTING_HITS was worth it. */
enum { FEWEST_STEPS = 64, RUNS_BEFORE_SHORTCUT = 2, LASTING_HITS = 16 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *steps, *operands, *constants, *prefetch;
    Program program;
    Shortcut *shortcut;
    uint8_t *habits; /* One for each constant, from the last to the first, and then each register. */
    long runs, shortcuts_taken;
} Evaluator;

static PyObject *outputs(const Program *program, PyObject **registers) {
    PyObject *result = PyTuple_New(program->output_count);
    for (int index = 0; result && index < program->output_count; index++) {
        PyObject *value = VALUE(program->outputs[index]);
        Py_INCREF(value);
        PyTuple_SET_ITEM(result, index, value);
    }
    return result;
}

/* Both runs give NULL if a guard fails, and also on an error. */
static PyObject *run_shortcut(Evaluator *self, Shortcut *shortcut, PyObject **registers,
                              PyObject *arguments) {
    const Program *program = &self->program;
    PyObject **kept = registers + program->register_count;
    for (int i = 0; i < shortcut->kept_count; i++) {
        kept[i] = registers[shortcut->kept[i]] = shortcut->found[shortcut->kept[i]];
        Py_INCREF(kept[i]);
    }
    PyObject *result = PyObject_Vectorcall(self->prefetch, kept, shortcut->kept_count, NULL);
    const int *next = shortcut->steps, *end = next + shortcut->step_count;
    if (result) {
        Py_DECREF(result);
        while (next < end && take(program, &program->steps[*next], registers, arguments)) next++;
        result = next == end ? outputs(program, registers) : NULL;
    }
    while (next-- > shortcut->steps)
        if (is_load(&program->steps[*next])) Py_DECREF(registers[program->steps[*next].target]);
    for (int i = 0; i < shortcut->kept_count; i++) Py_DECREF(kept[i]);
    if (result && shortcut->hits < LASTING_HITS) shortcut->hits++;
    self->shortcuts_taken++;
    return result;
}

/* Replaces the shortcut, if its `failure` was a false alarm. */
static PyObject *run_whole(Evaluator *self, const Shortcut *shortcut, const Witness *failure,
                           PyObject **registers, PyObject *arguments) {
    const Program *program = &self->program;
    const Step *step = program->steps, *end = step + program->step_count;
    int loaded = 0;
    for (; step < end && take(program, step, registers, arguments); step++) loaded += is_load(step);
    PyObject *result = step == end ? outputs(program, registers) : NULL;
    if (result && self->habits && ++self->runs >= RUNS_BEFORE_SHORTCUT) {
        uint8_t *habits = self->habits + program->constant_count;
        if (failure && shortcut->hits < LASTING_HITS) learn(habits, shortcut, failure, program, registers);
        Shortcut *made = make_shortcut(program, registers, arguments, habits);
        release(self->shortcut);
        self->shortcut = made;
    }
    while (loaded--) Py_DECREF(registers[loaded]);
    return result;
}

static PyObject *run(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords) {
    Evaluator *self = (Evaluator *)callable;
    if (PyVectorcall_NARGS(count) != 1 || keywords || !(PyTuple_CheckExact(*args) || PyList_CheckExact(*args)))
        return PyErr_Format(PyExc_TypeError, "a check takes one tuple or list of arguments");
    Shortcut *shortcut = self->shortcut;
    const int room = self->program.register_count + (shortcut ? shortcut->kept_count : 0);
    PyObject *on_stack[REGISTERS_ON_STACK], **registers = on_stack;
    if (room > REGISTERS_ON_STACK && !(registers = PyMem_New(PyObject *, room))) return PyErr_NoMemory();

    if (shortcut) shortcut->users++; /* A step may let another thread replace it. */
    const Witness *failure = shortcut ? first_failure(shortcut, &self->program, *args) : NULL;
    PyObject *result = shortcut && !failure ? run_shortcut(self, shortcut, registers, *args)
                                            : run_whole(self, shortcut, failure, registers, *args);
    release(shortcut);
    if (registers != on_stack) PyMem_Free(registers);
    if (result || PyErr_Occurred()) return result;
    Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *steps, *operands, *constants, *prefetch;
    int registers, outputs;
    if (!PyArg_ParseTuple(args, "SSO!iiO", &steps, &operands, &PyTuple_Type, &constants, &registers,
                          &outputs, &prefetch))
        return NULL;
    Evaluator *self = (Evaluator *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    Py_INCREF(steps), Py_INCREF(operands), Py_INCREF(constants), Py_INCREF(prefetch);
    self->vectorcall = run;
    self->steps = steps, self->operands = operands, self->constants = constants;
    self->prefetch = prefetch;
    const int *numbers = (const int *)PyBytes_AS_STRING(operands);
    self->program = (Program){
        (const Step *)PyBytes_AS_STRING(steps), numbers,
        numbers + PyBytes_GET_SIZE(operands) / sizeof(int) - outputs, PySequence_Fast_ITEMS(constants),
        PyBytes_GET_SIZE(steps) / sizeof(Step), PyTuple_GET_SIZE(constants), registers, outputs,
    };
    if (self->program.step_count >= FEWEST_STEPS)
        self->habits = PyMem_Calloc(PyTuple_GET_SIZE(constants) + registers, 1);
    return (PyObject *)self;
}

static int traverse(Evaluator *self, visitproc visit, void *arg) {
    Py_VISIT(self->constants);
    Py_VISIT(self->prefetch);
    return 0;
}

static void destroy(Evaluator *self) {
    PyObject_GC_UnTrack(self);
    release(self->shortcut);
    PyMem_Free(self->habits);
    Py_XDECREF(self->steps);
    Py_XDECREF(self->operands);
    Py_XDECREF(self->constants);
    Py_XDECREF(self->prefetch);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *statistics(Evaluator *self, PyObject *unused) {
    const int steps = self->shortcut ? self->shortcut->step_count : self->program.step_count;
    return Py_BuildValue("li", self->shortcuts_taken, steps);
}

static PyMethodDef methods[] = {
    {"statistics", (PyCFunction)statistics, METH_NOARGS, NULL},
    {NULL},
};

static PyTypeObject EvaluatorType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.runtime._checks.Evaluator",
    .tp_basicsize = sizeof(Evaluator),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Evaluator, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_methods = methods,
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
