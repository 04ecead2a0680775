"""Stand-ins for the methods that would run a static program."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import ASTStaticFunction

from sot_core.saved import layers
from sot_core.saved.operations import REJECTIONS
from sot_core.signals import is_from_signal


def call(name: str, context: Any, function: Any, layer: Any, /, *inputs: Any) -> Any:
    """A loaded Layer's program joins the caller's graph, or else runs in sections."""
    keep_breaks_here()
    return run(name, context, function, layer, *[_as_tensors(each) for each in inputs])


def keep_breaks_here() -> None:
    """They would move out to the Layer's method, which leaves the whole program to Paddle."""


def run(name: str, context: Any, function: Any, layer: Any, /, *inputs: Any) -> Any:
    """It has a handler, and is called for real if one graph cannot hold the program."""
    holder = layer._program_holder_dict[name]
    method = layers.method_of(layer, holder, layer._is_test)
    try:
        method.check(inputs)
        return method.run(
            layers.compiled_for(layer, holder, method, context.options), layer, inputs
        )
    except REJECTIONS as error:
        if is_from_signal(error):
            raise
    # The program has changed nothing so far, and Paddle has the last word on what it rejects.
    return function(layer, *inputs)


def finish(outputs: list[Any], flags: list[tuple[Any, bool]], /) -> Any:
    if flags:
        # Under no_grad, so that the call counts as one that needs no gradient.
        with paddle.no_grad():
            for output, flag in flags:
                output.stop_gradient = flag
    return outputs[0] if len(outputs) == 1 else outputs


def call_static(static: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function under ``to_static`` is traced from its own code."""
    if _converts_arrays(static, [*args, *kwargs.values()]):
        args = tuple([_as_tensors(each) for each in args])
        kwargs = {key: _as_tensors(each) for key, each in kwargs.items()}
    if static._class_instance is None:
        return static._dygraph_function(*args, **kwargs)
    return static._dygraph_function(static._class_instance(), *args, **kwargs)


def _converts_arrays(static: Any, arguments: list[Any]) -> bool:
    """A static program takes an array as a tensor. The function itself takes it as it is."""
    if not any(isinstance(each, np.ndarray) for each in arguments):
        return False
    return isinstance(static, ASTStaticFunction) and static._program_trans.enable_to_static


def bind_static(static: Any, instance: Any, owner: Any = None, /) -> Any:
    if instance is None:
        return static
    return _call_bound.__get__((static, instance))


def _call_bound(pair: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_static(pair[0], pair[1], *args, **kwargs)


def _as_tensors(argument: Any) -> Any:
    return paddle.to_tensor(argument) if isinstance(argument, np.ndarray) else argument
