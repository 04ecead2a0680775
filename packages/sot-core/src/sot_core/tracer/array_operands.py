"""In ``tensor - array``, Paddle makes a tensor of the NumPy array. The guards do that for us.

So the operator is compiled like any other, and so is a backward pass through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sot_core.backends.bridge.tensors import from_array
from sot_core.tracer.values import Object, Tensor, Variable
from sot_guards import is_equal, result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_METHODS = (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS = frozenset(f"paddle.Tensor.__{name}__" for name in _METHODS)
_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))


def converted(t: Tracer, operator: str, args: Sequence[Variable]) -> Sequence[Variable]:
    """The operator's arguments, with a tensor in place of such an array."""
    if operator not in _OPERATORS or len(args) != 2 or t.type_of(args[1]) is not np.ndarray:
        return args
    tensor, array = map(t.look, args)
    assert isinstance(array, Object)
    is_here = isinstance(tensor, Tensor) and tensor.node.meta.place == "cpu"
    if not (is_here and t.context and t.context.runs_here and array.real.dtype in _DTYPES):
        return args
    if array.source:
        t.guards.append(is_equal(array.source.attribute("dtype"), array.real.dtype))
    # One that the trace has made may be a view of the caller's, which can change after this call.
    source = result_of(from_array, array.source or array.real.copy(), label="an array operand")
    return tensor, t.read(from_array(array.real), source)
