/* Makes a PyLayer's autograd node behave as an operator's does.
 *
 * Paddle's node crashes in a second backward pass, never says whether the graph is retained, drops
 * what hooks return, and refuses a gradient that `paddle.grad` has no use for without saying which.
 * Our nodes get a copy of its virtual table in which all that is mended: in effect, a subclass.
 * probe.py finds the addresses and offsets, and checks them.
 *
 * A C++ function that returns an object takes the object's address as a first argument.
 */
#include "extension.h"

/* The table starts with two words that describe the class, then two destructors. */
enum { PREFIX = 2, CALL = 2, CLEAR = 3, COPY = 4, METHODS = 6 };

typedef void *Call(void *result, void *node, void *grads, bool create_graph, bool is_new_grad);
typedef void *Copy(void ****result, void *node);

/* Room for a small_vector of 15 vectors. */
typedef struct {
    void *words[64];
} Gradients;

/* The header of a std::map. It is empty if `first` points to itself. */
typedef struct {
    void *colour, *root, *first, *last;
    size_t size;
} Map;

/* A code, and a std::string. */
typedef struct {
    int code;
    const char *text;
    size_t length, capacity[2];
} ErrorSummary;

static struct {
    void **methods;
    void (*mark_cleared)(void *node);
    bool ***(*input_is_stopped)(void *node);
    void (*apply_hooks)(Gradients *result, void *node, void *grads);
    void (*destroy)(Gradients *grads);
    void *(*allocate_exception)(size_t bytes);
    void (*make_error)(void *error, const ErrorSummary *summary, const char *file, int line);
    void *error_type, *destroy_error;
    void (*throw_exception)(void *error, void *type, void *destructor);
    size_t node_offset, context_offset, hook_count_offset;
} paddle;

/* Paddle would turn any Python exception into OSError, and eager raises RuntimeError for this. */
static _Thread_local bool found_stale_tensor;

/* The slots of the running node's inputs, and the first one's flag, which `call` overwrites. */
static _Thread_local struct Running {
    bool **slots, is_first_stopped;
} running;

PyObject *wanted_gradients(PyObject *module, PyObject *number) {
    Py_ssize_t count = PyLong_AsSsize_t(number);
    if (count < 1 || !running.slots) return PyErr_Format(PyExc_ValueError, "no node is running");
    PyObject *flags = PyBytes_FromStringAndSize(NULL, count);
    size_t stride = (running.slots[1] - running.slots[0]) / count;
    for (Py_ssize_t i = 0; flags && i < count; i++)
        PyBytes_AS_STRING(flags)[i] = !(i ? running.slots[0][i * stride] : running.is_first_stopped);
    return flags;
}

PyObject *report_stale_tensor(PyObject *module, PyObject *unused) {
    found_stale_tensor = true;
    Py_RETURN_NONE;
}

static void throw_for_stale_tensor(void) {
    enum { PERMISSION_DENIED = 7, ERROR_BYTES = 1024 };
    static const char text[] = "A tensor used in gradient computation has been modified by an "
                               "inplace operation since the forward pass.";
    ErrorSummary summary = {PERMISSION_DENIED, text, sizeof text - 1, {sizeof text - 1}};
    void *error = paddle.allocate_exception(ERROR_BYTES);
    paddle.make_error(error, &summary, __FILE__, __LINE__);
    paddle.throw_exception(error, paddle.error_type, paddle.destroy_error);
}

/* `paddle.grad` works on copies of nodes, which share the context and so must not clear it. */
static void *table[PREFIX + METHODS], *table_of_copies[PREFIX + METHODS];

static PyObject **context_of(void *node) {
    return (PyObject **)((char *)node + paddle.context_offset);
}

static Map *hooks_of(void *node) {
    return (Map *)((char *)node + paddle.hook_count_offset - offsetof(Map, size));
}

/* What has to be put back after Paddle's method, even if it throws. */
typedef struct {
    void *node;
    PyObject *context;
    Map hooks;
    Gradients *hooked;
    struct Running outer;
} Loan;

static void end_loan(Loan *loan) {
    if (*context_of(loan->node)) { /* It threw, and still has its own reference. */
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(loan->context);
        PyGILState_Release(state);
    }
    *context_of(loan->node) = loan->context;
    running = loan->outer;
    if (loan->hooked) {
        *hooks_of(loan->node) = loan->hooks;
        paddle.destroy(loan->hooked);
    }
}

static void *call(void *result, void *node, void *grads, bool create_graph, bool is_new_grad) {
    Gradients hooked;
    Map *hooks = hooks_of(node);
    bool has_hooks = hooks->size;
    if (has_hooks) paddle.apply_hooks(&hooked, node, grads);
    __attribute__((cleanup(end_loan))) Loan loan = {node, *context_of(node), *hooks, NULL, running};
    if (has_hooks) {
        *hooks = (Map){.first = hooks, .last = hooks};
        grads = loan.hooked = &hooked;
    }
    PyGILState_STATE state = PyGILState_Ensure();
    Py_INCREF(loan.context);
    PyGILState_Release(state);
    /* Only the first of a list of inputs is checked. An unused gradient has no edge to follow. */
    bool **slots = *paddle.input_is_stopped(node);
    running = (struct Running){slots, **slots};
    **slots = false;
    found_stale_tensor = false;
    ((Call *)paddle.methods[CALL])(result, node, grads, create_graph, is_new_grad);
    if (found_stale_tensor) {
        found_stale_tensor = false;
        paddle.destroy(result);
        throw_for_stale_tensor();
    }
    return result;
}

static void *copy(void ****result, void *node) {
    ((Copy *)paddle.methods[COPY])(result, node);
    **result = table_of_copies + PREFIX;
    return result;
}

/* Called after a backward pass that does not retain the graph. */
static void clear(void *node) {
    paddle.mark_cleared(node);
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyObject_SetAttrString(*context_of(node), "tape", Py_None)) PyErr_WriteUnraisable(NULL);
    PyGILState_Release(state);
}

PyObject *bind_nodes(PyObject *module, PyObject *words) {
    if (!PyBytes_Check(words) || PyBytes_GET_SIZE(words) != sizeof paddle)
        return PyErr_Format(PyExc_ValueError, "an address is missing");
    memcpy(&paddle, PyBytes_AS_STRING(words), sizeof paddle);
    memcpy(table, paddle.methods - PREFIX, sizeof table);
    table[PREFIX + CALL] = (void *)call;
    table[PREFIX + COPY] = (void *)copy;
    memcpy(table_of_copies, table, sizeof table);
    table[PREFIX + CLEAR] = (void *)clear;
    Py_RETURN_NONE;
}

PyObject *make_reusable(PyObject *module, PyObject *context) {
    void ***node = *(void ****)((char *)context + paddle.node_offset);
    if (node) *node = table + PREFIX;
    Py_RETURN_NONE;
}
