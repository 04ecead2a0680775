/* The PEP 523 hook: offers each function frame that is about to start to a callback. */

#include "_hook.h"

#if defined(__linux__) || defined(__APPLE__)
#include <pthread.h>
#endif
#include <signal.h>

#define SUSPENDABLE (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)

typedef struct {
    PyObject *callback; /* NULL while the hook is off */
    Frame *forwarded;   /* the frame last handed to the next eval-frame function */
    uintptr_t stack_floor;
    size_t stack_size; /* 0 if the platform does not tell */
    int is_measured;
} Thread;

static _Thread_local Thread current;

/* The GIL guards these. */
static Py_ssize_t hooked_threads;
static _PyFrameEvalFunction next_evaluator;
static Py_ssize_t skip_mark = -1;
static Py_ssize_t promotion_mark = -1, promotions;

static PyObject *evaluate(PyThreadState *state, Frame *frame, int is_throwing);

/* Another tool may have replaced the evaluator meanwhile, so this looks each time. */
static void update_evaluator(int is_needed) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    _PyFrameEvalFunction installed = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    if (is_needed && installed != evaluate) {
        next_evaluator = installed;
        _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate);
    } else if (!hooked_threads && !promotions && installed == evaluate) {
        _PyInterpreterState_SetEvalFrameFunc(interpreter, next_evaluator);
    }
}

/* Takes over a reference to the callback, and gives back one to the previous callback. */
static PyObject *swap_callback(PyObject *callback) {
    PyObject *previous = current.callback;
    current.callback = callback;
    hooked_threads += (callback != NULL) - (previous != NULL);
    update_evaluator(callback != NULL);
    return previous;
}

static void restore_callback(PyObject *callback) { Py_XDECREF(swap_callback(callback)); }

static void measure_stack(Thread *thread) {
    thread->is_measured = 1;
#if defined(__linux__)
    pthread_attr_t attributes;
    void *floor;
    if (pthread_getattr_np(pthread_self(), &attributes)) return;
    if (!pthread_attr_getstack(&attributes, &floor, &thread->stack_size))
        thread->stack_floor = (uintptr_t)floor;
    pthread_attr_destroy(&attributes);
#elif defined(__APPLE__)
    thread->stack_size = pthread_get_stacksize_np(pthread_self());
    thread->stack_floor = (uintptr_t)pthread_get_stackaddr_np(pthread_self()) - thread->stack_size;
#endif
}

/* How many sixteenths of the thread's C stack are free; -1 if that is not known. */
static int free_stack(Thread *thread) {
    if (!thread->is_measured) measure_stack(thread);
#ifdef __GNUC__
    size_t room = (uintptr_t)__builtin_frame_address(0) - thread->stack_floor;
    if (room < thread->stack_size) return (int)(room / (thread->stack_size / 16));
#endif
    return -1;
}

static PyObject *forward(PyThreadState *state, Frame *frame, int is_throwing) {
    Frame *outer = current.forwarded;
    current.forwarded = frame;
    PyObject *result = next_evaluator(state, frame, is_throwing);
    current.forwarded = outer;
    return result;
}

static int is_offered(PyCodeObject *code) {
    void *mark = NULL;
    if ((code->co_flags & (CO_OPTIMIZED | SUSPENDABLE)) != CO_OPTIMIZED) return 0;
    get_code_extra((PyObject *)code, skip_mark, &mark);
    return !mark;
}

static PyObject *promotion_of(PyCodeObject *code) {
    void *callback = NULL;
    if (promotions) get_code_extra((PyObject *)code, promotion_mark, &callback);
    return callback;
}

static PyObject *arguments_of(Frame *frame) {
    int count = count_parameters(code_of(frame));
    PyObject *arguments = PyTuple_New(count);
    for (int i = 0; arguments && i < count; i++) {
        PyObject *argument = parameter_of(frame, i);
        Py_INCREF(argument);
        PyTuple_SET_ITEM(arguments, i, argument);
    }
    return arguments;
}

static PyObject *ask(PyObject *callback, Frame *frame) {
    PyObject *function = function_of(frame);
    PyObject *arguments = function ? arguments_of(frame) : NULL;
    PyObject *answer =
        arguments ? PyObject_CallFunctionObjArgs(callback, function, arguments, NULL) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(arguments);
    return answer;
}

static PyObject *offer(PyThreadState *state, Frame *frame, PyObject *taker) {
    Py_INCREF(taker);
    PyObject *callback = swap_callback(NULL);
    PyObject *answer = ask(taker, frame);
    Py_DECREF(taker);
    if (answer == Py_None) {
        Py_DECREF(answer);
        restore_callback(callback);
        return forward(state, frame, 0);
    }
    PyObject *result = answer ? PyObject_CallNoArgs(answer) : NULL;
    Py_XDECREF(answer);
    restore_callback(callback);
    discard_frame(state, frame);
    return result;
}

/* From 3.11 a Python call takes C stack only while an eval-frame function is installed. So the
   hook answers for that stack: past half of it, it steps aside; at its end, it raises. */
static PyObject *evaluate(PyThreadState *state, Frame *frame, int is_throwing) {
    Thread *thread = &current;
    /* A tool that was installed after us, and then had us installed after it, leads back here. */
    if (frame == thread->forwarded) return _PyEval_EvalFrameDefault(state, frame, is_throwing);

    int room = free_stack(thread);
    PyCodeObject *code = code_of(frame);
    if (room == 0 && !(code->co_flags & SUSPENDABLE)) {
        discard_frame(state, frame);
        PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded");
        return NULL;
    }
    if (room >= 0 && room < 8) {
        PyObject *callback = swap_callback(NULL);
        PyObject *result = forward(state, frame, is_throwing);
        restore_callback(callback);
        return result;
    }
    /* The frames of a debugger or profiler are none of the program's. */
    PyObject *taker = thread->callback && is_offered(code) ? thread->callback : promotion_of(code);
    int is_wanted = taker && !state->tracing;
    lend_c_recursion(state, room > 0);
    PyObject *result = is_wanted ? offer(state, frame, taker) : forward(state, frame, is_throwing);
    lend_c_recursion(state, -(room > 0));
    return result;
}

static PyObject *wrong_arguments(const char *signature) {
    return PyErr_Format(PyExc_TypeError, "expected %s", signature);
}

static PyObject *call_hooked(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 2 || (args[0] != Py_None && !PyCallable_Check(args[0])))
        return wrong_arguments("call_hooked(callback or None, function, *args)");
    PyObject *callback = args[0] == Py_None ? NULL : args[0];
    Py_XINCREF(callback);
    PyObject *previous = swap_callback(callback);
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, count - 2, NULL);
    restore_callback(previous);
    return result;
}

static PyObject *call_handling(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 2 || (args[0] != Py_None && !PyExceptionInstance_Check(args[0])))
        return wrong_arguments("call_handling(exception or None, function, *args)");
    /* An entry of its own, as a generator has: whatever is done to it, the caller's is safe. */
    PyThreadState *state = PyThreadState_Get();
    _PyErr_StackItem entry = {.previous_item = state->exc_info};
    state->exc_info = &entry;
    if (args[0] != Py_None) {
        PyObject *type = (PyObject *)Py_TYPE(args[0]);
        Py_INCREF(type);
        Py_INCREF(args[0]);
        PyErr_SetExcInfo(type, args[0], PyException_GetTraceback(args[0]));
    }
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, count - 2, NULL);
    PyErr_SetExcInfo(NULL, NULL, NULL);
    state->exc_info = entry.previous_item;
    Py_XDECREF(entry.exc_value); /* Some versions store None for "nothing". */
    return result;
}

static PyObject *call_tidily(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 2) return wrong_arguments("call_tidily(tidy, function, *args)");
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, count - 2, NULL);
    if (result) return result;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyException_SetTraceback(error, traceback ? traceback : Py_None);
    Py_XDECREF(traceback);
    /* If it fails, as for want of stack, the first error is the one to see. */
    Py_XDECREF(PyObject_CallFunctionObjArgs(args[0], error, NULL));
    PyErr_Restore(type, error, PyException_GetTraceback(error));
    return NULL;
}

static PyObject *set_traceback(PyObject *module, PyObject *args) {
    PyObject *error, *traceback;
    if (!PyArg_ParseTuple(args, "O!O", PyExc_BaseException, &error, &traceback)) return NULL;
    if (PyException_SetTraceback(error, traceback) < 0) return NULL;
#if PY_VERSION_HEX < 0x030B0000
    _PyErr_StackItem *handled = PyThreadState_Get()->exc_info;
    if (handled->exc_value == error) Py_XSETREF(handled->exc_traceback, PyException_GetTraceback(error));
#endif
    Py_RETURN_NONE;
}

#if PY_VERSION_HEX < 0x030B0000
static int call_frames_trace(PyObject *unused, PyFrameObject *frame, int event, PyObject *argument) {
    if (!frame->f_trace || (event != PyTrace_LINE && event != PyTrace_RETURN)) return 0;
    const char *name = event == PyTrace_LINE ? "line" : "return";
    PyObject *result = PyObject_CallFunction(frame->f_trace, "OsO", frame, name, Py_None);
    Py_XDECREF(result);
    return result ? 0 : -1;
}
#endif

static PyObject *start_tracing(PyObject *module, PyObject *function) {
#if PY_VERSION_HEX < 0x030B0000
    PyEval_SetTrace(call_frames_trace, function);
    Py_RETURN_NONE;
#else
    return PyObject_CallOneArg(PySys_GetObject("settrace"), function);
#endif
}

static PyObject *call_keeping_action(PyObject *module, PyObject *args) {
    int number;
    PyObject *function, *handler;
    struct sigaction action;
    if (!PyArg_ParseTuple(args, "iOO", &number, &function, &handler)) return NULL;
    if (sigaction(number, NULL, &action)) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *result = PyObject_CallFunction(function, "iO", number, handler);
    sigaction(number, &action, NULL);
    return result;
}

static PyObject *skip_code(PyObject *module, PyObject *code) {
    if (!PyCode_Check(code)) return wrong_arguments("skip_code(code object)");
    if (set_code_extra(code, skip_mark, &skip_mark) < 0) return NULL;
    Py_RETURN_NONE;
}

static void forget_promotion(void *callback) {
    promotions -= callback != NULL;
    Py_XDECREF((PyObject *)callback);
}

static PyObject *promote(PyObject *module, PyObject *args) {
    PyCodeObject *code;
    PyObject *callback;
    if (!PyArg_ParseTuple(args, "O!O", &PyCode_Type, &code, &callback)) return NULL;
    if ((code->co_flags & (CO_OPTIMIZED | SUSPENDABLE)) != CO_OPTIMIZED)
        return wrong_arguments("the code of a plain function");
    if (callback == Py_None) callback = NULL;
    if (set_code_extra((PyObject *)code, promotion_mark, callback) < 0) return NULL;
    Py_XINCREF(callback);
    promotions += callback != NULL;
    update_evaluator(promotions > 0);
    Py_RETURN_NONE;
}

static PyObject *listed(PyObject **values, Py_ssize_t count, PyObject *empty) {
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *value = values[i] ? values[i] : empty;
        Py_INCREF(value);
        PyList_SET_ITEM(list, i, value);
    }
    return list;
}

static PyObject *frame_slots(PyObject *module, PyObject *args) {
    PyFrameObject *object;
    PyObject *empty;
    if (!PyArg_ParseTuple(args, "O!O", &PyFrame_Type, &object, &empty)) return NULL;
    Frame *frame = frame_of(object);
    return listed(slots_of(frame), count_slots(frame), empty);
}

static PyObject *frame_operands(PyObject *module, PyObject *args) {
    PyFrameObject *object;
    int depth;
    if (!PyArg_ParseTuple(args, "O!i", &PyFrame_Type, &object, &depth)) return NULL;
    Frame *frame = frame_of(object);
    if (depth < 0 || depth > code_of(frame)->co_stacksize) return wrong_arguments("a depth that fits");
    return listed(slots_of(frame) + count_slots(frame), depth, Py_None);
}

/* Only there does a running frame say how deep its stack is, and read its position again. */
static Frame *traced_frame(PyFrameObject *object) {
    Frame *frame = frame_of(object);
    if (PyThreadState_Get()->tracing && stack_depth(frame) >= 0) return frame;
    PyErr_SetString(PyExc_RuntimeError, "the frame is not waiting for its trace function");
    return NULL;
}

static PyObject *frame_stack(PyObject *module, PyObject *args) {
    PyFrameObject *object;
    PyObject *empty;
    if (!PyArg_ParseTuple(args, "O!O", &PyFrame_Type, &object, &empty)) return NULL;
    Frame *frame = traced_frame(object);
    return frame ? listed(slots_of(frame) + count_slots(frame), stack_depth(frame), empty) : NULL;
}

static PyObject *reset_frame(PyObject *module, PyObject *args) {
    PyFrameObject *object;
    PyObject *stack;
    int offset;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyFrame_Type, &object, &offset, &PyTuple_Type, &stack))
        return NULL;
    Frame *frame = traced_frame(object);
    if (!frame) return NULL;
    int depth = (int)PyTuple_GET_SIZE(stack), count = count_slots(frame);
    if (depth > code_of(frame)->co_stacksize) return wrong_arguments("a stack that fits");
    PyObject **slots = slots_of(frame);
    for (int i = 0; i < count + stack_depth(frame); i++)
        if (i >= count || (slots[i] && !PyCell_Check(slots[i]))) Py_CLEAR(slots[i]);
    for (int i = 0; i < depth; i++) {
        slots[count + i] = PyTuple_GET_ITEM(stack, i);
        Py_INCREF(slots[count + i]);
    }
    place_frame(frame, offset, depth);
    Py_RETURN_NONE;
}

static PyObject *type_lookup(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyType_Check(args[0]) || !PyUnicode_Check(args[1]))
        return wrong_arguments("type_lookup(class, name, default)");
    PyObject *found = _PyType_Lookup((PyTypeObject *)args[0], args[1]);
    if (!found) found = args[2];
    Py_INCREF(found);
    return found;
}

static PyObject *is_installed(PyObject *module, PyObject *unused) {
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    return PyBool_FromLong(_PyInterpreterState_GetEvalFrameFunc(interpreter) == evaluate);
}

/* _hook.pyi documents these. */
static PyMethodDef functions[] = {
    {"call_hooked", (PyCFunction)(void (*)(void))call_hooked, METH_FASTCALL, NULL},
    {"call_handling", (PyCFunction)(void (*)(void))call_handling, METH_FASTCALL, NULL},
    {"call_tidily", (PyCFunction)(void (*)(void))call_tidily, METH_FASTCALL, NULL},
    {"type_lookup", (PyCFunction)(void (*)(void))type_lookup, METH_FASTCALL, NULL},
    {"set_traceback", set_traceback, METH_VARARGS, NULL},
    {"start_tracing", start_tracing, METH_O, NULL},
    {"call_keeping_action", call_keeping_action, METH_VARARGS, NULL},
    {"skip_code", skip_code, METH_O, NULL},
    {"promote", promote, METH_VARARGS, NULL},
    {"frame_slots", frame_slots, METH_VARARGS, NULL},
    {"frame_operands", frame_operands, METH_VARARGS, NULL},
    {"frame_stack", frame_stack, METH_VARARGS, NULL},
    {"reset_frame", reset_frame, METH_VARARGS, NULL},
    {"is_installed", is_installed, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "sot_core.runtime._hook",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__hook(void) {
    if (skip_mark < 0) skip_mark = request_code_extra(NULL);
    if (promotion_mark < 0) promotion_mark = request_code_extra(forget_promotion);
    if (skip_mark < 0 || promotion_mark < 0)
        return PyErr_Format(PyExc_ImportError, "other tools use all the extra slots of code");
    return PyModule_Create(&definition);
}
