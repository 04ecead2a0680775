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
import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base.framework import in_dygraph_mode

from sot_core import backends
from sot_core.options import Options
from sot_core.runtime import logs
from sot_core.runtime.continuations import Context, shared_context
from sot_core.runtime.driver import call
from sot_core.runtime.optimizers import translated_optimizer
from sot_core.runtime.translation import prepare

_classes: weakref.WeakValueDictionary[tuple[int, bool], type] = weakref.WeakValueDictionary()


_LOADERS = ("set_state_dict", "set_dict", "load_dict")


def wrap(original: Any, context: Context) -> Any:
    logs.refresh()
    Context.requests += 1
    if in_dygraph_mode():
        prepare()
    if isinstance(original, paddle.nn.Layer):
        return translated_layer(original, context)
    if isinstance(original, paddle.optimizer.Optimizer):
        return translated_optimizer(original, context)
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
    """A second face of the layer: it shares all attributes, and the layer itself stays eager."""
    layer = original_of(layer)
    cls = type(layer)
    wraps_call = cls.__call__ is not paddle.nn.Layer.__call__ or "forward" in vars(layer)
    key = id(cls), wraps_call
    twin: Any = object.__new__(
        _classes.get(key) or _classes.setdefault(key, _twin_class(cls, wraps_call))
    )
    object.__setattr__(twin, "__dict__", vars(layer))
    object.__setattr__(twin, "_sot_layer", layer)
    object.__setattr__(twin, "_sot_context", context)
    return twin


def original_of(layer: Any) -> Any:
    """The eager layer behind a translated one; any other layer itself."""
    return layer._sot_layer if isinstance(layer, _Twin) else layer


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


class _Twin:
    """The first base of each translated layer's class. The second is the layer's own."""

    __slots__ = ()
    _sot_layer: Any
    _sot_context: Context

    def __init_subclass__(cls) -> None:
        """Keeps the layer's class from hearing of this subclass, which it might register."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """``type(model)(...)`` builds an ordinary layer."""
        return cls.__bases__[1](*args, **kwargs)

    def __del__(self) -> None:
        """The layer's finaliser runs once, for the layer."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _recipe(self._sot_layer, self._sot_context)

    def __copy__(self) -> Any:
        return translated_layer(copy.copy(self._sot_layer), self._sot_context)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        layer = copy.deepcopy(self._sot_layer, memo)
        # The layer may refer to its twin, which has then been copied on the way.
        return memo[id(self)] if id(self) in memo else translated_layer(layer, self._sot_context)


def _twin_class(cls: Any, wraps_call: bool) -> type:
    @_looks_like(cls.forward, updated=())
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._sot_layer
        if "forward" in layer.__dict__:
            # Someone has wrapped this very method, and calling their wrapper would never end.
            method = types.MethodType(type(layer).forward, layer)
        else:
            method = layer.forward
        if in_dygraph_mode():
            return call(self._sot_context, method, args, kwargs)
        return method(*args, **kwargs)

    def call_layer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_dygraph_mode():
            return call(self._sot_context, self._sot_layer.__call__, args, kwargs)
        return cls.__call__(self, *args, **kwargs)

    members = {
        **{name: _slot_of_original(name) for name in _slots(cls)},
        **{name: _thawing(getattr(cls, name), name) for name in _LOADERS if hasattr(cls, name)},
        "__slots__": ("_sot_layer", "_sot_context"),
        # For code that says `super(self.__class__, self)`, as all does after paddle.jit's rewrite.
        "__class__": cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "forward": forward,
        **({"__call__": call_layer} if wraps_call else {}),
    }
    # Not through the metaclass, which may register or patch the classes that it makes.
    return type.__new__(type(cls), cls.__name__, (_Twin, cls), members)


def _thawing(loader: Any, name: str) -> Callable[..., Any]:
    @_looks_like(loader, updated=())
    def load(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._sot_layer
        try:
            return getattr(type(layer), name)(layer, *args, **kwargs)
        finally:
            thaw_layer(layer)

    return load


def _looks_like(original: Any, **options: Any) -> Callable[[Any], Any]:
    def decorate(wrapper: Any) -> Any:
        functools.update_wrapper(wrapper, original, **options)
        # Paddle reads parameters with `getfullargspec`, which does not follow `__wrapped__`.
        with contextlib.suppress(TypeError, ValueError):
            wrapper.__signature__ = inspect.signature(original)
        return wrapper

    return decorate


def _slots(cls: type) -> list[str]:
    members = (each for base in cls.__mro__ for each in vars(base).items())
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _slot_of_original(name: str) -> property:
    return property(
        lambda twin: getattr(twin._sot_layer, name),
        lambda twin, value: setattr(twin._sot_layer, name, value),
    )


def _recipe(original: Any, context: Context) -> tuple[Any, ...]:
    """For pickle. Translations are not saved: they are made again on use."""
    return restore, (original, context.options._asdict())


def _found_by_name(function: Any) -> Any:
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
