"""A method of a loaded Layer. Its program joins the caller's graph, or else runs in sections."""

from __future__ import annotations

from typing import Any

import paddle

from sot_core.saved import layers
from sot_core.signals import is_from_signal


def call(name: str, context: Any, function: Any, layer: Any, /, *inputs: Any) -> Any:
    tensors = [each if paddle.is_tensor(each) else paddle.to_tensor(each) for each in inputs]
    recorded = record(name, layer, *tensors)
    if type(recorded) is str:
        return run_apart(recorded, name, context, function, layer, *inputs)
    outputs, leaves = recorded
    if leaves:
        # Under no_grad, so that the call counts as one that needs no gradient.
        with paddle.no_grad():
            for output in leaves:
                output.stop_gradient = False
    return outputs[0] if len(outputs) == 1 else outputs


def record(name: str, layer: Any, /, *inputs: Any) -> Any:
    """The outputs, and those to mark as needing a gradient; or why one graph cannot hold it."""


def run_apart(
    cause: str, name: str, context: Any, function: Any, layer: Any, /, *inputs: Any
) -> Any:
    """Called for real."""
    holder = layer._program_holder_dict[name]
    method = layers.method_of(layer, holder, layer._is_test)
    try:
        method.check(inputs)
        return method.run(
            layers.compiled_for(layer, holder, method, context.options), layer, inputs
        )
    except (ValueError, TypeError, IndexError, RuntimeError, OSError) as error:
        if is_from_signal(error):
            raise
    # The program has changed nothing so far, and Paddle has the last word on what it rejects.
    return function(layer, *inputs)
