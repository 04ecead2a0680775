"""Decorators that turn a break, or a fallback, inside a function into an error."""

from __future__ import annotations

import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from sot_core import InnerError, events, listen, reasons

F = TypeVar("F", bound=Callable[..., Any])

_FALLBACKS = (reasons.FallbackInlineCallBreak, reasons.OtherInlineCallBreak)


@dataclass(frozen=True)
class _Ban:
    """Kept among a code object's constants, where it survives the rewriting for a fallback."""

    event: type[events.Event]
    decorator: str
    function: str


def check_no_breakgraph(fn: F) -> F:
    """Raises ``InnerError`` if a graph breaks inside ``fn``, or inside anything that it calls."""
    return _with_ban(fn, events.Broke, "check_no_breakgraph")


def check_no_fallback(fn: F) -> F:
    """Raises ``InnerError`` if ``fn``, or anything that it calls, falls back to CPython."""
    return _with_ban(fn, events.FellBack, "check_no_fallback")


def _with_ban(fn: Any, event: type[events.Event], decorator: str) -> Any:
    """A copy with code of its own: caches belong to code, and ``fn`` may be in one already."""
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(_with_ban(fn.__func__, event, decorator))
    if not callable(fn):
        raise TypeError(f"{decorator} needs a callable, not {type(fn).__name__}")
    _enforce_from_now_on()
    is_function = type(fn) is types.FunctionType
    model = fn if is_function else lambda *args, **kwargs: fn(*args, **kwargs)
    ban = _Ban(event, decorator, getattr(fn, "__qualname__", type(fn).__qualname__))
    code = model.__code__.replace(co_consts=(*model.__code__.co_consts, ban))
    copy = types.FunctionType(code, model.__globals__, None, model.__defaults__, model.__closure__)
    copy.__kwdefaults__ = model.__kwdefaults__
    return functools.update_wrapper(copy, fn, updated=("__dict__",) if is_function else ())


@functools.cache
def _enforce_from_now_on() -> None:
    listen(_enforce)


def _enforce(event: events.Event) -> None:
    if isinstance(event, events.Broke):
        # A frame that falls back breaks its callers' graph, and not its own.
        is_fallback = isinstance(event.reason.root, _FALLBACKS)
        simulated = event.stack[:-1] if is_fallback else event.stack
        what = f"a graph broke:\n{event.reason}\nHint: {event.reason.hint}"
    elif isinstance(event, events.FellBack):
        simulated, what = event.stack, f"a frame fell back:\n{event.location}\n{event.message}"
    else:
        return
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    for ban in _bans_in([*simulated, *running]):
        if isinstance(event, ban.event):
            raise InnerError(f"{ban.function} has {ban.decorator}, but {what}")


def _bans_in(codes: Iterable[types.CodeType]) -> list[_Ban]:
    return [each for code in codes for each in code.co_consts if type(each) is _Ban]
