"""A twin is a second face of a Layer or an optimizer. It shares all attributes, and so all state.

The original stays eager.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from sot_core.runtime.continuations import Context

Members = Callable[[type], dict[str, Any]]
"""Gives the methods in which the twins of a class differ from it."""

_classes: weakref.WeakValueDictionary[tuple[int, Members], type] = weakref.WeakValueDictionary()


class Twin:
    """The first base of each twin's class. The second is the original's own."""

    __slots__ = ()
    _sot_original: Any
    _sot_context: Context

    def __init_subclass__(cls) -> None:
        """Keeps the original's class from hearing of this subclass, which it might register."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """``type(model)(...)`` builds an ordinary object."""
        return cls.__bases__[1](*args, **kwargs)

    def __del__(self) -> None:
        """The original's finaliser runs once, for the original."""


def original_of(item: Any) -> Any:
    """The eager object behind a twin; any other object itself."""
    return item._sot_original if isinstance(item, Twin) else item


def twin_of(original: Any, context: Context, members: Members) -> Any:
    cls = type(original)
    key = id(cls), members
    twin: Any = object.__new__(_classes.get(key) or _classes.setdefault(key, _class(cls, members)))
    object.__setattr__(twin, "__dict__", vars(original))
    object.__setattr__(twin, "_sot_original", original)
    object.__setattr__(twin, "_sot_context", context)
    return twin


def _class(cls: Any, members: Members) -> type:
    inherited = (each for base in cls.__mro__ for each in vars(base).items())
    slots = [name for name, member in inherited if type(member) is types.MemberDescriptorType]
    namespace = {
        **{name: _slot_of_original(name) for name in slots},
        **members(cls),
        "__slots__": ("_sot_original", "_sot_context"),
        # For code that says `super(self.__class__, self)`, as all does after paddle.jit's rewrite.
        "__class__": cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
    }
    # Not through the metaclass, which may register or patch the classes that it makes.
    return type.__new__(type(cls), cls.__name__, (Twin, cls), namespace)


def _slot_of_original(name: str) -> property:
    return property(
        lambda twin: getattr(twin._sot_original, name),
        lambda twin, value: setattr(twin._sot_original, name, value),
    )
