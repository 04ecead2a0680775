"""What a call means at translation time, for the functions that are not simply inlined."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Optional, TypeVar, Union

from sot_core.tracer.frames import Frame
from sot_core.tracer.values import Variable
from sot_guards import describe

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

Outcome = Union[Variable, Frame, None]
"""A result; a frame that will compute it; or ``None`` if frames were already pushed for that."""
Handler = Callable[..., Outcome]
M = TypeVar("M", bound=Handler)
Shortcut = Callable[["Tracer", Frame], Optional[Variable]]
S = TypeVar("S", bound=Shortcut)

_HANDLERS: dict[int, tuple[Any, Handler]] = {}
HANDLED: set[str] = set()
"""The names of the functions that have been given handlers."""
SHORTCUTS: dict[int, Shortcut] = {}
"""By the identity of code that lives as long as the process."""
_CODES: weakref.WeakSet[types.CodeType] = weakref.WeakSet()


def handles(*functions: Any) -> Callable[[M], M]:
    """Registers ``handler(tracer, *args, **kwargs)``, whose arguments are the tracer's values."""

    def register(handler: M) -> M:
        for function in functions:
            key = id(function)
            try:
                holder = weakref.ref(function, functools.partial(_HANDLERS.pop, key))
            except TypeError:
                holder = function
            _HANDLERS[key] = holder, handler
            HANDLED.add(describe(function))
            if type(function) is types.FunctionType:
                _CODES.add(function.__code__)
        return handler

    return register


def stands_for(*functions: Any) -> Callable[[Callable[..., Any]], Any]:
    """Registers a polyfill: plain Python that is traced in place of the functions."""

    def register(polyfill: Callable[..., Any]) -> Any:
        @handles(*functions)
        def inline(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
            return t.inline(polyfill, *args, **kwargs)

        return polyfill

    return register


def shortens(*functions: Any) -> Callable[[S], S]:
    """Registers ``shortcut(tracer, frame)`` for Python functions that models call all the time.

    It is given the new frame, and does at once what simulating the common case would do. It
    returns the result; or else ``None``, and the frame is simulated.
    """

    def register(shortcut: S) -> S:
        SHORTCUTS.update({id(function.__code__): shortcut for function in functions})
        return shortcut

    return register


def handler_of(function: Any) -> Handler | None:
    entry = _HANDLERS.get(id(function))
    return entry[1] if entry else None


def may_have_handler(code: types.CodeType) -> bool:
    """For the frame hook: before Python 3.11, a frame does not know which function it runs."""
    return code in _CODES


def methods(classes: tuple[type, ...], *names: str) -> list[Any]:
    """The methods of these names that the classes define themselves."""
    return [vars(cls)[name] for cls in classes for name in names if vars(cls).get(name)]
