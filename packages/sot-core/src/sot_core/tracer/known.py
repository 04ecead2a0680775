"""Lets inference know the contents of a graph's inputs, and Python take known ones for numbers."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from sot_compiler.ir.symbols import hint
from sot_core.ops.shapes import Contents
from sot_core.sir.graph import Value
from sot_core.tracer.values import Constant, Object, Symbolic
from sot_guards import Source

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


def contents_for(t: Tracer, inputs: Mapping[Value, Object]) -> Contents:
    def real_input(value: Value) -> Any:
        real = inputs[value].real if value in inputs else None
        if real is None or not is_doubled(value):
            return real
        return (
            np.concatenate([real, real]) if type(real) is np.ndarray else paddle.concat([real] * 2)
        )

    def is_doubled(value: Value) -> bool:
        """Whether a batch of 1 is being traced as one of 2."""
        first, real = value.meta.shape[:1], inputs[value].real
        return t.recorder.has_doubled_batch and [*map(hint, first)] != [*real.shape[:1]]

    def read_input(value: Value) -> Any:
        """Each element is guarded like an int that was passed in, and is a symbol if it changes."""
        given = inputs.get(value)
        if given is None or given.source is None or value.meta.place != "cpu" or is_doubled(value):
            return None
        array, numbers = given.real.numpy(), []
        for index in range(array.size):
            source = Source("{}.numpy().item({})", given.source, index)
            number = t.look(t.read(array.item(index), source))
            assert isinstance(number, (Constant, Symbolic))
            numbers.append(number.expr if isinstance(number, Symbolic) else number.value)
        return np.array(numbers, object).reshape(array.shape)

    return Contents(real_input, read_input)


def converts_to_number(value: Value) -> bool:
    """Whether ``int`` and ``float`` may take it. Paddle asks NumPy, which has become stricter."""
    return not value.meta.shape or _NUMPY_CONVERTS_ARRAYS


def _numpy_converts_arrays() -> bool:
    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore")
        return int(np.ones(1)) == 1
    return False


_NUMPY_CONVERTS_ARRAYS = _numpy_converts_arrays()
