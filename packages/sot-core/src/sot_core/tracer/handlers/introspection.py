"""Functions that look at the running frames."""

from __future__ import annotations

import inspect
import pdb
import sys
import types
from typing import TYPE_CHECKING

from sot_core.bytecode import operations
from sot_core.bytecode.instructions import Op
from sot_core.errors import FallbackError
from sot_core.tracer import exceptions
from sot_core.tracer.attributes import GETTERS
from sot_core.tracer.budgets import EarlierFallback
from sot_core.tracer.containers import new_dict
from sot_core.tracer.fields import get_field
from sot_core.tracer.folding import to_real
from sot_core.tracer.frames import Author
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Constant, Object, Variable, unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


@handles(operations.current_exception, *filter(None, [getattr(sys, "exception", None)]))
def _current_exception(t: Tracer) -> Outcome:
    return exceptions.being_handled(t)


@handles(sys.exc_info)
def _exc_info(t: Tracer) -> Outcome:
    return t.inline(protocol.exception_info, exceptions.being_handled(t))


@handles(globals)
def _globals(t: Tracer) -> Outcome:
    return t.visible_frames[-1].namespace


def needs_cpython(t: Tracer, why: str) -> EarlierFallback:
    """Has CPython run all that the segment has done, for code that could tell a rebuilt object."""
    return EarlierFallback(why, t.visible_frames[0].first_step, recursive=True)


@handles(sys.getsizeof)
def _getsizeof(t: Tracer, value: Variable, /, *default: Variable) -> Outcome:
    value = t.look(value)
    if type(value) is Object and not value.source:
        raise needs_cpython(t, "it asks for the size of a new object")
    raise unsupported("sys.getsizeof")


@handles(locals)
def _locals(t: Tracer) -> Outcome:
    frame = t.visible_frames[-1]
    if frame in t.frames_with_locals:
        # Before Python 3.13, each call updates and returns the same dict.
        raise EarlierFallback("it calls locals() again", frame.first_step, recursive=True)
    t.frames_with_locals.append(frame)
    code, entries = frame.program.code, []
    for name, value in zip(frame.program.slots, frame.slots):
        if not t.is_unbound(value):
            is_cell = name in code.co_cellvars or name in code.co_freevars
            if is_cell and t.type_of(value).__name__ != "cell":
                raise FallbackError("locals() inside a comprehension needs the real frame")
            if found := get_field(t, t.look(value), "cell_contents") if is_cell else value:
                entries.append((name, found))
    return new_dict(t, entries)


@handles(eval, exec)
def _needs_the_frame(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    if len(args) > 1 and t.type_of(args[1]) is dict:
        raise unsupported("eval or exec")
    raise FallbackError("it looks at the real frame", recursive=True)


@handles(sys.settrace, sys.setprofile, sys.setrecursionlimit)
def _watches_frames(t: Tracer, /, *args: Variable) -> Outcome:
    raise FallbackError("it changes how CPython runs frames", recursive=True)


@handles(dir)
def _dir(t: Tracer, /, *args: Variable) -> Outcome:
    raise unsupported("dir") if args else FallbackError("dir() looks at the real frame")


@handles(sys._getframe, inspect.currentframe)
def _getframe(t: Tracer, depth: Variable = Constant(0), /) -> Outcome:
    if t.frames[-1].author is not Author.USER:
        # Libraries ask for their caller's module or line, which a break provides.
        raise unsupported("sys._getframe")
    applied = [each.argument for each in t.frames[-1].instructions if each.op is Op.APPLY]
    steps_out = applied.count((getattr, 1, ("f_back",)))
    raise _real_frames(t, to_real(t, depth) + steps_out)


@handles(inspect.stack, breakpoint, pdb.set_trace, pdb.Pdb.set_trace)
def _stack(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
    raise _real_frames(t, len(t.frames))


def _real_frames(t: Tracer, callers: int) -> FallbackError:
    """Gives CPython the running frame and that many callers, as far as the segment has them."""
    frames = t.visible_frames
    callees = frames[max(len(frames) - callers, 1) :]
    calls = [frame.called_at for frame in callees if frame.called_at is not None]
    if not calls:
        return FallbackError("it looks at the real frame", recursive=True)
    return EarlierFallback("a callee looks at the real frame", calls[0], recursive=True)


def _walk_traceback(t: Tracer, entry: Object) -> Outcome:
    """The frames in our tracebacks are stubs. Code that looks into them gets to raise for real."""
    frame = t.frames[-1]
    if entry.source or not frame.is_users or "tb_frame" not in frame.program.code.co_names:
        raise unsupported("walking a traceback")
    raise EarlierFallback("it looks at a traceback's frames", frame.first_step, recursive=True)


for _name in ("tb_frame", "tb_lasti", "tb_lineno", "tb_next"):
    GETTERS[vars(types.TracebackType)[_name]] = _walk_traceback
