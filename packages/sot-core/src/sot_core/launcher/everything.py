"""``install(everything=True)``: each outermost Layer call and each optimizer step is translated."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from paddle.base.framework import in_dygraph_mode
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from sot_core.runtime.continuations import Context
from sot_core.runtime.driver import call
from sot_core.runtime.twins import original_of
from sot_core.tracer.registry import handles

_OPTIMIZER_METHODS = ("step", "minimize", "clear_grad")
# Under these, a call is either part of a translated one, or loads data, or only surveys a model.
_LEFT_ALONE = (
    *("sot_core.runtime.", "sot_core.tracer.", "sot_core.ops.", "sot_core.backends."),
    *("paddle.io.", "paddle.jit.", "paddle.hapi.model_summary", "paddle.hapi.dynamic_flops"),
)

_context: Context | None = None


def translate_everything(context: Context) -> None:
    global _context
    is_first, _context = _context is None, context
    if is_first:
        _replace(Layer, "__call__", _call_layer)
        _cover_optimizers(Optimizer)
        Optimizer.__init_subclass__ = classmethod(_on_subclass)


def _replace(cls: type, name: str, translated: Callable[..., Any]) -> None:
    original = vars(cls)[name]

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_dygraph_mode() and _is_outermost():
            return translated(original, self, args, kwargs)
        return original(self, *args, **kwargs)

    handles(method)(lambda t, /, *args, **kwargs: t.call(t.pin(original), *args, **kwargs))
    setattr(cls, name, method)


def _call_layer(original: Any, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    assert _context
    forward = layer.forward
    if original_of(layer) is not layer or isinstance(forward, StaticFunction):
        # The program has chosen for itself how this one runs.
        return original(layer, *args, **kwargs)
    is_built = layer._built or type(layer)._build_once is Layer._build_once
    if layer._forward_pre_hooks or layer._forward_post_hooks or not is_built:
        return call(_context, original, (layer, *args), kwargs)
    # From `forward`, each class of layer has a cache of its own.
    return call(_context, forward, args, kwargs)


def _call_optimizer(original: Any, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    assert _context
    return call(_context, original, (optimizer, *args), kwargs)


def _cover_optimizers(cls: type) -> None:
    for each in dict.fromkeys(_family(cls)):
        # A translated optimizer has a context of its own.
        for name in () if hasattr(each, "_sot_context") else _OPTIMIZER_METHODS:
            if name in vars(each):
                _replace(each, name, _call_optimizer)


def _family(cls: Any) -> list[type]:
    return [cls, *(each for child in cls.__subclasses__() for each in _family(child))]


def _on_subclass(cls: Any, /, **kwargs: Any) -> None:
    super(Optimizer, cls).__init_subclass__(**kwargs)
    _cover_optimizers(cls)


def _is_outermost() -> bool:
    frame: Any = sys._getframe(2)
    while frame:
        module = frame.f_globals.get("__name__")
        if type(module) is str and module.startswith(_LEFT_ALONE):
            return False
        # A layer may try its parts out while it is being built, to learn their sizes.
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), Layer):
            return False
        frame = frame.f_back
    return True
