/* Reads and makes tensors through the C++ functions that Paddle's libraries export.
 *
 * Python's route costs more than a small kernel does. tensors.py finds the functions, and tests
 * them against Python's answers before anything relies on them.
 */
#include "extension.h"

typedef struct {
    int64_t sizes[MAX_RANK];
    int rank;
} DDim;

typedef struct {
    const int64_t *begin, *end, *capacity;
    bool is_from_tensor;
} IntArray;

/* Paddle's visitor for the flag. Python's setter would also make a node, which costs far more. */
typedef struct {
    void *methods;
    bool value;
} StopGradient;

static struct {
    bool (*initialized)(void *), (*is_dense)(void *), (*is_cpu)(void *), (*is_contiguous)(void *);
    int (*dtype)(void *);
    const DDim *(*dims)(void *), *(*strides)(void *);
    char *(*data)(void *);
    const void *(*place)(void *);
    void *(*autograd_meta)(void *);
    void (*set_stop_gradient)(const StopGradient *, void *meta);
    /* May be NULL. The first argument is where C++ builds the result. */
    void (*empty)(void *, const IntArray *, int dtype, const void *place, void *no_output);
} paddle;

static PyObject *sample, *allocate, *stop_gradient_name;

/* C cannot catch the exception of a failed allocation, so larger ones are left to Python. */
enum { LARGEST_DIRECT_BYTES = 256 << 10 };

/* The paddle::Tensor inside a Python object. */
static void *inner(PyObject *tensor) { return tensor + 1; }

PyObject *bind_tensors(PyObject *module, PyObject *args) {
    const char *addresses;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "y#OO", &addresses, &bytes, &sample, &allocate)) return NULL;
    Py_INCREF(sample);
    Py_INCREF(allocate);
    if (bytes != sizeof paddle) return PyErr_Format(PyExc_ValueError, "a function is missing");
    memcpy(&paddle, addresses, sizeof paddle);
    if (!(stop_gradient_name = PyUnicode_InternFromString("stop_gradient"))) return NULL;
    Py_RETURN_NONE;
}

bool tensor_fits(PyObject *object, const Description *wanted) {
    void *tensor = inner(object);
    if (!PyObject_TypeCheck(object, Py_TYPE(sample)) || !paddle.initialized(tensor)) return false;
    if (!paddle.is_dense(tensor) || !paddle.is_cpu(tensor)) return false;
    const DDim *shape = paddle.dims(tensor);
    if (paddle.dtype(tensor) != wanted->dtype || shape->rank != wanted->rank) return false;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->sizes[axis] != wanted->sizes[axis] && wanted->sizes[axis] != ANY_SIZE)
            return false;
    return true;
}

bool tensor_is_contiguous(PyObject *tensor) { return paddle.is_contiguous(inner(tensor)); }

char *tensor_data(PyObject *tensor) { return paddle.data(inner(tensor)); }

#define PACK_ROW(Item) \
    for (int64_t i = 0; i < count; i++) ((Item *)out)[i] = ((const Item *)in)[i * stride]

static char *pack(char *out, const char *in, const Description *tensor, const DDim *strides, int axis) {
    int64_t count = tensor->sizes[axis], stride = strides->sizes[axis], item = tensor->item_bytes;
    if (axis + 1 < tensor->rank) {
        for (int64_t i = 0; i < count; i++)
            out = pack(out, in + i * stride * item, tensor, strides, axis + 1);
        return out;
    }
    if (stride == 1) memcpy(out, in, count * item);
    else if (item == 1) PACK_ROW(uint8_t);
    else if (item == 2) PACK_ROW(uint16_t);
    else if (item == 4) PACK_ROW(uint32_t);
    else PACK_ROW(uint64_t);
    return out + count * item;
}

void tensor_pack(PyObject *tensor, const Description *description, char *out) {
    if (description->rank)
        pack(out, tensor_data(tensor), description, paddle.strides(inner(tensor)), 0);
    else
        memcpy(out, tensor_data(tensor), description->item_bytes);
}

static PyObject *empty(const Description *description) {
    const int64_t *sizes = description->sizes, rank = description->rank;
    if (paddle.empty && bytes_of(description) <= LARGEST_DIRECT_BYTES) {
        PyObject *tensor = Py_TYPE(sample)->tp_alloc(Py_TYPE(sample), 0);
        IntArray shape = {sizes, sizes + rank, sizes + rank, false};
        int64_t no_output[4] = {0};
        const void *place = paddle.place(inner(sample));
        if (tensor) paddle.empty(inner(tensor), &shape, (int)description->dtype, place, no_output);
        return tensor;
    }
    PyObject *shape = PyList_New(rank);
    for (int axis = 0; shape && axis < rank; axis++) {
        PyObject *size = PyLong_FromLongLong(sizes[axis]);
        if (size) PyList_SET_ITEM(shape, axis, size);
        else Py_CLEAR(shape);
    }
    return shape ? PyObject_CallFunction(allocate, "Ni", shape, (int)description->dtype) : NULL;
}

PyObject *tensor_new(const Description *description) {
    PyObject *tensor = empty(description);
    if (tensor && description->needs_gradient)
        paddle.set_stop_gradient(&(StopGradient){NULL, false}, paddle.autograd_meta(inner(tensor)));
    return tensor;
}

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    int64_t description[sizeof(Description) / sizeof(int64_t) + MAX_RANK];
} Matcher;

static PyObject *matcher_call(PyObject *self, PyObject *const *args, size_t count, PyObject *names) {
    const Description *wanted = (const Description *)((Matcher *)self)->description;
    if (PyVectorcall_NARGS(count) != 1 || names)
        return PyErr_Format(PyExc_TypeError, "a matcher takes one argument");
    if (!tensor_fits(args[0], wanted)) Py_RETURN_FALSE;
    PyObject *flag = PyObject_GenericGetAttr(args[0], stop_gradient_name);
    if (!flag) return NULL;
    bool matches = (flag == Py_False) == wanted->needs_gradient;
    Py_DECREF(flag);
    return PyBool_FromLong(matches);
}

static PyObject *matcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *description;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "y#", &description, &bytes)) return NULL;
    if ((size_t)bytes > sizeof ((Matcher *)0)->description)
        return PyErr_Format(PyExc_ValueError, "a tensor has at most %d axes", MAX_RANK);
    Matcher *matcher = (Matcher *)type->tp_alloc(type, 0);
    if (!matcher) return NULL;
    matcher->call = matcher_call;
    memcpy(matcher->description, description, bytes);
    return (PyObject *)matcher;
}

PyTypeObject MatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.backends.native._call.Matcher",
    .tp_doc = "Matcher(description)(tensor) says whether the tensor is such a one.",
    .tp_basicsize = sizeof(Matcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Matcher, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = matcher_new,
};
