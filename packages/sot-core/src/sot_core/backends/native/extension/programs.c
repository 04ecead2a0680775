/* Runs a list of compiled steps on tensors, in one call from Python. programs.py writes the table:
 *
 *     Header, a Description for each input and each output, then each Step
 */
#include "extension.h"

#include <stdlib.h>

typedef struct {
    int64_t inputs, outputs, steps, scratch_bytes, most_pointers, run_in_parallel;
} Header;

/* The words are a base and an offset for each pointer, then the numbers.
 * Base 0 is the arena; the inputs and the outputs follow. */
typedef struct {
    int64_t function, count, cycles, pointers, numbers, words[];
} Step;

/* The same as in loops.h. */
typedef struct {
    void *const *pointers;
    const int64_t *numbers;
    int failed;
} Arguments;
typedef void Function(void *arguments, int64_t begin, int64_t end);
typedef void Parallel(int64_t count, int64_t cycles, Function *function, void *arguments);

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *table, *fallback;
    const Header *header;
    const Description **operands;
    const Step *first_step;
} Program;

static int64_t living_programs;

static bool run_steps(const Program *program, char *const *bases) {
    const Header *header = program->header;
    void *pointers[header->most_pointers + 1];
    const Step *step = program->first_step;
    for (int64_t done = 0; done < header->steps; done++) {
        const int64_t *word = step->words;
        for (int64_t i = 0; i < step->pointers; i++, word += 2) pointers[i] = bases[word[0]] + word[1];
        Arguments arguments = {pointers, word, 0};
        Function *function = (Function *)(intptr_t)step->function;
        ((Parallel *)(intptr_t)header->run_in_parallel)(step->count, step->cycles, function, &arguments);
        if (arguments.failed) return false;
        step = (const Step *)(word + step->numbers);
    }
    return true;
}

/* Steps take for granted that an input which they write is no part of another. */
static bool writes_overlap(const Program *program, char *const *inputs) {
    const Description **operands = program->operands;
    for (int64_t i = 0; i < program->header->inputs; i++) {
        if (!operands[i]->is_written) continue;
        const char *begin = inputs[i], *end = begin + bytes_of(operands[i]);
        for (int64_t j = 0; j < program->header->inputs; j++)
            if (j != i && inputs[j] < end && begin < inputs[j] + bytes_of(operands[j])) return true;
    }
    return false;
}

typedef enum { DONE, DECLINED, RAISED } Outcome;

/* A strided input is packed into a block, which `held` keeps for the length of the call. */
static Outcome find_input(PyObject *object, const Description *wanted, char **data, PyObject **held) {
    if (wanted->dtype == BLOCK) {
        if (Py_TYPE(object) != &BlockType) return DECLINED;
        *data = ((Block *)object)->memory.data;
        return ((Block *)object)->memory.bytes >= bytes_of(wanted) ? DONE : DECLINED;
    }
    if (!tensor_fits(object, wanted)) return DECLINED;
    *data = tensor_data(object);
    if (tensor_is_contiguous(object)) return DONE;
    if (wanted->is_written) return DECLINED;
    if (!(*held = block_new(bytes_of(wanted)))) return RAISED;
    tensor_pack(object, wanted, *data = ((Block *)*held)->memory.data);
    return DONE;
}

static Outcome execute(const Program *program, PyObject *const *args, PyObject **held, PyObject *results) {
    const Header *header = program->header;
    char *bases[1 + header->inputs + header->outputs], **data = bases + 1;
    const Description **operand = program->operands;
    for (int64_t i = 0; i < header->inputs; i++) {
        Outcome outcome = find_input(args[i], *operand++, data++, &held[i]);
        if (outcome != DONE) return outcome;
    }
    if (writes_overlap(program, bases + 1)) return DECLINED;
    for (int64_t i = 0; i < header->outputs; i++, operand++) {
        bool is_block = (*operand)->dtype == BLOCK;
        PyObject *result = is_block ? block_new(bytes_of(*operand)) : tensor_new(*operand);
        if (!result) return RAISED;
        PyTuple_SET_ITEM(results, i, result);
        *data++ = is_block ? ((Block *)result)->memory.data : tensor_data(result);
    }
    Memory scratch = take_scratch(header->scratch_bytes);
    if (!(bases[0] = scratch.data)) return PyErr_NoMemory(), RAISED;
    bool succeeded;
    Py_BEGIN_ALLOW_THREADS
    succeeded = run_steps(program, bases);
    Py_END_ALLOW_THREADS
    return_scratch(scratch);
    return succeeded ? DONE : DECLINED;
}

static PyObject *program_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *names) {
    const Program *program = (Program *)self;
    int64_t inputs = program->header->inputs;
    if (PyVectorcall_NARGS(flags) < inputs || names)
        return PyErr_Format(PyExc_TypeError, "the program takes %lld inputs", (long long)inputs);
    PyObject *results = PyTuple_New(program->header->outputs);
    if (!results) return NULL;
    PyObject *held[inputs + 1];
    memset(held, 0, sizeof held);
    Outcome outcome = execute(program, args, held, results);
    for (int64_t i = 0; i < inputs; i++) Py_XDECREF(held[i]);
    if (outcome == DONE) return results;
    Py_DECREF(results);
    if (outcome == RAISED) return NULL;
    if (program->fallback == Py_None) Py_RETURN_NONE;
    return PyObject_Vectorcall(program->fallback, args, flags, NULL);
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *table, *fallback;
    if (!PyArg_ParseTuple(args, "SO", &table, &fallback)) return NULL;
    Program *program = (Program *)type->tp_alloc(type, 0);
    if (!program) return NULL;
    living_programs++;
    Py_INCREF(program->table = table);
    Py_INCREF(program->fallback = fallback);
    program->call = program_call;
    const Header *header = program->header = (const Header *)PyBytes_AS_STRING(table);
    int64_t operands = header->inputs + header->outputs;
    if (!(program->operands = PyMem_New(const Description *, operands + 1))) {
        Py_DECREF(program);
        return PyErr_NoMemory();
    }
    const Description *operand = (const Description *)(header + 1);
    for (int64_t i = 0; i < operands; i++) {
        program->operands[i] = operand;
        operand = (const Description *)(operand->sizes + operand->rank);
    }
    program->first_step = (const Step *)operand;
    return (PyObject *)program;
}

static void program_dealloc(PyObject *self) {
    Program *program = (Program *)self;
    Py_DECREF(program->table);
    Py_DECREF(program->fallback);
    PyMem_Free(program->operands);
    Py_TYPE(self)->tp_free(self);
    if (!--living_programs) free_spare_memory();
}

static PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.backends.native._call.Program",
    .tp_doc = "Program(table, fallback)(*inputs) gives the tuple of outputs. If a step fails or an "
              "input does not fit, it gives fallback(*inputs), or None if there is no fallback.",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Program, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = program_new,
    .tp_dealloc = program_dealloc,
};

static PyMethodDef functions[] = {
    {"bind_tensors", bind_tensors, METH_VARARGS, "Takes the addresses of Paddle's functions."},
    {"bind_nodes", bind_nodes, METH_O, "Takes the layout of Paddle's autograd nodes."},
    {"make_reusable", make_reusable, METH_O, "Mends the node of a PyLayer's context."},
    {"report_stale_tensor", report_stale_tensor, METH_NOARGS, "Fails the node that is running."},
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
