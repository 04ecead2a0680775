"""Real frames that bear the user's file, line and globals, for tracebacks and warnings."""

from __future__ import annotations
import __future__

import ast
import functools
import types
from collections.abc import Iterable
from typing import Any, NoReturn

from sot_core.runtime._hook import skip_code
from sot_core.tracer.frames import Place

PendingCall = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A function, its arguments and its keywords."""

_PARAMETERS = ("_callee", "_args", "_kwargs")
_CALLER = "lambda _callee, _args, _kwargs: _callee(*_args, **_kwargs)"
_SPAN = ("lineno", "end_lineno", "col_offset", "end_col_offset")
_BYSTANDER = "lambda: (yield)"
_OWN_PACKAGES = ("sot_core.runtime", "sot_core.bytecode", "sot_core.tracer")


@functools.lru_cache(maxsize=4096)
def _moved(source: str, place: Place) -> types.CodeType:
    """A lambda's code, under the name of the place's function and on the place's line."""
    original, tree = place.program.code, ast.parse(source, mode="eval")
    span = place.program.span(place.position - 1)
    for node in ast.walk(tree):
        first = original.co_firstlineno
        vars(node).update(zip(_SPAN, (first, first, -1, -1) if node is tree.body else span))
    # What exec and compile inherit from their caller must be the user's, not ours.
    flags = original.co_flags & __future__.annotations.compiler_flag
    module = compile(tree, original.co_filename, "eval", flags, dont_inherit=True)
    code: types.CodeType = eval(module).__code__
    names = {
        key: getattr(original, key) for key in ("co_name", "co_qualname") if hasattr(code, key)
    }
    if not code.co_varnames:
        # Python draws on these for a NameError's "Did you mean".
        names |= {"co_varnames": original.co_varnames, "co_nlocals": original.co_nlocals}
    # It has the user's globals, so the frame hook would take it for the user's.
    skip_code(code := code.replace(**names))
    return code


def called_from(callers: Iterable[tuple[Place, dict[str, Any]]], call: PendingCall) -> PendingCall:
    """The same call, made through a frame for each caller, the innermost first."""
    for place, namespace in callers:
        call = types.FunctionType(_moved(_CALLER, place), namespace), call, {}
    return call


def traceback_entry(
    place: Place, namespace: dict[str, Any], rest: types.TracebackType | None
) -> types.TracebackType:
    # A generator's frame has no caller, and so keeps none of our frames alive.
    generator = types.FunctionType(_moved(_BYSTANDER, place), namespace)()
    next(generator)
    frame = generator.gi_frame
    return types.TracebackType(rest, frame, frame.f_lasti, place.location.lineno)


def drop_own_entries(exception: BaseException) -> None:
    """Takes our frames and the stubs off the outer end of a traceback."""
    entry = exception.__traceback__
    while entry and (
        entry.tb_frame.f_code.co_varnames == _PARAMETERS
        or str(entry.tb_frame.f_globals.get("__name__")).startswith(_OWN_PACKAGES)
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
