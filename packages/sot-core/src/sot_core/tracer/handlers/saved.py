"""A layer from ``paddle.jit.load`` is traced as the Python that its program amounts to."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import paddle

from sot_core import saved
from sot_core.errors import BreakGraphError
from sot_core.reasons import UnsupportedPaddleAPIBreak
from sot_core.tracer.fields import get_field
from sot_core.tracer.folding import to_real
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import NONE, Object, Variable

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


def _left_to_paddle(cause: str) -> BreakGraphError:
    reason = UnsupportedPaddleAPIBreak(f"Paddle runs this saved program: {cause}")
    reason.hint = "Translate the model's Python code instead, if you have it."
    return BreakGraphError(reason)


@handles(*saved.RUNNERS)
def _run_program(t: Tracer, method: Variable, layer: Variable, /, *inputs: Variable) -> Outcome:
    layer = t.look(layer)
    if not isinstance(layer, Object) or not layer.source:
        raise _left_to_paddle("it was loaded inside the translated code")
    if not t.is_singleton(t.read(layer.real._is_test, layer.source.attribute("_is_test")), True):
        raise _left_to_paddle("it is in training mode")
    name = to_real(t, get_field(t, method, "__name__") or NONE)
    holder = layer.real._program_holder_dict.get(name)
    if holder is None:
        raise _left_to_paddle(f"it has no method {name}")
    try:
        function = saved.function_for(layer.real, holder)
    except saved.Unwritable as cause:
        raise _left_to_paddle(str(cause)) from None
    are_arrays = all(issubclass(t.type_of(each), (paddle.Tensor, np.ndarray)) for each in inputs)
    if len(inputs) != function.__code__.co_argcount - 1 or not are_arrays:
        raise _left_to_paddle("it is not given one tensor for each of its inputs")
    # Known by its code, like any function, so that another process can recognise it.
    held = layer.source.attribute("_program_holder_dict").item(name)
    written = t.read(
        function, layer.source.apply(saved.function_for, held, label=f"the saved {name}")
    )
    return t.call(t.pin(saved.call), written, method, layer, *inputs)


@handles(saved.ask_paddle)
def _ask_paddle(t: Tracer, /, *args: Variable) -> Outcome:
    raise _left_to_paddle("one of its operators has raised an error")
