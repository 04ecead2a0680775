"""What ``symbolic_translate`` returns. The tracer looks through these as through its own code.

In static mode, as under ``paddle.jit.save``, each of them only calls what it wraps.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base.framework import in_dygraph_mode

from sot_core import backends
from sot_core.options import Options
from sot_core.runtime import logs
from sot_core.runtime.continuations import Context, shared_context
from sot_core.runtime.driver import call
from sot_core.runtime.translation import prepare
from sot_core.runtime.twins import original_of, twin_of
from sot_core.tracer.polyfills.protocol import call_root

_STEPS = ("step", "minimize", "clear_grad")


def wrap(original: Any, context: Context) -> Any:
    logs.refresh()
    Context.requests += 1
    if in_dygraph_mode():
        prepare()
    if isinstance(original, paddle.nn.Layer):
        return translated_layer(original, context)
    if isinstance(original, paddle.optimizer.Optimizer):
        return twin_of(original_of(original), context, _optimizer_members)
    return translated_function(original, context)


def restore(original: Any, options: dict[str, Any]) -> Any:
    """Stored pickles name this function, so it must stay where it is."""
    return wrap(original, shared_context(Options(**options).validated()))


def translated_function(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    if type(function) is TranslatedCallable:
        function = function.__wrapped__
    # Pickle finds a function by its name, which a decorator's result takes over.
    if type(function) is not types.FunctionType or _found_by_name(function) is function:
        return TranslatedCallable(function, context)
    return _plain_wrapper(function, context)


def _plain_wrapper(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    @_looks_like(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if in_dygraph_mode():
            return call(context, function, args, kwargs)
        return function(*args, **kwargs)

    return translated


def translated_layer(layer: Any, context: Context) -> Any:
    layer = original_of(layer)
    is_plain = type(layer).__call__ is paddle.nn.Layer.__call__ and "forward" not in vars(layer)
    return twin_of(layer, context, _layer_members if is_plain else _members_with_call)


def thaw_layer(layer: Any) -> None:
    backends.thaw([*layer.parameters(), *layer.buffers()])


class TranslatedCallable:
    """Stands for a callable, and is copied and pickled with it.

    A closure would not do: a copy of a layer would go on calling a method of the first layer.
    """

    __wrapped__: Any

    def __init__(self, function: Callable[..., Any], context: Context) -> None:
        functools.update_wrapper(self, function, updated=())
        self._sot_context = context
        is_function = type(function) is types.FunctionType
        self._sot_method = _plain_wrapper(function, context) if is_function else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if in_dygraph_mode():
            return call(self._sot_context, self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or self._sot_method is None:
            return self
        return types.MethodType(self._sot_method, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``paddle.jit`` accepts only what ``inspect`` takes for a function or a method."""
        kind = type(self.__wrapped__)
        return kind if kind in (types.FunctionType, types.MethodType) else type(self)

    def __repr__(self) -> str:
        return f"<translated {self.__wrapped__!r}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._sot_method and _found_by_name(self.__wrapped__) is self:
            return self.__qualname__
        return _recipe(self.__wrapped__, self._sot_context)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return TranslatedCallable(copy.deepcopy(self.__wrapped__, memo), self._sot_context)


def _copy_twin(twin: Any) -> Any:
    return wrap(copy.copy(twin._sot_original), twin._sot_context)


def _deepcopy_twin(twin: Any, memo: dict[int, Any]) -> Any:
    original = copy.deepcopy(twin._sot_original, memo)
    # The original may refer to its twin, which has then been copied on the way.
    return memo[id(twin)] if id(twin) in memo else wrap(original, twin._sot_context)


_COPYING = {
    "__copy__": _copy_twin,
    "__deepcopy__": _deepcopy_twin,
    "__reduce_ex__": lambda twin, protocol: _recipe(twin._sot_original, twin._sot_context),
}


def _layer_members(cls: Any) -> dict[str, Any]:
    @_looks_like(cls.forward, updated=())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._sot_original
        if "forward" in layer.__dict__:
            # Someone has wrapped this very method, and calling their wrapper would never end.
            method = types.MethodType(type(layer).forward, layer)
        else:
            method = layer.forward
        if in_dygraph_mode():
            return call(self._sot_context, method, args, kwargs)
        return method(*args, **kwargs)

    return {**_COPYING, "forward": forward}


def _members_with_call(cls: Any) -> dict[str, Any]:
    def call_layer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_dygraph_mode():
            return call(self._sot_context, self._sot_original.__call__, args, kwargs)
        return cls.__call__(self, *args, **kwargs)

    return {**_layer_members(cls), "__call__": call_layer}


def _optimizer_members(cls: Any) -> dict[str, Any]:
    return {**_COPYING, **{name: _stepping(getattr(cls, name), name) for name in _STEPS}}


def _stepping(original: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._sot_original
        function = getattr(type(optimizer), name)
        if in_dygraph_mode():
            # Not as the root itself: all that one decorator has wrapped shares its code.
            return call(self._sot_context, call_root, (function, (optimizer, *args), kwargs), {})
        return function(optimizer, *args, **kwargs)

    return method


def _looks_like(original: Any, **options: Any) -> Callable[[Any], Any]:
    def decorate(wrapper: Any) -> Any:
        functools.update_wrapper(wrapper, original, **options)
        # Paddle reads parameters with `getfullargspec`, which does not follow `__wrapped__`.
        with contextlib.suppress(TypeError, ValueError):
            wrapper.__signature__ = inspect.signature(original)
        return wrapper

    return decorate


def _recipe(original: Any, context: Context) -> tuple[Any, ...]:
    """For pickle. Translations are not saved: they are made again on use."""
    return restore, (original, context.options._asdict())


def _found_by_name(function: Any) -> Any:
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
