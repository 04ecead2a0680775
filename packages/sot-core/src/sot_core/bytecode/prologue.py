"""Makes a function that rebuilds a frame and goes on in the middle of its original bytecode.

Each value arrives in a free variable of its own, which the prologue empties. Free variables come
last, so the original bytecode's indices hold, and an empty one is hidden from ``locals()``.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from sot_core.bytecode.decoding import JUMP_UNIT, VERSION
from sot_core.bytecode.instructions import UNBOUND, BytecodeProgram
from sot_core.bytecode.layout import VISIBLE, BlockEntry, Kind, Layout, OpcodeSite
from sot_core.bytecode.relocation import Setup, encode, prepend
from sot_core.runtime._hook import skip_code

__all__ = ["contents_of", "rebuild_frame"]

_CELLS_ARE_LOCALS = VERSION >= (3, 11)
_THIS_OFFSET = object()
"""Stands for an offset that is known only once the code is generated."""
_EXTRA_STACK = 6
"""What reopening a handler's block pushes."""


class _Shape(NamedTuple):
    """All that the generated code depends on."""

    position: int
    bound_locals: tuple[bool, ...]
    bound_entries: tuple[bool, ...]


class _Resumption(NamedTuple):
    code: CodeType
    target: int


_cache: weakref.WeakKeyDictionary[BytecodeProgram, dict[_Shape, _Resumption]] = (
    weakref.WeakKeyDictionary()
)


def rebuild_frame(
    program: BytecodeProgram,
    namespace: dict[str, Any],
    index: int,
    slots: Sequence[Any],
    stack: Sequence[Any],
    handled: BaseException | None,
) -> Callable[[], Any]:
    """A callable that runs the frame, once, from an index in ``program.entries``."""
    code, site = program.code, program.sites[index]
    local_values, cells = _split_slots(program, slots)
    entries = _real_stack(site.layout, stack)
    shape = _Shape(index, _which_are_bound(local_values), _which_are_bound(entries))
    passed = [CellType(value) for value in (*local_values, *entries) if value is not UNBOUND]
    if handlers := sum(block.target is None for block in site.blocks):
        passed += [*map(CellType, _exception_triple(handled) * handlers), CellType()]
    known = _cache.setdefault(program, {})
    if shape not in known:
        known[shape] = _generate(code, site, shape, len(passed))
    generated, target = known[shape]

    if Kind.LASTI in site.layout:
        for cell in passed:
            if cell.cell_contents is _THIS_OFFSET:
                cell.cell_contents = target // 2
    function = FunctionType(generated, namespace, None, None, (*cells, *passed))
    # The signature stays, for debuggers and super(). The prologue overwrites these arguments.
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return functools.partial(function, *[None] * code.co_argcount, **dict.fromkeys(keywords))


def _which_are_bound(values: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([value is not UNBOUND for value in values])


def _split_slots(
    program: BytecodeProgram, slots: Sequence[Any]
) -> tuple[list[Any], list[CellType]]:
    """What the prologue stores in locals, and the cells that come as the closure."""
    code = program.code
    first_free = len(slots) - len(code.co_freevars)
    local_values, cells = list(slots[:first_free]), list(slots[first_free:])
    if not _CELLS_ARE_LOCALS:
        # A call would make new cells, so the frame's own ones become free variables too.
        own = [program.slots.index(name) for name in code.co_cellvars]
        cells[:0] = [slots[slot] for slot in own]
        local_values = [UNBOUND if i in own else slots[i] for i in range(code.co_nlocals)]
        if 0 in own and code.co_argcount and "__class__" in code.co_freevars:
            local_values[0] = contents_of(slots[0])  # super() now looks for it there.
    return local_values, [CellType() if cell is UNBOUND else cell for cell in cells]


def contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except (AttributeError, ValueError):
        return UNBOUND


def _real_stack(layout: Layout, stack: Sequence[Any]) -> list[Any]:
    """The lowered stack with its hidden entries put back. ``UNBOUND`` stands for NULL."""
    values = iter(stack)
    entries = [next(values) if kind in VISIBLE else None for kind in layout]
    for position, kind in enumerate(layout):
        above = layout[position + 1 : position + 2]
        if kind is Kind.NULL:
            entries[position] = UNBOUND
        elif kind is Kind.LASTI:
            entries[position] = _THIS_OFFSET
        elif kind is Kind.TYPE and layout[position - 1] is Kind.TYPE:
            entries[position] = entries[position - 1]
        elif kind is Kind.TYPE or (kind is Kind.SAVED_PART and above != (Kind.SAVED,)):
            entries[position] = _exception_triple(entries[position - 1])[2]
        elif kind in (Kind.TRACEBACK, Kind.SAVED_PART) and above:
            entries[position] = _exception_triple(entries[position + 1])[0]
    return entries


def _exception_triple(exception: Any) -> tuple[Any, Any, Any]:
    """In the order in which CPython pushes it before 3.11."""
    if not issubclass(type(exception), BaseException):
        return None, None, None
    return exception.__traceback__, exception, type(exception)


def _generate(code: CodeType, site: OpcodeSite, shape: _Shape, count: int) -> _Resumption:
    free = code.co_freevars if _CELLS_ARE_LOCALS else code.co_cellvars + code.co_freevars
    first = len(free) + (len(shape.bound_locals) if _CELLS_ARE_LOCALS else 0)
    takes = (
        encode("LOAD_DEREF", slot) + encode("DELETE_DEREF", slot) for slot in itertools.count(first)
    )
    stores = b"".join(_restore_locals(code, shape.bound_locals, takes))
    pushes = [next(takes) if is_bound else _push_null(code) for is_bound in shape.bound_entries]
    changes: dict[str, Any] = {}
    prologue: list[bytes | Setup]
    if _CELLS_ARE_LOCALS:
        copy = encode("COPY_FREE_VARS", len(free) + count)
        prologue = [copy, stores, *pushes, encode("RESUME")]
    else:
        prologue = [stores, *_reopen_blocks(site.blocks, pushes, takes, spare=first + count - 1)]
        changes = {
            "co_cellvars": (),
            "co_names": (*code.co_names, "__class__"),
            "co_consts": (*code.co_consts, None),
        }
    fields, target = prepend(code, prologue, site.opcode.start)
    generated = code.replace(
        co_freevars=(*free, *(f"<resumed {number}>" for number in range(count))),
        co_stacksize=code.co_stacksize + _EXTRA_STACK,
        **changes,
        **fields,
    )
    skip_code(generated)
    return _Resumption(generated, target)


def _restore_locals(
    code: CodeType, bound: Sequence[bool], takes: Iterator[bytes]
) -> Iterator[bytes]:
    starred = [code.co_flags & flag for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)]
    parameters = code.co_argcount + code.co_kwonlyargcount + sum(map(bool, starred))
    for slot, is_bound in enumerate(bound):
        if is_bound:
            yield next(takes) + encode("STORE_FAST", slot)
        elif slot < parameters:
            yield encode("DELETE_FAST", slot)


def _push_null(code: CodeType) -> bytes:
    if VERSION >= (3, 11):
        return encode("PUSH_NULL")
    # Loading `None.__class__` as a method leaves NULL below it.
    load = encode("LOAD_CONST", len(code.co_consts)) + encode("LOAD_METHOD", len(code.co_names))
    return load + encode("POP_TOP")


def _reopen_blocks(
    blocks: Sequence[BlockEntry], pushes: Sequence[bytes], takes: Iterator[bytes], spare: int
) -> Iterator[bytes | Setup]:
    """Before 3.11, a block remembers how high the stack was when it was opened."""
    height = 0
    for target, level in blocks:
        yield from pushes[height:level]
        height = level
        if target is not None:
            yield Setup(target)
            continue
        # Only catching an exception opens a handler's block. What that pushes is replaced.
        reraise = b"".join(itertools.islice(takes, 3)) + encode("RERAISE")
        yield encode("SETUP_FINALLY", len(reraise) // JUMP_UNIT) + reraise
        # The deepest entry, a traceback, may be NULL, which only a cell can take.
        store = encode("STORE_DEREF", spare)
        yield encode("POP_TOP") * 4 + encode("ROT_TWO") + store * 2 + encode("DELETE_DEREF", spare)
    yield from pushes[height:]
