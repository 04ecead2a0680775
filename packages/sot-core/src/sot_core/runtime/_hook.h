/* What the hook needs to know of CPython's frames, whose layout changes with each version. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>

#if PY_VERSION_HEX < 0x03090000 || PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)
#error "sot-core needs CPython 3.9 to 3.13, with the GIL"
#endif

#if PY_VERSION_HEX >= 0x030C0000
#define request_code_extra PyUnstable_Eval_RequestCodeExtraIndex
#define get_code_extra PyUnstable_Code_GetExtra
#define set_code_extra PyUnstable_Code_SetExtra
#else
#define request_code_extra _PyEval_RequestCodeExtraIndex
#define get_code_extra _PyCode_GetExtra
#define set_code_extra _PyCode_SetExtra
#endif

static int count_parameters(PyCodeObject *code) {
    return code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
           !!(code->co_flags & CO_VARKEYWORDS);
}

#if PY_VERSION_HEX < 0x030B0000

typedef PyFrameObject Frame;

static PyCodeObject *code_of(Frame *frame) { return frame->f_code; }

/* A parameter that a closure captures has already moved into its cell. */
static PyObject *parameter_of(Frame *frame, int index) {
    PyCodeObject *code = frame->f_code;
    for (Py_ssize_t i = 0; code->co_cell2arg && i < PyTuple_GET_SIZE(code->co_cellvars); i++)
        if (code->co_cell2arg[i] == index)
            return PyCell_GET(frame->f_localsplus[code->co_nlocals + i]);
    return frame->f_localsplus[index];
}

/* These frames do not know their function, so this makes one that runs alike. */
static PyObject *function_of(Frame *frame) {
    PyCodeObject *code = frame->f_code;
    PyObject *function = PyFunction_New((PyObject *)code, frame->f_globals);
    Py_ssize_t count = PyTuple_GET_SIZE(code->co_freevars);
    if (!function || !count) return function;
    PyObject **cells = frame->f_localsplus + code->co_nlocals + PyTuple_GET_SIZE(code->co_cellvars);
    PyObject *closure = PyTuple_New(count);
    for (Py_ssize_t i = 0; closure && i < count; i++) {
        Py_INCREF(cells[i]);
        PyTuple_SET_ITEM(closure, i, cells[i]);
    }
    if (!closure || PyFunction_SetClosure(function, closure) < 0) Py_CLEAR(function);
    Py_XDECREF(closure);
    return function;
}

static Frame *frame_of(PyFrameObject *object) { return object; }
static PyObject **slots_of(Frame *frame) { return frame->f_localsplus; }
static int count_slots(Frame *frame) { return (int)(frame->f_valuestack - frame->f_localsplus); }

static int stack_depth(Frame *frame) {
#if PY_VERSION_HEX >= 0x030A0000
    return frame->f_stackdepth;
#else
    return frame->f_stacktop ? (int)(frame->f_stacktop - frame->f_valuestack) : -1;
#endif
}

static void place_frame(Frame *frame, int offset, int depth) {
    frame->f_iblock = 0;
#if PY_VERSION_HEX >= 0x030A0000
    frame->f_lasti = offset / 2;
    frame->f_stackdepth = depth;
#else
    frame->f_lasti = offset;
    frame->f_stacktop = frame->f_valuestack + depth;
#endif
    frame->f_lineno = PyCode_Addr2Line(frame->f_code, offset);
}

#else

#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

typedef _PyInterpreterFrame Frame;

static PyCodeObject *code_of(Frame *frame) {
#if PY_VERSION_HEX >= 0x030D0000
    return (PyCodeObject *)frame->f_executable;
#else
    return frame->f_code;
#endif
}

static PyObject *parameter_of(Frame *frame, int index) { return frame->localsplus[index]; }

static PyObject *function_of(Frame *frame) {
#if PY_VERSION_HEX >= 0x030C0000
    return Py_NewRef(frame->f_funcobj);
#else
    return Py_NewRef(frame->f_func);
#endif
}

static Frame *frame_of(PyFrameObject *object) { return object->f_frame; }
static PyObject **slots_of(Frame *frame) { return frame->localsplus; }
static int count_slots(Frame *frame) { return code_of(frame)->co_nlocalsplus; }
static int stack_depth(Frame *frame) { return frame->stacktop - count_slots(frame); }

static void place_frame(Frame *frame, int offset, int depth) {
    void *instruction = code_of(frame)->co_code_adaptive + offset;
#if PY_VERSION_HEX >= 0x030D0000
    frame->instr_ptr = instruction;
#else
    frame->prev_instr = instruction;
#endif
    frame->stacktop = count_slots(frame) + depth;
}

#endif

#if PY_VERSION_HEX >= 0x030C0000

/* From 3.12 whoever evaluates a frame also pops it, and 3.12 exports no function for that.
   The frame has not started, so no frame object refers to it. */
static void discard_frame(PyThreadState *thread, Frame *frame) {
    for (int i = 0; i < frame->stacktop; i++) Py_CLEAR(frame->localsplus[i]);
    Py_XDECREF(frame->f_locals);
    Py_DECREF(frame->f_funcobj);
    Py_DECREF(code_of(frame));
    _PyStackChunk *chunk = thread->datastack_chunk;
    if ((PyObject **)frame != chunk->data) {
        thread->datastack_top = (PyObject **)frame;
        return;
    }
    thread->datastack_chunk = chunk->previous;
    thread->datastack_top = chunk->previous->data + chunk->previous->top;
    PyObjectArenaAllocator arenas;
    PyObject_GetArenaAllocator(&arenas);
    arenas.free(arenas.ctx, chunk, chunk->size);
}

/* CPython charges two units of its C recursion budget for a frame that is called from C. */
static void lend_c_recursion(PyThreadState *thread, int frames) {
    thread->c_recursion_remaining += 2 * frames;
}

#else

static void discard_frame(PyThreadState *thread, Frame *frame) {}
static void lend_c_recursion(PyThreadState *thread, int frames) {}

#endif
