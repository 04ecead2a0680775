/* Lets signal handlers run during a long call, and keeps their exceptions out of Paddle's autograd. */
#include "extension.h"

#include <pthread.h>
#include <time.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

/* Taking the GIL from a busy thread can take 5 ms. */
enum { NANOSECONDS_BETWEEN_CHECKS = 50000000 };
/* A timer that repeats might otherwise never let a call end. */
enum { MOST_TRIES = 8 };

static unsigned long main_thread;
static _Thread_local int shields;

static void become_main_thread(void) { main_thread = PyThread_get_thread_ident(); }

void watch_signals(unsigned long thread) {
    if (!main_thread) pthread_atfork(NULL, NULL, become_main_thread);
    main_thread = thread;
}

bool handles_signals(void) { return PyThread_get_thread_ident() == main_thread && !shields; }

int is_interrupted(void *context) {
    Watch *watch = context;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    int64_t now = time.tv_sec * 1000000000LL + time.tv_nsec;
    if (watch->due && now < watch->due) return 0;
    int raised = 0;
    if (watch->due) {
        PyEval_RestoreThread(watch->thread);
        raised = PyErr_CheckSignals();
        watch->thread = PyEval_SaveThread();
    }
    watch->due = now + NANOSECONDS_BETWEEN_CHECKS;
    return raised;
}

static PyObject *postponed;

static int raise_postponed(void *unused) {
    if (shields) return 0; /* The shield asks again when it ends. */
    PyObject *error = postponed;
    postponed = NULL;
    if (!error) return 0;
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

/* call_uninterrupted(is_from_signal, function, *args), for a function that may simply run again.
 *
 * Paddle turns whatever a PyLayer's backward raises into an OSError. So a handler's exception is
 * kept, and is raised in the next Python code outside: after `backward()`, as it is in eager mode. */
PyObject *call_uninterrupted(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 2) return PyErr_Format(PyExc_TypeError, "a test and a function are needed");
    PyObject *result;
    shields++;
    for (int tries = 1; !(result = PyObject_Vectorcall(args[1], args + 2, count - 2, NULL)) && tries < MOST_TRIES; tries++) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        if (traceback) PyException_SetTraceback(error, traceback);
        PyObject *answer = PyObject_CallFunctionObjArgs(args[0], error, NULL);
        bool is_signal = answer == Py_True;
        Py_XDECREF(answer);
        if (!is_signal) {
            PyErr_Restore(type, error, traceback);
            break;
        }
        Py_XDECREF(type);
        Py_XDECREF(traceback);
        Py_XSETREF(postponed, error);
    }
    if (!--shields && postponed && handles_signals()) Py_AddPendingCall(raise_postponed, NULL);
    return result;
}
