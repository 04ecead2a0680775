"""Moves a running frame over to another compilation of its source: on-stack replacement.

A trace function stops the frame at the start of a statement. The other code runs from there to
its end, and the first frame then returns or raises at once, past all of its own handlers.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Container
from types import CellType, CodeType, FrameType, TracebackType
from typing import Any

from sot_core.bytecode.decoding import VERSION, read_exception_table, read_opcodes
from sot_core.bytecode.instructions import UNBOUND, BytecodeProgram
from sot_core.bytecode.layout import Kind
from sot_core.bytecode.prologue import contents_of
from sot_core.bytecode.resume import resume
from sot_core.runtime._hook import frame_slots, frame_stack, reset_frame, set_traceback


def first_offset(code: CodeType, lines: Container[int]) -> int | None:
    """Where the statement on these lines begins."""
    return next((each.start for each in read_opcodes(code) if each.line in lines), None)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Like ``f_locals``, which would keep the values alive for as long as the frame."""
    cells, found = _cell_names(frame.f_code), {}
    for name, value in _slots_by_name(frame).items():
        if name in cells and type(value) is CellType:
            value = contents_of(value)
        if value is not UNBOUND:
            found[name] = value
    return found


def transfer(frame: FrameType, program: BytecodeProgram, index: int) -> None:
    """Only for the frame's trace function, at a line event. It must pass on what this raises.

    Nothing happens if the frame does not fit the program at that index.
    """
    code, stack = frame.f_code, frame_stack(frame, UNBOUND)
    if program.sites[index].layout != (Kind.VALUE,) * len(stack):
        return
    old, old_cells, cells = _slots_by_name(frame), _cell_names(code), _cell_names(program.code)
    slots = [old.get(name, UNBOUND) for name in program.slots]
    for slot, name in enumerate(program.slots):
        if name in cells and name not in old_cells:
            slots[slot] = CellType() if slots[slot] is UNBOUND else CellType(slots[slot])
    del old
    here = frame.f_lasti
    try:
        _reset(frame, here)
        result = sys.call_tracing(_go_on, (program, frame.f_globals, index, slots, stack, None))
        _make_return(frame, result)
    except BaseException as error:
        if not _make_reraise(frame, here, error):
            raise


def _go_on(*arguments: Any) -> Any:
    sys.settrace(None)  # From 3.11, only this has CPython call a profiler again.
    return resume(*arguments)


def drop_own_frames(error: BaseException, *, always: bool = False) -> TracebackType | None:
    """Takes this package's entries out of the traceback, and gives what is left.

    Unless told ``always``, they stay if the error comes from this package.
    """
    entry, kept = error.__traceback__, []
    while entry:
        module, file = entry.tb_frame.f_globals.get("__name__"), entry.tb_frame.f_code.co_filename
        if not (str(module).startswith("sot_core.") or file.startswith("<sot ")):
            kept.append(entry)
        elif entry.tb_next is None and isinstance(error, Exception) and not always:
            return error.__traceback__
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    set_traceback(error, entry)
    return entry


def _cell_names(code: CodeType) -> tuple[str, ...]:
    return code.co_cellvars + code.co_freevars


def _slots_by_name(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    own = code.co_cellvars
    if VERSION >= (3, 11):
        own = tuple(name for name in own if name not in code.co_varnames)
    return dict(zip(code.co_varnames + own + code.co_freevars, frame_slots(frame, UNBOUND)))


def _reset(frame: FrameType, offset: int, *stack: Any) -> None:
    reset_frame(frame, offset, stack)
    # After a trace function, CPython copies this snapshot back into the frame's cells.
    frame.f_locals  # noqa: B018


def _make_return(frame: FrameType, result: Any) -> None:
    code = frame.f_code
    for each in read_opcodes(code):
        if each.name == "RETURN_VALUE":
            return _reset(frame, each.start, result)
    for each in read_opcodes(code):
        if each.name == "RETURN_CONST" and repr(code.co_consts[each.argument]) == repr(result):
            return _reset(frame, each.start)
    raise AssertionError(f"{code!r} cannot return {result!r}")


def _make_reraise(frame: FrameType, here: int, error: BaseException) -> bool:
    """``False`` if the frame has no handler in the way, so that the error can simply be raised."""
    code, first = frame.f_code, drop_own_frames(error)
    guarded = {at for row in read_exception_table(code) for at in range(row.start, row.end)}
    if here in guarded:
        last = next(o for o in read_opcodes(code) if o.name == "RERAISE" and o.start not in guarded)
        _reset(frame, last.start, *[here // 2] * last.argument, error)
        return True
    # CPython will add an entry for this frame, so that takes the place of the other code's.
    if first and first.tb_frame.f_code.co_name == code.co_name:
        set_traceback(error, first.tb_next)
        here = _same_place(first, code) or here
    _reset(frame, here)
    return False


def _same_place(entry: TracebackType, code: CodeType) -> int | None:
    on_line = [each for each in read_opcodes(code) if each.line == entry.tb_lineno]
    if VERSION >= (3, 11) and entry.tb_lasti >= 0:
        others: Any = entry.tb_frame.f_code
        span = next(itertools.islice(others.co_positions(), entry.tb_lasti // 2, None))
        spans = list(code.co_positions())  # type: ignore[attr-defined,unused-ignore]
        on_line.sort(key=lambda each: spans[each.offset // 2] != span)
    return on_line[0].offset if on_line else None
