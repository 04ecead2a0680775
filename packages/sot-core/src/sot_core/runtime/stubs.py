"""Real frames that bear the user's file, line and globals, for tracebacks and warnings."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any, NoReturn

from sot_core.reasons import Location

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A function, its arguments and its keywords."""

# Lambdas, so that all of their code lies on the line that they are moved to.
_CALLER = (lambda _callee, _args, _kwargs: _callee(*_args, **_kwargs)).__code__
_BYSTANDER = (lambda: (yield)).__code__
_OWN_PACKAGES = ("sot_core.runtime", "sot_core.bytecode", "sot_core.tracer.polyfills")


@functools.lru_cache(maxsize=4096)
def _moved(code: types.CodeType, location: Location) -> types.CodeType:
    filename, line, name = location
    return code.replace(co_filename=filename, co_firstlineno=line, co_name=name)


def called_from(callers: Iterable[tuple[Location, dict[str, Any]]], call: Call) -> Call:
    """The same call, made through a frame for each caller, the innermost first."""
    for location, namespace in callers:
        call = types.FunctionType(_moved(_CALLER, location), namespace), call, {}
    return call


def traceback_entry(
    location: Location, namespace: dict[str, Any], rest: types.TracebackType | None
) -> types.TracebackType:
    # A generator's frame has no caller, and so keeps none of our frames alive.
    frame = types.FunctionType(_moved(_BYSTANDER, location), namespace)().gi_frame
    return types.TracebackType(rest, frame, -1, location.lineno)


def drop_own_entries(exception: BaseException) -> None:
    """Takes our frames and the stubs off the outer end of a traceback."""
    entry = exception.__traceback__
    while entry and (
        entry.tb_frame.f_code.co_varnames == _CALLER.co_varnames
        or entry.tb_frame.f_globals.get("__package__") in _OWN_PACKAGES
    ):
        entry = entry.tb_next
    BaseException.with_traceback(exception, entry)


def reraise(exception: BaseException) -> NoReturn:
    """Raises without chaining to what the caller is handling, which has been done already."""
    context = exception.__context__
    try:
        raise exception
    finally:
        vars(BaseException)["__context__"].__set__(exception, context)
        del exception, context
