"""The values that weights take in a narrow format, as the kernels themselves round them."""

from __future__ import annotations

import ctypes

import numpy as np

from sot_compiler import toolchain
from sot_compiler.kernels.calls import Operand
from sot_compiler.kernels.gemm.packed import pack, packed_shape, unpack

_COLUMNS = 128
"""So many are rounded at a time, which keeps them in the cache."""


def rounded(matrix: np.ndarray, weights: str, axis: int) -> np.ndarray:
    """The blocks lie along ``axis``, over which a product sums. Raises ``BuildError``."""
    if matrix.ndim == 4:  # Filters, which sum over their taps and channels.
        taps_first = matrix.transpose(0, 2, 3, 1)
        found = rounded(taps_first.reshape(len(matrix), -1), weights, 1)
        return np.ascontiguousarray(found.reshape(taps_first.shape).transpose(0, 3, 1, 2))
    x = np.ascontiguousarray(matrix, "float32")
    x = x.T if axis else x
    found = np.empty_like(x)
    packed = np.empty(packed_shape(weights, len(x), _COLUMNS), "int32")
    columns = np.empty((_COLUMNS, len(x)), "float32")
    there = pack(weights, "packed", Operand("x", ("n[0]", "n[1]"), ("n[2]", "n[3]")))
    back = unpack(weights, "columns", "packed", None, "n[1]", "n[0]")
    source = f"""SOT_EXPORT int run(float *x, void *packed, float *columns, const int64_t *n) {{
        {there.code} {back.code} return 0;
    }}"""
    run = toolchain.submit(source, there.routines | back.routines).result().run
    for start in range(0, x.shape[1], _COLUMNS):
        part = x[:, start : start + _COLUMNS]
        sizes = np.array([*part.shape, *(stride // x.itemsize for stride in x.strides)], "int64")
        run(*(ctypes.c_void_p(each.ctypes.data) for each in (part, packed, columns, sizes)))
        found[:, start : start + _COLUMNS] = columns[: part.shape[1]].T
    return found.T if axis else found
