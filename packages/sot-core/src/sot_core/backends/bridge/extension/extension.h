/* The hot path between Paddle and compiled code: the module `_call`. */
#ifndef SOT_EXTENSION_H
#define SOT_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#include "executable.h"

/* ---- Paddle's tensors (tensors.c) ---- */

enum { MAX_RANK = 9, ANY_SIZE = -1 };

/* `dtype` is Paddle's number for it. */
typedef struct {
    int64_t dtype, item_bytes, rank, sizes[SOT_MAX_RANK];
} Description;

static inline int64_t bytes_of(const Description *tensor) {
    int64_t bytes = tensor->item_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= tensor->sizes[axis];
    return bytes;
}

/* Dense memory that stays valid until it is given back, whatever other threads do to its tensor. */
typedef struct {
    char *data;
    void *storage;   /* The counts of a std::shared_ptr, or NULL. */
    PyObject *owner; /* Or NULL. */
    /* If `data` is a copy of a strided view, the memory that the view reaches; else NULL. */
    const char *source_begin, *source_end;
} Borrowed;

typedef enum { DONE, DECLINED, RAISED } Outcome;

/* All of these need the GIL. A strided tensor is copied, unless it is to be written. */
Outcome tensor_borrow(PyObject *object, const Description *wanted, bool is_written, Borrowed *out);
void give_back(Borrowed *borrowed);
PyObject *tensor_new(const Description *description, bool needs_gradient, char **data);
int64_t paddles_dtype(int64_t place);
PyObject *bind_python(PyObject *module, PyObject *args);
PyObject *bind_tensors(PyObject *module, PyObject *words);
PyObject *stamp(PyObject *module, PyObject *tensors);
PyObject *prefetch(PyObject *module, PyObject *const *objects, Py_ssize_t count);
extern PyTypeObject MatcherType;

/* ---- Memory that is no tensor (blocks.c) ---- */

typedef struct {
    char *data;
    int64_t bytes;
} Memory;

typedef struct {
    PyObject_HEAD
    Memory memory;
    bool is_recycled;
} Block;

/* Without memory, `data` is NULL. All of these need the GIL. */
Memory take_scratch(int64_t bytes);
void return_scratch(Memory memory);
PyObject *block_new(int64_t bytes, bool is_recycled);
void free_spare_memory(void);
void keep_freed_pages(void);
extern PyTypeObject BlockType;

/* ---- Autograd nodes (nodes.c) ---- */

PyObject *bind_nodes(PyObject *module, PyObject *words);
PyObject *report_stale_tensor(PyObject *module, PyObject *unused);
PyObject *make_reusable(PyObject *module, PyObject *context);
PyObject *wanted_gradients(PyObject *module, PyObject *count);

/* ---- Signals (signals.c) ---- */

void watch_signals(unsigned long main_thread);
/* The state of a call that has given up the GIL. */
typedef struct {
    PyThreadState *thread;
    int64_t due;
} Watch;
bool handles_signals(void);
int is_interrupted(void *watch);
PyObject *call_uninterrupted(PyObject *module, PyObject *const *args, Py_ssize_t count);

#pragma GCC visibility pop

#endif
