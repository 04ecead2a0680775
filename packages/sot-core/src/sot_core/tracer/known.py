"""The contents of small tensors that follow from shapes and constants alone.

Models often branch on ``paddle.shape(x)``, or compute sizes from it. That needs no graph break.
"""

from __future__ import annotations

import contextlib
import math
import operator
import warnings
from typing import Any

import numpy as np
import paddle

from sot_compiler.ir.symbols import hint, specialize, symbols_in
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_LARGEST = 64
_DEEPEST = 16
_EXACT_ON_SIZES = {
    **{
        f"__{name}__": getattr(operator, name)
        for name in ["add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "__radd__": operator.add,
    "__rmul__": operator.mul,
}


class KnownContents:
    def __init__(self) -> None:
        self._producers: dict[Value, Statement] = {}
        self._mutated: set[Value] = set()

    def note(self, statement: Statement) -> None:
        self._producers.update(dict.fromkeys(statement.outputs, statement))
        self._mutated.update(value.storage for value in statement.mutates)

    def of(self, value: Value, depth: int = 0) -> Any:
        """An array that may hold symbols, or ``None``."""
        statement = self._producers.get(value)
        if statement is None or depth > _DEEPEST or not self._may_be_known(value, statement):
            return None
        name = statement.name.rpartition(".")[2]
        if name in ("shape", "numel"):
            sizes = statement.inputs[0].meta.shape
            return np.array(sizes if name == "shape" else math.prod(sizes), object)
        inputs = {given: self.of(given, depth + 1) for given in statement.inputs}
        if any(found is None for found in inputs.values()):
            return None
        args = [inputs.get(arg, arg) if isinstance(arg, Value) else arg for arg in statement.args]
        if name == "__getitem__" and len(inputs) == 1:
            return np.array(args[0][map_leaves(specialize, args[1])], object)
        if name in _EXACT_ON_SIZES and all(_is_size(arg, statement) for arg in args):
            operands = (np.array(arg, object) for arg in args)
            return np.array(np.frompyfunc(_EXACT_ON_SIZES[name], 2, 1)(*operands), object)
        return _computed(statement, inputs, value)

    def _may_be_known(self, value: Value, statement: Statement) -> bool:
        if statement.is_random or statement.is_opaque or "empty" in statement.name:
            return False
        if statement.mutates or value.storage in self._mutated:
            return False
        shape = value.meta.shape
        is_small = not any(map(_is_symbolic, shape)) and math.prod(shape) <= _LARGEST
        return is_small and value.meta.dtype in ("int32", "int64", "bool")


def as_tensor(contents: Any, value: Value) -> Any:
    """A real tensor, on the assumption that the symbols keep their values."""
    numbers = [specialize(number) for number in contents.ravel().tolist()]
    return paddle.to_tensor(np.array(numbers, value.meta.dtype).reshape(contents.shape))


def converts_to_number(value: Value) -> bool:
    """Whether ``int`` and ``float`` may take it. Paddle asks NumPy, which has become stricter."""
    return not value.meta.shape or _NUMPY_CONVERTS_ARRAYS


def _numpy_converts_arrays() -> bool:
    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore")
        return int(np.ones(1)) == 1
    return False


_NUMPY_CONVERTS_ARRAYS = _numpy_converts_arrays()


def _is_symbolic(number: Any) -> bool:
    return next(symbols_in(number), None) is not None


def _is_size(operand: Any, statement: Statement) -> bool:
    """Whether Python's arithmetic is the tensor's: nothing is a float, or can wrap around."""
    is_wide = all(each.meta.dtype == "int64" for each in statement.inputs)
    limit = 2**31 if is_wide else 2**15
    numbers = operand.ravel().tolist() if isinstance(operand, np.ndarray) else [operand]
    return all(type(hint(number)) is int and -limit < number < limit for number in numbers)


def _computed(statement: Statement, inputs: dict[Value, Any], wanted: Value) -> Any:
    def real(leaf: Any) -> Any:
        return as_tensor(inputs[leaf], leaf) if isinstance(leaf, Value) else specialize(leaf)

    try:
        args, kwargs = map_leaves(real, (statement.args, statement.kwargs))
        results = zip(leaves(statement.result), leaves(statement.function(*args, **kwargs)))
        return next(found for result, found in results if result is wanted).numpy()
    except Exception:
        return None
