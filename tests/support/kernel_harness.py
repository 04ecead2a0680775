"""Runs calls of the hand-written kernels on NumPy arrays."""

import contextlib
import ctypes
import math
import os
import shutil
from unittest import mock

import arm_harness
import numpy as np
import paddle
import pytest
from numpy.lib.stride_tricks import as_strided

from sot_compiler import toolchain
from sot_compiler.kernels.calls import Epilogue, Operand

COLUMNS = "bias", "scale", "shift", "gain", "offset"
GUARD = 64
GUARD_VALUE = 12345
# Flags and threads. A width runs the portable code, in the tiles of the processors that have it.
MACHINES = {
    "native": ("", 1),
    "threads": ("", 3),
    "64-bytes": ("-DSOT_VECTOR_BYTES=64", 2),
    "16-bytes": ("-DSOT_VECTOR_BYTES=16", 1),
    "no-extensions": ("-DSOT_ONLY_EXTENSIONS=0", 1),
    "portable-extensions": ("-DSOT_VECTOR_BYTES=32 -DSOT_ONLY_EXTENSIONS=3", 1),
    "clang": ("", 1),
    "neon": ("", 2),
}


@contextlib.contextmanager
def running_on(name):
    """Programs meanwhile run on one of ``MACHINES``."""
    compiler, flags, threads = os.environ.get("CC", ""), *MACHINES[name]
    if name == "neon" and not arm_harness.IS_AVAILABLE:
        pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64")
    if name == "clang" and not (compiler := shutil.which("clang")):
        pytest.skip("clang is not installed")
    command = f"{compiler or 'cc'} {flags}" if flags else compiler
    with (
        mock.patch.dict(os.environ, CC=command),
        mock.patch.object(Program, "is_emulated", name == "neon"),
    ):
        paddle.base.core.set_num_threads(threads)
        try:
            yield
        finally:
            paddle.base.core.set_num_threads(1)


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name in ("native", "threads") else pytest.mark.slow)
        for name in MACHINES
    ]
)
def machine(request):
    with running_on(request.param):
        yield


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


class Program:
    """Collects many calls, so that one run of the compiler serves them all."""

    is_emulated = False

    def __init__(self, symbolic=False):
        self.arrays, self.sizes, self.calls = [], [], []
        self.guarded, self.expectations = [], []
        self.symbolic = symbolic
        self.random = np.random.default_rng(0)

    def normal(self, shape, dtype="float32"):
        return self.random.standard_normal(shape).astype(dtype)

    def output(self, shape, dtype="float32", order=None):
        """Full of NaN, between guards. ``order`` lists the axes from the outermost in memory."""
        size = int(np.prod(shape))
        memory = np.full(size + 2 * GUARD, GUARD_VALUE).astype(dtype)
        self.guarded.append((memory, memory[0]))
        if memory.dtype.kind == "f":
            memory[GUARD:-GUARD] = np.nan
        strides, stride = [0] * len(shape), memory.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        return as_strided(memory[GUARD:], shape, strides)

    def image(self, shape, dtype="float32"):
        return self.output(shape, dtype, order=(0, 2, 3, 1))

    def pointer(self, array):
        self.arrays.append(array)
        return f"pointers[{len(self.arrays) - 1}]"

    def operand(self, array, static_axes=()):
        shape = [n if i in static_axes else self._size(n) for i, n in enumerate(array.shape)]
        strides = [self._size(stride // array.itemsize) for stride in array.strides]
        if not array.size:  # NumPy's strides mean nothing then.
            strides = [1] * array.ndim
        return Operand(self.pointer(array), tuple(shape), tuple(strides))

    def _size(self, number):
        if not self.symbolic or number in (0, 1):
            return number
        if number not in self.sizes:
            self.sizes.append(number)
        return f"sizes[{self.sizes.index(number)}]"

    def epilogue(self, parts, out, axis):
        """Returns an epilogue of the named parts, and the same as a function on arrays."""
        columns = out.shape[axis]
        along = [-1 if i == axis % out.ndim else 1 for i in range(out.ndim)]
        vectors = {name: self.normal(columns, out.dtype) for name in COLUMNS}
        order = np.argsort([-stride for stride in out.strides], kind="stable").tolist()
        addend = self.output(out.shape, out.dtype, order)
        addend[...] = self.normal(out.shape, out.dtype)
        operands = {**vectors, "addend": addend}
        fields = {name: self.pointer(operands[name]) for name in parts if name in operands}
        activations = {
            "clamp": lambda x: np.clip(x, -1, 6),
            "relu": lambda x: np.where(x > 0, x, 0),
            "hardswish": lambda x: np.clip(x + 3, 0, 6) * x / 6,
            "silu": lambda x: x * (np.tanh(x / 2) + 1) / 2,
            "gelu": lambda x: x * (np.vectorize(math.erf, "d")(x / math.sqrt(2)) + 1) / 2,
        }
        for name in activations.keys() & parts:
            fields |= {"activation": name, "low": -1.0, "high": 6.0}

        def apply(value):
            value = value + vectors["bias"].reshape(along) if "bias" in parts else value
            value = value * vectors["scale"].reshape(along) if "scale" in parts else value
            value = value + vectors["shift"].reshape(along) if "shift" in parts else value
            value = value + addend if "addend" in parts else value
            value = activations[fields["activation"]](value) if "activation" in fields else value
            value = value * vectors["gain"].reshape(along) if "gain" in parts else value
            return value + vectors["offset"].reshape(along) if "offset" in parts else value

        return Epilogue(**fields), apply

    def add(self, call):
        self.calls.append(call)

    def expect(self, label, got, want, tolerance=None):
        """``tolerance`` is relative to the largest finite element."""
        if tolerance is None:
            tolerance = 2e-5 if got.dtype == "float32" else 1e-13
        self.expectations.append((label, got, want, tolerance))

    def build(self):
        """Returns a function that makes the calls, and returns 0 if all succeeded."""
        calls = "\n".join(call.code for call in self.calls)
        source = f"""
            #include "vmath.h"
            SOT_EXPORT int run(void **pointers, const int64_t *sizes) {{
                {calls}
                return 0;
            }}"""
        kernels = frozenset().union(*(call.routines for call in self.calls))
        if self.is_emulated:
            return lambda: arm_harness.run(source, kernels, self.arrays, self.sizes)
        run = toolchain.submit(source, kernels).result().run
        pointers = (ctypes.c_void_p * len(self.arrays))(*(a.ctypes.data for a in self.arrays))
        sizes = (ctypes.c_int64 * len(self.sizes))(*self.sizes)
        return lambda: run(pointers, sizes)

    def check(self):
        assert self.expectations
        assert self.build()() == 0
        for label, got, want, tolerance in self.expectations:
            size = np.abs(want[np.isfinite(want)]).max(initial=1.0) if tolerance else 0
            np.testing.assert_allclose(got, want, 0, tolerance * size, err_msg=str(label))
        for memory, value in self.guarded:
            assert (memory[:GUARD] == value).all() and (memory[-GUARD:] == value).all()
