"""A translated optimizer: a second face of the original, whose steps are compiled."""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any

from paddle.base.framework import in_dygraph_mode

from sot_core.runtime.continuations import Context
from sot_core.runtime.driver import call
from sot_core.tracer.polyfills.protocol import call_root

_TRANSLATED_METHODS = ("step", "minimize", "clear_grad")
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def translated_optimizer(optimizer: Any, context: Context) -> Any:
    """It shares all attributes, and so all state, with the optimizer, which stays eager."""
    if isinstance(optimizer, _Twin):
        optimizer = optimizer._sot_optimizer
    cls = type(optimizer)
    twin: Any = object.__new__(
        _classes.get(id(cls)) or _classes.setdefault(id(cls), _twin_class(cls))
    )
    object.__setattr__(twin, "__dict__", vars(optimizer))
    object.__setattr__(twin, "_sot_optimizer", optimizer)
    object.__setattr__(twin, "_sot_context", context)
    return twin


class _Twin:
    """The first base of each translated optimizer's class. The second is the optimizer's own."""

    __slots__ = ()
    _sot_optimizer: Any
    _sot_context: Context

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """``type(optimizer)(...)`` builds an ordinary optimizer."""
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        from sot_core.runtime.wrappers import restore

        return restore, (self._sot_optimizer, self._sot_context.options._asdict())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return translated_optimizer(copy.deepcopy(self._sot_optimizer, memo), self._sot_context)


def _twin_class(cls: type) -> type:
    members = {
        **{name: _translated(cls, name) for name in _TRANSLATED_METHODS},
        "__slots__": ("_sot_optimizer", "_sot_context"),
        "__class__": cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    return type.__new__(type(cls), cls.__name__, (_Twin, cls), members)


def _translated(cls: type, name: str) -> Any:
    @functools.wraps(getattr(cls, name), updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._sot_optimizer
        function = getattr(type(optimizer), name)
        if in_dygraph_mode():
            # Not as the root itself: all that one decorator has wrapped shares its code.
            return call(self._sot_context, call_root, (function, (optimizer, *args), kwargs), {})
        return function(optimizer, *args, **kwargs)

    return method
