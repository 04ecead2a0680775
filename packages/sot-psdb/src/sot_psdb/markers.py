"""Calls to put in translated code. Each is followed by what it means to the translator."""

from __future__ import annotations

import builtins
import functools
import pdb
import sys
from typing import Any

import paddle

from sot_core import BreakGraphError, FallbackError, InnerError, Translation, reasons, translates


def assert_true(flag: Any) -> None:
    """Raises ``InnerError`` in translated code if ``flag`` is false. Elsewhere it does nothing."""


@translates(assert_true)
def _assert_true(translation: Translation, flag: Any) -> Any:
    message = f"{translation.location}: psdb.assert_true was given a false value"
    if issubclass(translation.type_of(flag), paddle.Tensor):
        # A tensor has no value yet, so the graph checks it on every call.
        return translation.record_effect(_require, flag, message)
    return translation.call(_require, flag, message)


def _require(flag: Any, message: str) -> None:
    if not flag:
        _fail(message)


def _fail(message: str) -> None:
    raise InnerError(message)


translates(_fail)(lambda translation, message: _fail(translation.constant(message)))


def breakgraph() -> None:
    """Ends the graph here."""


@translates(breakgraph)
def _breakgraph(translation: Translation) -> None:
    raise BreakGraphError(reasons.PsdbBreakReason("psdb.breakgraph() was called"))


def fallback(recursive: bool = False) -> None:
    """Has CPython run the rest of the frame. Its callees are translated, unless ``recursive``."""


@translates(fallback)
def _fallback(translation: Translation, recursive: Any = False) -> None:
    is_recursive = bool(translation.constant(recursive))
    raise FallbackError("psdb.fallback() was called", recursive=is_recursive)


def in_sot() -> bool:
    """Whether the caller is translated code."""
    return False


translates(in_sot)(lambda translation: True)


def print(*args: Any, **kwargs: Any) -> None:
    """The built-in ``print``, as part of the graph: it shows each call's values, with no break."""
    builtins.print(*args, **kwargs)


@translates(print)
def _print(translation: Translation, /, *args: Any, file: Any = None, **kwargs: Any) -> Any:
    stream = translation.identity(file)
    show: Any = builtins.print if stream is None else functools.partial(builtins.print, file=stream)
    try:
        return translation.record_effect(show, *args, **kwargs)
    except BreakGraphError:
        if all(translation.type_of(each) in (str, paddle.Tensor) for each in args):
            raise
    return translation.call(_print_as_text, *args, file=file, **kwargs)


def _print_as_text(*args: Any, **kwargs: Any) -> None:
    """A graph cannot hold arbitrary objects, but it can hold what they say of themselves."""
    print(*[each if type(each) is paddle.Tensor else str(each) for each in args], **kwargs)


def breakpoint() -> None:
    """Opens pdb in the caller's frame, where every variable has its name and its real value."""
    pdb.Pdb().set_trace(sys._getframe(1))


@translates(breakpoint)
def _breakpoint(translation: Translation) -> None:
    # Recursive, so that `step` enters the user's callees instead of the translator.
    raise FallbackError("psdb.breakpoint() needs a real frame", recursive=True)
