/* Makes a PyLayer's autograd node behave as an operator's does.
 *
 * Paddle's node forgets its context after one backward pass, so that a second one crashes, and it
 * never says whether the graph is retained. Our nodes get a copy of its virtual table in which
 * both are mended: in effect, a subclass. autograd.py finds the addresses and checks them.
 */
#include "extension.h"

/* The table starts with two words that describe the class, then two destructors. */
enum { PREFIX = 2, CALL = 2, CLEAR = 3, METHODS = 6 };

typedef void *Call(void *result, void *node, void *grads, bool create_graph, bool is_new_grad);
typedef void Clear(void *node);

static void *table[PREFIX + METHODS];
static Call *call_pylayer;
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
    return call_pylayer(result, node, grads, create_graph, is_new_grad);
}

/* Called after a backward pass that does not retain the graph. */
static void clear(void *node) {
    mark_cleared(node);
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyObject_SetAttrString(*context_of(node), "tape", Py_None)) PyErr_WriteUnraisable(NULL);
    PyGILState_Release(state);
}

PyObject *bind_nodes(PyObject *module, PyObject *args) {
    unsigned long long pylayer_table, plain_clear;
    if (!PyArg_ParseTuple(args, "KKnn", &pylayer_table, &plain_clear, &node_offset, &context_offset))
        return NULL;
    memcpy(table, (void **)(uintptr_t)pylayer_table - PREFIX, sizeof table);
    call_pylayer = (Call *)table[PREFIX + CALL];
    mark_cleared = (Clear *)(uintptr_t)plain_clear;
    table[PREFIX + CALL] = (void *)call;
    table[PREFIX + CLEAR] = (void *)clear;
    Py_RETURN_NONE;
}

PyObject *make_reusable(PyObject *module, PyObject *context) {
    void ***node = *(void ****)((char *)context + node_offset);
    if (node) *node = table + PREFIX;
    Py_RETURN_NONE;
}
