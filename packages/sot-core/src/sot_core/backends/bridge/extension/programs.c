/* Runs one of an executable's programs on Paddle's tensors, in one call from Python. */
#include "extension.h"

#include <stdlib.h>

#pragma GCC visibility push(hidden)
#include "executor.c"
#pragma GCC visibility pop

/* What each output is to be. */
enum { PLAIN = 'p', LEAF = 'l', LASTING_BLOCK = 'b' };
enum { LOCAL_REGISTERS = 1024, MANY_INPUTS = 128 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *words, *code, *outputs, *fallback;
    const sot_program *program;
    bool writes;
    /* Bound once, unless there are parameters or the program sets sizes. */
    sot_number *room, *registers;
} Program;

static int64_t living_programs;

static void describe(const sot_operand *operand, const sot_number *registers, Description *out) {
    out->dtype = paddles_dtype(operand->dtype), out->item_bytes = operand->item_bytes;
    out->rank = operand->rank;
    for (int axis = 0; axis < operand->rank; axis++) out->sizes[axis] = registers[operand->sizes[axis]].integer;
}

static Outcome borrow(PyObject *object, const sot_operand *operand, const sot_number *registers, Borrowed *out) {
    /* An empty tensor may have no storage. */
    if (operand->use == SOT_UNUSED || !sot_bytes(operand, registers)) return DONE;
    if (Py_TYPE(object) == &BlockType) {
        out->data = ((Block *)object)->memory.data;
        return ((Block *)object)->memory.bytes >= sot_bytes(operand, registers) ? DONE : DECLINED;
    }
    if (operand->dtype == SOT_BLOCK) return DECLINED;
    Description wanted;
    describe(operand, registers, &wanted);
    return tensor_borrow(object, &wanted, operand->use == SOT_WRITTEN, out);
}

static PyObject *make(const sot_operand *operand, const sot_number *registers, char kind, char **data) {
    if (operand->dtype == SOT_BLOCK || kind == LASTING_BLOCK) {
        PyObject *block = block_new(sot_bytes(operand, registers), kind != LASTING_BLOCK);
        if (block) *data = ((Block *)block)->memory.data;
        return block;
    }
    Description description;
    describe(operand, registers, &description);
    return tensor_new(&description, kind == LEAF, data);
}

typedef struct {
    const char *begin, *end;
    bool is_written;
} Span;

static int by_beginning(const void *left, const void *right) {
    const char *a = ((const Span *)left)->begin, *b = ((const Span *)right)->begin;
    return (a > b) - (a < b);
}

/* Steps take for granted that an input which they write is no part of another. */
static bool writes_overlap(const sot_program *program, const sot_number *registers, const Borrowed *inputs) {
    Span spans[program->inputs];
    size_t count = 0;
    const sot_operand *operand = sot_first_operand(program);
    for (int64_t i = 0; i < program->inputs; i++, operand = sot_next_operand(operand))
        if (operand->use != SOT_UNUSED)
            spans[count++] = inputs[i].source_end
                                 ? (Span){inputs[i].source_begin, inputs[i].source_end, false}
                                 : (Span){inputs[i].data, inputs[i].data + sot_bytes(operand, registers), operand->use == SOT_WRITTEN};
    qsort(spans, count, sizeof *spans, by_beginning);
    const char *end = NULL, *end_of_writes = NULL;
    for (Span *span = spans; span < spans + count; span++) {
        if (span->begin < (span->is_written ? end : end_of_writes)) return true;
        if (span->end > end) end = span->end;
        if (span->is_written) end_of_writes = span->end;
    }
    return false;
}

/* The executor has made these in memory of its own, since it runs without the GIL. */
static Outcome collect_late(const Program *self, const sot_operand *operand, const sot_frame *frame, PyObject *results) {
    for (int64_t i = 0; i < self->program->outputs; i++, operand = sot_next_operand(operand)) {
        if (operand->use != SOT_LATE) continue;
        char *data;
        PyObject *result = make(operand, frame->registers, PyBytes_AS_STRING(self->outputs)[i], &data);
        if (!result) return RAISED;
        PyTuple_SET_ITEM(results, i, result);
        int64_t bytes = sot_bytes(operand, frame->registers);
        if (bytes) memcpy(data, frame->bases[1 + self->program->inputs + i], bytes);
    }
    return DONE;
}

static Outcome execute(const Program *self, sot_number *registers, PyObject *const *args,
                       Borrowed *inputs, PyObject *results) {
    const sot_program *program = self->program;
    char *bases[sot_base_count(program)], **data = bases + 1;
    int64_t capacities[program->sets_sizes ? sot_base_count(program) : 1];
    if (program->sets_sizes) memset(bases, 0, sizeof bases), memset(capacities, 0, sizeof capacities);
    if (program->inputs >= MANY_INPUTS) Py_DECREF(prefetch(NULL, args, program->inputs));
    const sot_operand *operand = sot_first_operand(program);
    for (int64_t i = 0; i < program->inputs; i++, operand = sot_next_operand(operand)) {
        Outcome outcome = borrow(args[i], operand, registers, &inputs[i]);
        if (outcome != DONE) return outcome;
        *data++ = inputs[i].data;
    }
    if (self->writes && writes_overlap(program, registers, inputs)) return DECLINED;
    const sot_operand *first_output = operand;
    for (int64_t i = 0; i < program->outputs; i++, data++, operand = sot_next_operand(operand)) {
        if (operand->use == SOT_LATE) continue;
        PyObject *result = make(operand, registers, PyBytes_AS_STRING(self->outputs)[i], data);
        if (!result) return RAISED;
        PyTuple_SET_ITEM(results, i, result);
    }
    Memory scratch = take_scratch(registers[program->arena].integer);
    if (!(bases[0] = scratch.data)) return PyErr_NoMemory(), RAISED;
    const sot_code *code = (const sot_code *)PyBytes_AS_STRING(self->code);
    int (*poll)(void *) = handles_signals() ? is_interrupted : NULL;
    Watch watch = {PyEval_SaveThread(), 0};
    sot_frame frame = {registers, bases, capacities, INT64_MAX, poll, &watch};
    enum sot_status status = sot_execute(program, code, &frame);
    PyEval_RestoreThread(watch.thread);
    return_scratch(scratch);
    if (status == SOT_TORN) PyErr_NoMemory();
    Outcome outcome = status == SOT_DONE ? DONE : status == SOT_TORN || status == SOT_INTERRUPTED ? RAISED : DECLINED;
    if (!program->sets_sizes) return outcome;
    if (outcome == DONE) outcome = collect_late(self, first_output, &frame, results);
    sot_release(program, &frame);
    return outcome;
}

/* An int beyond 64 bits is declined. */
static sot_number *bind(const sot_program *program, PyObject *const *numbers, sot_number *room) {
    sot_number parameters[program->parameters + 1];
    for (int64_t i = 0; i < program->parameters; i++) {
        if (PyFloat_Check(numbers[i])) parameters[i].real = PyFloat_AS_DOUBLE(numbers[i]);
        else if ((parameters[i].integer = PyLong_AsLongLong(numbers[i])) == -1 && PyErr_Occurred())
            return PyErr_Clear(), NULL;
    }
    return sot_bind(program, parameters, room);
}

static PyObject *program_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names) {
    const Program *self = (Program *)object;
    const sot_program *program = self->program;
    int64_t count = program->inputs + program->parameters;
    if (PyVectorcall_NARGS(flags) != count || names)
        return PyErr_Format(PyExc_TypeError, "the program takes %lld arguments", (long long)count);
    sot_number local[LOCAL_REGISTERS], *room = NULL;
    sot_number *registers = self->registers;
    if (!self->room) {
        if (sot_register_count(program) > LOCAL_REGISTERS && !(room = PyMem_New(sot_number, sot_register_count(program))))
            return PyErr_NoMemory();
        registers = bind(program, args + program->inputs, room ? room : local);
    }
    Borrowed inputs[program->inputs + 1];
    memset(inputs, 0, sizeof inputs);
    PyObject *results = PyTuple_New(program->outputs);
    Outcome outcome = !results ? RAISED : !registers ? DECLINED : execute(self, registers, args, inputs, results);
    for (int64_t i = 0; i < program->inputs; i++) give_back(&inputs[i]);
    PyMem_Free(room);
    if (outcome == DONE) return results;
    Py_XDECREF(results);
    if (outcome == RAISED) return NULL;
    if (self->fallback == Py_None) Py_RETURN_NONE;
    return PyObject_Vectorcall(self->fallback, args, flags, NULL);
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *words, *code, *outputs, *fallback;
    if (!PyArg_ParseTuple(args, "SSSO", &words, &code, &outputs, &fallback)) return NULL;
    const sot_program *program = (const sot_program *)PyBytes_AS_STRING(words);
    if ((size_t)PyBytes_GET_SIZE(words) < sizeof *program || program->format != SOT_FORMAT ||
        program->outputs != PyBytes_GET_SIZE(outputs))
        return PyErr_Format(PyExc_ValueError, "the program is not of this version, or has other outputs");
    Program *self = (Program *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    living_programs++;
    Py_INCREF(self->words = words);
    Py_INCREF(self->code = code);
    Py_INCREF(self->outputs = outputs);
    Py_INCREF(self->fallback = fallback);
    self->call = program_call, self->program = program, self->writes = program->commit < program->words;
    if (!program->parameters && !program->sets_sizes) {
        if (!(self->room = PyMem_New(sot_number, sot_register_count(program) + 1))) {
            Py_DECREF(self);
            return PyErr_NoMemory();
        }
        self->registers = sot_bind(program, NULL, self->room);
    }
    return (PyObject *)self;
}

static void program_dealloc(PyObject *object) {
    Program *self = (Program *)object;
    Py_DECREF(self->words);
    Py_DECREF(self->code);
    Py_DECREF(self->outputs);
    Py_DECREF(self->fallback);
    PyMem_Free(self->room);
    Py_TYPE(object)->tp_free(object);
    if (!--living_programs) free_spare_memory();
}

static PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.backends.bridge._call.Program",
    .tp_doc = "Program(words, code, outputs, fallback)(*inputs, *parameters) gives the tuple of outputs. If "
              "a step fails or an input does not fit, it calls the fallback instead, or gives None.",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Program, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = program_new,
    .tp_dealloc = program_dealloc,
};

static PyMethodDef functions[] = {
    {"bind_python", bind_python, METH_VARARGS, "Takes what reads and makes tensors in Python."},
    {"bind_tensors", bind_tensors, METH_O, "Takes the addresses of Paddle's functions."},
    {"stamp", stamp, METH_O, "A number that changes when one of the tensors is another, or is changed."},
    {"prefetch", (PyCFunction)(void (*)(void))prefetch, METH_FASTCALL,
     "Starts to fetch what Paddle knows of those arguments that are tensors."},
    {"bind_nodes", bind_nodes, METH_O, "Takes the layout of Paddle's autograd nodes."},
    {"make_reusable", make_reusable, METH_O, "Mends the node of a PyLayer's context."},
    {"report_stale_tensor", report_stale_tensor, METH_NOARGS, "Fails the node that is running."},
    {"wanted_gradients", wanted_gradients, METH_O, "A flag for each input of the node that is running."},
    {"call_uninterrupted", (PyCFunction)(void (*)(void))call_uninterrupted, METH_FASTCALL,
     "Makes a call, and postpones the exceptions of signal handlers."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_call", NULL, -1, functions};

PyMODINIT_FUNC PyInit__call(void) {
    keep_freed_pages();
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&ProgramType, &MatcherType, &BlockType};
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
    return module;
}
