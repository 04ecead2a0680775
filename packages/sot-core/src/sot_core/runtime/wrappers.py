"""What ``symbolic_translate`` returns. The tracer looks through these as through its own code."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import paddle

from sot_core.runtime.continuations import Context
from sot_core.runtime.driver import call

_classes: weakref.WeakValueDictionary[tuple[int, bool], type] = weakref.WeakValueDictionary()


def translated_function(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    def translated(*args: Any, **kwargs: Any) -> Any:
        return call(context, function, args, kwargs)

    # An instance's attributes are its state, and a copy of them would go stale.
    updated = ("__dict__",) if hasattr(function, "__code__") else ()
    return functools.update_wrapper(translated, function, updated=updated)


def translated_layer(layer: Any, context: Context) -> Any:
    """A second face of the layer: it shares all attributes, and the layer itself stays eager."""
    layer = original_of(layer)
    cls = type(layer)
    wraps_call = cls.__call__ is not paddle.nn.Layer.__call__ or "forward" in vars(layer)
    key = id(cls), wraps_call
    twin = object.__new__(_classes.get(key) or _classes.setdefault(key, _subclass(cls, wraps_call)))
    for name, value in (
        ("__dict__", vars(layer)),
        ("_sot_layer", layer),
        ("_sot_context", context),
    ):
        object.__setattr__(twin, name, value)
    return twin


def original_of(layer: Any) -> Any:
    """The eager layer behind a translated one; any other layer itself."""
    return layer._sot_layer if "_sot_layer" in vars(type(layer)) else layer


def _subclass(cls: Any, wraps_call: bool) -> type:
    @functools.wraps(cls.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(self._sot_context, self._sot_layer.forward, args, kwargs)

    def call_layer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(self._sot_context, self._sot_layer.__call__, args, kwargs)

    members = {
        "__slots__": ("_sot_layer", "_sot_context"),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": _reduce,
        "__deepcopy__": _deepcopy,
        "forward": forward,
        **({"__call__": call_layer} if wraps_call else {}),
    }
    # Not through the metaclass, which may register or patch the classes that it makes.
    return type.__new__(type(cls), cls.__name__, (cls,), members)


def _reduce(twin: Any, protocol: int) -> Any:
    from sot_core.api import symbolic_translate

    return symbolic_translate, (twin._sot_layer, *twin._sot_context.options)


def _deepcopy(twin: Any, memo: dict[int, Any]) -> Any:
    return translated_layer(copy.deepcopy(twin._sot_layer, memo), twin._sot_context)
