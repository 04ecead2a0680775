/* The hot path of the native backend: the module `_call`. */
#ifndef SOT_EXTENSION_H
#define SOT_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* ---- Paddle's tensors (tensors.c) ---- */

enum { MAX_RANK = 9 };

/* A tensor as a table describes it. `dtype` is Paddle's number for it, or BLOCK.
 * An input may be written, and an output may need a gradient. */
typedef struct {
    int64_t dtype, item_bytes, is_written, needs_gradient, rank, sizes[];
} Description;
enum { BLOCK = -1, ANY_SIZE = -1 };

static inline int64_t bytes_of(const Description *tensor) {
    int64_t bytes = tensor->item_bytes;
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= tensor->sizes[axis];
    return bytes;
}

/* Whether the object is a dense tensor on the CPU, of that dtype and shape. */
bool tensor_fits(PyObject *object, const Description *wanted);
bool tensor_is_contiguous(PyObject *tensor);
char *tensor_data(PyObject *tensor);
void tensor_pack(PyObject *tensor, const Description *description, char *out);
PyObject *tensor_new(const Description *description);
PyObject *bind_tensors(PyObject *module, PyObject *args);
extern PyTypeObject MatcherType;

/* ---- Memory that is no tensor (blocks.c) ---- */

typedef struct {
    char *data;
    int64_t bytes;
} Memory;

typedef struct {
    PyObject_HEAD
    Memory memory;
} Block;

/* Without memory, `data` is NULL. All of these need the GIL. */
Memory take_scratch(int64_t bytes);
void return_scratch(Memory memory);
PyObject *block_new(int64_t bytes);
void free_spare_memory(void);
void keep_freed_pages(void);
extern PyTypeObject BlockType;

/* ---- Autograd nodes (nodes.c) ---- */

PyObject *bind_nodes(PyObject *module, PyObject *words);
PyObject *report_stale_tensor(PyObject *module, PyObject *unused);
PyObject *make_reusable(PyObject *module, PyObject *context);

#pragma GCC visibility pop

#endif
