"""``install()``: ``paddle.jit.to_static(full_graph=False)`` runs on this translator.

Paddle still builds its own ``SymbolicStaticFunction``, and only the call of one is replaced. So
``to_static`` keeps all its conventions, whenever and under whatever name it was imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle.base.framework import in_dygraph_mode
from paddle.jit.dy2static.program_translator import StaticFunction, SymbolicStaticFunction

from sot_core import backends
from sot_core.api import symbolic_translate
from sot_core.tracer.registry import stands_for

# paddle.jit.save rewrites a function's source, decorators included. Ours must stay as it is.
paddle.jit.not_to_static(symbolic_translate)


class _Seen(NamedTuple):
    """What an ``InputSpec`` needs of a tensor. Building one on each call would be slow."""

    shape: list[int]
    dtype: Any
    stop_gradient: bool


def install(
    *, backend: backends.Choice = "auto", dynamic: bool | None = None, wait: bool = False
) -> None:
    """Sends ``paddle.jit.to_static(full_graph=False)`` to this translator, from now on.

    It also reaches functions that were decorated earlier. ``full_graph=True`` stays Paddle's.
    The options are those of ``symbolic_translate``.
    """
    translate = symbolic_translate(backend=backend, dynamic=dynamic, wait=wait)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._property or not (self._program_trans.enable_to_static and in_dygraph_mode()):
            return StaticFunction.__call__(self, *args, **kwargs)
        if vars(self).get("_sot_translate") is not translate:
            self._sot_translate, self._sot_function = translate, translate(self._dygraph_function)
        self._sot_last_call = _outline(args), _outline(kwargs)
        if self._class_instance is None:
            return self._sot_function(*args, **kwargs)
        return self._sot_function(self.class_instance, *args, **kwargs)

    stands_for(call)(_call_inline)
    SymbolicStaticFunction.__call__ = call
    SymbolicStaticFunction.__get__ = _bind
    SymbolicStaticFunction.last_call_input_spec = property(_last_input_spec, lambda *_: None)


def _call_inline(static: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Called by translated code, the function becomes part of the caller's graph."""
    if static._class_instance is None:
        return static._dygraph_function(*args, **kwargs)
    return static._dygraph_function(static._class_instance(), *args, **kwargs)


def _bind(static: Any, instance: Any, owner: Any = None, /) -> Any:
    return StaticFunction.__get__(static, instance, owner)


@stands_for(_bind)
def _bind_inline(static: Any, instance: Any, owner: Any = None, /) -> Any:
    return static if instance is None else static._dygraph_function.__get__(instance)


def _last_input_spec(static: Any) -> Any:
    """With this, ``paddle.jit.save`` needs no ``input_spec`` once the function has been called."""
    if "_sot_last_call" not in vars(static):
        return None
    args, kwargs = _map(static._sot_last_call, _Seen, _input_spec)
    return static._function_spec.unified_args_and_kwargs(args, kwargs)[0]


def _outline(value: Any) -> Any:
    """The arguments without their tensors, which must not outlive the call."""
    return value and _map(value, paddle.Tensor, _see)


def _see(tensor: Any) -> _Seen:
    return _Seen(tensor.shape, tensor.dtype, tensor.stop_gradient)


def _input_spec(seen: _Seen) -> Any:
    return paddle.static.InputSpec(seen.shape, seen.dtype, stop_gradient=seen.stop_gradient)


def _map(value: Any, leaf: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, leaf):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)([_map(item, leaf, convert) for item in value])
    if type(value) is dict:
        return {key: _map(item, leaf, convert) for key, item in value.items()}
    return value
