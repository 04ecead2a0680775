/* Reads and makes tensors through the C++ functions that Paddle's libraries export.
 *
 * Python's route costs more than a small kernel does, but is taken on a build of Paddle that has
 * not passed probe.py.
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
    uint32_t (*version)(void *);
    /* May be NULL. The first argument is where C++ builds the result. */
    void (*empty)(void *, const IntArray *, int dtype, const void *place, void *no_output);
    size_t storage_offset; /* Of the counts of a DenseTensor's pointer to its allocation. */
} paddle;

/* The counts that all copies of a std::shared_ptr share. */
typedef struct Counts {
    struct {
        void *destructors[2];
        void (*dispose)(struct Counts *), (*destroy)(struct Counts *);
    } *methods;
    int strong, weak;
} Counts;

static PyObject *sample, *dtypes, *allocate, *borrow, *is_empty_like, *stop_gradient_name;

/* C cannot catch the exception of a failed allocation, so larger ones are left to Python. */
enum { LARGEST_DIRECT_BYTES = 256 << 10 };

/* The paddle::Tensor inside a Python object. */
static void *inner(PyObject *tensor) { return tensor + 1; }

PyObject *bind_python(PyObject *module, PyObject *args) {
    unsigned long main_thread;
    if (!PyArg_ParseTuple(args, "OSOOOk", &sample, &dtypes, &allocate, &borrow, &is_empty_like, &main_thread)) return NULL;
    Py_INCREF(sample);
    Py_INCREF(dtypes);
    Py_INCREF(allocate);
    Py_INCREF(borrow);
    Py_INCREF(is_empty_like);
    watch_signals(main_thread);
    if (!(stop_gradient_name = PyUnicode_InternFromString("stop_gradient"))) return NULL;
    Py_RETURN_NONE;
}

PyObject *bind_tensors(PyObject *module, PyObject *words) {
    if (!PyBytes_Check(words) || PyBytes_GET_SIZE(words) != sizeof paddle)
        return PyErr_Format(PyExc_ValueError, "a function is missing");
    memcpy(&paddle, PyBytes_AS_STRING(words), sizeof paddle);
    Py_RETURN_NONE;
}

int64_t paddles_dtype(int64_t place) { return PyBytes_AS_STRING(dtypes)[place]; }

static bool tensor_fits(PyObject *object, const Description *wanted) {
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

static PyObject *shape_of(const Description *description) {
    PyObject *shape = PyList_New(description->rank);
    for (int axis = 0; shape && axis < description->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(description->sizes[axis]);
        if (size) PyList_SET_ITEM(shape, axis, size);
        else Py_CLEAR(shape);
    }
    return shape;
}

/* Takes the pair of an object and an address, and gives the object. */
static PyObject *unpaired(PyObject *pair, char **data) {
    if (!pair) return NULL;
    PyObject *object = PyTuple_GET_ITEM(pair, 0);
    *data = PyLong_AsVoidPtr(PyTuple_GET_ITEM(pair, 1));
    Py_INCREF(object);
    Py_DECREF(pair);
    return object;
}

Outcome tensor_borrow(PyObject *object, const Description *wanted, bool is_written, Borrowed *out) {
    if (!paddle.data) {
        PyObject *pair = PyObject_CallFunction(borrow, "ONii", object, shape_of(wanted), (int)wanted->dtype, is_written);
        /* Python does not say which memory a copy came from, so it may be any. */
        if (pair && PyTuple_GET_SIZE(pair) > 2) out->source_end = (const char *)UINTPTR_MAX;
        return !(out->owner = unpaired(pair, &out->data)) ? RAISED : out->data ? DONE : DECLINED;
    }
    if (!tensor_fits(object, wanted)) return DECLINED;
    void *tensor = inner(object);
    out->data = paddle.data(tensor);
    if (!wanted->rank || paddle.is_contiguous(tensor)) {
        Counts *counts = out->storage = *(Counts **)(*(char **)tensor + paddle.storage_offset);
        __atomic_add_fetch(&counts->strong, 1, __ATOMIC_RELAXED);
        return DONE;
    }
    if (is_written) return DECLINED;
    if (!(out->owner = block_new(bytes_of(wanted), true))) return RAISED;
    const DDim *strides = paddle.strides(tensor);
    out->source_begin = out->data, out->source_end = out->data + wanted->item_bytes;
    for (int axis = 0; axis < wanted->rank; axis++) {
        int64_t reach = (wanted->sizes[axis] - 1) * strides->sizes[axis] * wanted->item_bytes;
        if (reach < 0) out->source_begin += reach;
        else out->source_end += reach;
    }
    pack(((Block *)out->owner)->memory.data, out->data, wanted, strides, 0);
    out->data = ((Block *)out->owner)->memory.data;
    return DONE;
}

void give_back(Borrowed *borrowed) {
    Py_XDECREF(borrowed->owner);
    Counts *counts = borrowed->storage;
    if (!counts || __atomic_sub_fetch(&counts->strong, 1, __ATOMIC_ACQ_REL)) return;
    counts->methods->dispose(counts);
    if (!__atomic_sub_fetch(&counts->weak, 1, __ATOMIC_ACQ_REL)) counts->methods->destroy(counts);
}

PyObject *tensor_new(const Description *description, bool needs_gradient, char **data) {
    int dtype = (int)description->dtype;
    if (!paddle.empty || bytes_of(description) > LARGEST_DIRECT_BYTES)
        return unpaired(PyObject_CallFunction(allocate, "Nii", shape_of(description), dtype, needs_gradient), data);
    PyObject *tensor = Py_TYPE(sample)->tp_alloc(Py_TYPE(sample), 0);
    if (!tensor) return NULL;
    const int64_t *sizes = description->sizes, *end = sizes + description->rank;
    int64_t no_output[4] = {0};
    paddle.empty(inner(tensor), &(IntArray){sizes, end, end, false}, dtype, paddle.place(inner(sample)), no_output);
    if (needs_gradient)
        paddle.set_stop_gradient(&(StopGradient){NULL, false}, paddle.autograd_meta(inner(tensor)));
    *data = paddle.data(inner(tensor));
    return tensor;
}

static uint64_t mixed(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    return digest ^ digest >> 32;
}

/* Takes a tuple. It gives None until Paddle is bound. */
PyObject *stamp(PyObject *module, PyObject *tensors) {
    if (!PyTuple_Check(tensors)) return PyErr_Format(PyExc_TypeError, "a stamp is made of a tuple");
    if (!paddle.data) Py_RETURN_NONE;
    enum { BATCH = 64 };
    uint64_t digest = 0;
    for (Py_ssize_t next = 0; next < PyTuple_GET_SIZE(tensors);) {
        /* A batch norm updates its statistics, all at once, and leaves their versions alone. So the
         * first bytes of vectors count too. They are read in batches, so that the waits overlap. */
        struct {
            const char *data;
            bool has_a_word;
        } vectors[BATCH];
        int count = 0;
        while (next < PyTuple_GET_SIZE(tensors) && count < BATCH) {
            PyObject *object = PyTuple_GET_ITEM(tensors, next++);
            void *tensor = inner(object);
            digest = mixed(digest, (uintptr_t)object);
            if (!PyObject_TypeCheck(object, Py_TYPE(sample)) || !paddle.initialized(tensor)) continue;
            if (!paddle.is_dense(tensor) || !paddle.is_cpu(tensor)) continue;
            const char *data = paddle.data(tensor);
            digest = mixed(mixed(digest, (uintptr_t)data), paddle.version(tensor));
            const DDim *shape = paddle.dims(tensor);
            if (shape->rank != 1 || shape->sizes[0] <= 0) continue;
            __builtin_prefetch(vectors[count].data = data);
            vectors[count++].has_a_word = shape->sizes[0] >= 4 && paddle.is_contiguous(tensor);
        }
        for (int i = 0; i < count; i++) {
            uint32_t first = (uint8_t)*vectors[i].data;
            if (vectors[i].has_a_word) memcpy(&first, vectors[i].data, sizeof first);
            digest = mixed(digest, first);
        }
    }
    return PyLong_FromUnsignedLongLong(digest);
}

/* Each question about a tensor follows a chain of pointers, none of which is in the cache after a
 * model has run. Following all the chains a link at a time lets those waits overlap. */
PyObject *prefetch(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    enum { BATCH = 32 };
    for (Py_ssize_t next = 0; paddle.data && next < count;) {
        void *tensors[BATCH];
        int found = 0;
        for (; next < count && found < BATCH; next++) {
            if (!PyObject_TypeCheck(objects[next], Py_TYPE(sample))) continue;
            /* It begins with the shared pointers to its implementation and to its autograd record. */
            char *const *pointers = inner(objects[next]);
            if (!pointers[0]) continue;
            tensors[found++] = inner(objects[next]);
            for (size_t at = 0; at < paddle.storage_offset + 64; at += 64) __builtin_prefetch(pointers[0] + at);
            __builtin_prefetch(pointers[2]), __builtin_prefetch(pointers[2] + 64);
        }
        for (int i = 0; i < found; i++) {
            if (!paddle.is_dense(tensors[i])) continue;
            /* The allocation, its counts, and a little further on the counter of versions. */
            char *const *counts = (char **)(*(char **)tensors[i] + paddle.storage_offset);
            for (int word = -1; word <= 3; word++) __builtin_prefetch(counts[word]);
        }
    }
    Py_RETURN_NONE;
}

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    int64_t needs_gradient;
    Description wanted;
} Matcher;

static PyObject *matcher_call(PyObject *self, PyObject *const *args, size_t count, PyObject *names) {
    const Matcher *matcher = (Matcher *)self;
    if (PyVectorcall_NARGS(count) != 1 || names)
        return PyErr_Format(PyExc_TypeError, "a matcher takes one argument");
    if (!tensor_fits(args[0], &matcher->wanted)) {
        if (!PyObject_TypeCheck(args[0], Py_TYPE(sample)) || paddle.initialized(inner(args[0]))) Py_RETURN_FALSE;
        /* Without storage, Paddle's C++ accessors may throw. */
        PyObject *answer = PyObject_CallFunction(is_empty_like, "ONi", args[0], shape_of(&matcher->wanted), (int)matcher->wanted.dtype);
        if (answer != Py_True) return answer;
        Py_DECREF(answer);
    }
    PyObject *flag = PyObject_GenericGetAttr(args[0], stop_gradient_name);
    if (!flag) return NULL;
    bool matches = (flag == Py_False) == matcher->needs_gradient;
    Py_DECREF(flag);
    return PyBool_FromLong(matches);
}

static PyObject *matcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *description;
    Py_ssize_t bytes;
    int needs_gradient;
    if (!PyArg_ParseTuple(args, "y#p", &description, &bytes, &needs_gradient)) return NULL;
    if ((size_t)bytes > sizeof(Description) || !paddle.data)
        return PyErr_Format(PyExc_ValueError, "there are too many axes, or Paddle is not bound");
    Matcher *matcher = (Matcher *)type->tp_alloc(type, 0);
    if (!matcher) return NULL;
    matcher->call = matcher_call;
    matcher->needs_gradient = needs_gradient;
    memcpy(&matcher->wanted, description, bytes);
    return (PyObject *)matcher;
}

PyTypeObject MatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "sot_core.backends.bridge._call.Matcher",
    .tp_doc = "Matcher(description, needs_gradient)(tensor) says whether the tensor is such a one.",
    .tp_basicsize = sizeof(Matcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Matcher, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = matcher_new,
};
