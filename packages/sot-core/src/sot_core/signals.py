"""Signal handlers run between any two instructions, and what they raise is the user's."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import inspect
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

from sot_core.runtime._hook import call_keeping_action

pending: dict[int, Any] = {}
"""The handler of each signal that is being held back."""

_NUMBERS = tuple(_signal.valid_signals())
_is_holding = False


class Interrupted(BaseException):
    """Carries a handler's exception out of a translation, past every ``except Exception``."""


class _Holder:
    """Stands in for a handler while the main thread translates."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        if _is_holding:
            pending[number] = self
        else:
            self.handler(number, frame)


def is_from_signal(error: BaseException) -> bool:
    """Whether a signal handler raised the error that has just been caught.

    One like ``KeyboardInterrupt``, which no ``except Exception`` is meant for, always counts.
    """
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    if not frames:
        return False
    codes = [_Holder.__call__.__code__, *map(_code_of, _handlers().values())]
    return any(frame.f_code in codes or _is_given_its_caller(frame) for frame in frames)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Handlers wait for ``deliver`` or the end of the block, so none sees Paddle mid-probe."""
    holders = {}
    try:
        if _is_main_thread():
            for number, handler in _handlers().items():
                if type(handler) is not _Holder and handler is not _signal.default_int_handler:
                    holders[number] = _Holder(handler)
                    call_keeping_action(number, _signal.signal, holders[number])
        with _holding(True):
            yield
    except Interrupted as interrupted:
        raise interrupted.args[0] from interrupted.args[0].__cause__
    finally:
        for number, holder in holders.items():
            if _signal.getsignal(number) is holder:
                call_keeping_action(number, _signal.signal, holder.handler)


def released() -> contextlib.AbstractContextManager[None]:
    """Inside ``held``, a stretch in which handlers run at once, such as a wait."""
    return _holding(False)


def deliver() -> None:
    """Runs the handlers that are waiting."""
    try:
        with released():
            pass
    except Exception as error:
        raise Interrupted(error) from None


@contextlib.contextmanager
def _holding(holds: bool) -> Iterator[None]:
    if not _is_main_thread():
        yield
        return
    before = _is_holding
    try:
        _set_holding(holds)
        yield
    finally:
        _set_holding(before)


def _set_holding(holds: bool) -> None:
    global _is_holding
    _is_holding = holds
    while pending and not holds:
        number = min(pending)
        pending.pop(number)(number, sys._getframe())


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _handlers() -> dict[int, Any]:
    # The public module would make an enum of each answer, which takes ten times as long.
    found = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS))
    return {number: handler for number, handler in found if callable(handler)}


def _code_of(handler: Any) -> types.CodeType | None:
    """What a call of it runs first, if that is Python."""
    if type(handler) is types.FunctionType:
        return handler.__code__
    if type(handler) is types.MethodType:
        return _code_of(handler.__func__)
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    return getattr(type(handler).__call__, "__code__", None)


def _is_given_its_caller(frame: types.FrameType) -> bool:
    """This also finds a handler that has uninstalled itself."""
    names, rest, _keywords, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and type(values.get(rest)) is tuple:
        given += values[rest]
    return frame.f_back is not None and any(each is frame.f_back for each in given)
