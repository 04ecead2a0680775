/* Makes a PyLayer's autograd node behave as an operator's does.
 *
 * Paddle's node forgets its context after one backward pass, so that a second one crashes. It never
 * says whether the graph is retained, and it refuses a gradient that `paddle.grad` has no use for,
 * without saying which. Our nodes get a copy of its virtual table in which all that is mended: in
 * effect, a subclass. autograd.py finds the addresses and checks them.
 */
#include "extension.h"

/* The table starts with two words that describe the class, then two destructors. */
enum { PREFIX = 2, CALL = 2, CLEAR = 3, COPY = 4, METHODS = 6 };

typedef void *Call(void *result, void *node, void *grads, bool create_graph, bool is_new_grad);
typedef void Clear(void *node);
typedef void *Copy(void ****result, void *node);
typedef bool ***FirstInputIsStopped(void *node);

/* `paddle.grad` works on copies of nodes, which share the context and so must not clear it. */
static void *table[PREFIX + METHODS], *table_of_copies[PREFIX + METHODS];
static Call *call_pylayer;
static Copy *copy_pylayer;
static FirstInputIsStopped *input_slots;
static Clear *mark_cleared;
static Py_ssize_t node_offset, context_offset;

static PyObject **context_of(void *node) { return (PyObject **)((char *)node + context_offset); }

typedef struct {
    PyObject **place, *context;
} Loan;

static void end_loan(Loan *loan) {
    if (*loan->place) { /* An exception passed, and the node still has its own reference. */
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(loan->context);
        PyGILState_Release(state);
    }
    *loan->place = loan->context;
}

static void *call(void *result, void *node, void *grads, bool create_graph, bool is_new_grad) {
    __attribute__((cleanup(end_loan))) Loan loan = {context_of(node), *context_of(node)};
    PyGILState_STATE state = PyGILState_Ensure();
    Py_INCREF(loan.context);
    PyGILState_Release(state);
    /* Only the first of a list of inputs is checked. An unused gradient has no edge to follow. */
    ***input_slots(node) = false;
    return call_pylayer(result, node, grads, create_graph, is_new_grad);
}

static void *copy(void ****result, void *node) {
    copy_pylayer(result, node);
    **result = table_of_copies + PREFIX;
    return result;
}

/* Called after a backward pass that does not retain the graph. */
static void clear(void *node) {
    mark_cleared(node);
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyObject_SetAttrString(*context_of(node), "tape", Py_None)) PyErr_WriteUnraisable(NULL);
    PyGILState_Release(state);
}

PyObject *bind_nodes(PyObject *module, PyObject *args) {
    unsigned long long pylayer_table, plain_clear, slots;
    if (!PyArg_ParseTuple(args, "KKKnn", &pylayer_table, &plain_clear, &slots, &node_offset,
                          &context_offset))
        return NULL;
    memcpy(table, (void **)(uintptr_t)pylayer_table - PREFIX, sizeof table);
    call_pylayer = (Call *)table[PREFIX + CALL];
    mark_cleared = (Clear *)(uintptr_t)plain_clear;
    copy_pylayer = (Copy *)table[PREFIX + COPY];
    input_slots = (FirstInputIsStopped *)(uintptr_t)slots;
    table[PREFIX + CALL] = (void *)call;
    table[PREFIX + COPY] = (void *)copy;
    memcpy(table_of_copies, table, sizeof table);
    table[PREFIX + CLEAR] = (void *)clear;
    Py_RETURN_NONE;
}

PyObject *make_reusable(PyObject *module, PyObject *context) {
    void ***node = *(void ****)((char *)context + node_offset);
    if (node) *node = table + PREFIX;
    Py_RETURN_NONE;
}
