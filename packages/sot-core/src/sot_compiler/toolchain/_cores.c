/* Lets Python ask kernels/cores.h, which the thread pool asks too. */
#define Py_LIMITED_API 0x03090000
#include <Python.h>

#include "../kernels/cores.h"

static PyObject *count(PyObject *module, PyObject *unused) {
    const int cpus = cpu_count(), quota = cpu_quota();
    return PyLong_FromLong(cpus < quota ? cpus : quota);
}

static PyObject *allowed(PyObject *module, PyObject *unused) {
    PyObject *numbers = PySet_New(NULL);
#ifdef __linux__
    const cpu_set_t cpus = allowed_cpus();
    for (int cpu = 0; numbers && cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &cpus)) continue;
        PyObject *number = PyLong_FromLong(cpu);
        if (!number || PySet_Add(numbers, number)) Py_CLEAR(numbers);
        Py_XDECREF(number);
    }
#endif
    return numbers;
}

static PyMethodDef functions[] = {
    {"count", count, METH_NOARGS},
    {"allowed", allowed, METH_NOARGS},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cores", .m_methods = functions};

PyMODINIT_FUNC PyInit__cores(void) { return PyModuleDef_Init(&definition); }
