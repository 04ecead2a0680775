"""The instruction set that every supported Python is lowered to.

It is a stack machine. Only ``APPLY`` and ``CALL`` can run foreign code, and both push exactly
one result, so a graph break is always "call this for real, then go on at the next instruction".
"""

from __future__ import annotations

import enum
import itertools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from sot_core.bytecode.layout import OpcodeSite

T = TypeVar("T")


class Marker(enum.Enum):
    """Stands in a slot that holds no Python value."""

    UNBOUND = "a local without a value, or CPython's NULL on the stack"
    EXHAUSTED = "what an iterator gives after its last item"


UNBOUND = Marker.UNBOUND
EXHAUSTED = Marker.EXHAUSTED


class Op(enum.Enum):
    """Each value says what the argument is, and what happens to the stack."""

    # An enum hashes its name in Python, and the tracer looks an operation up at each step.
    __hash__ = object.__hash__

    CONST = "value: pushes it"
    GLOBALS = "pushes the frame's globals"
    LOAD_LOCAL = "slot: pushes it; UnboundLocalError if it is UNBOUND"
    LOAD_SLOT = "slot: pushes it as it is, be it UNBOUND or a cell"
    STORE_LOCAL = "slot: pops into it; the value may be UNBOUND"
    MAKE_CELL = "slot: wraps its value in a new cell"
    LOAD_CELL = "slot: pushes its cell's contents; NameError or UnboundLocalError if empty"
    STORE_CELL = "slot: pops into its cell; UNBOUND empties the cell"
    LOAD_GLOBAL = "name: pushes the global or builtin"
    SHUFFLE = "(count, picks): pops count values, and pushes popped[i] for i in picks; 0 is deepest"
    SPREAD = "count: pops a tuple of that length, and pushes its items, the last one first"
    APPLY = "(function, count, constants): pops operands; pushes function(*operands, *constants)"
    CALL = "(count, keywords): pops a callable and count arguments, the last ones by keyword"
    JUMP = "target"
    BRANCH = "(constant, expected, target): pops; jumps if (value is constant) == expected"
    RETURN = "pops the result"
    YIELD = "pops a value and suspends; pushes the value that is sent"
    DELEGATE = "pops an iterator and runs all of `yield from` on it; pushes the result"
    RAISE = "pops an exception instance and raises it, setting its __context__"
    RERAISE = "pops an exception instance and raises it as it is"
    LOAD_HANDLED = "pushes the exception that this frame's own handler is handling, or None"
    STORE_HANDLED = "pops the exception that this frame is now handling, or None"
    UNSUPPORTED = "opcode name: only CPython can go on from here"


def pop_many(stack: list[T], count: int) -> list[T]:
    """The deepest comes first."""
    start = len(stack) - count
    popped = stack[start:]
    del stack[start:]
    return popped


class Handler(NamedTuple):
    """On an exception: cut the stack to ``depth``, push the exception, and go to ``target``."""

    target: int
    depth: int


class Instruction(NamedTuple):
    op: Op
    argument: Any
    line: int
    handler: Handler | None
    offset: int
    """Where CPython's own instruction lies in ``co_code``."""


@dataclass(frozen=True, eq=False)
class BytecodeProgram:
    """A lowered code object. It starts at index 0; targets are indices into ``instructions``.

    The slots are ``co_varnames``, then the other ``co_cellvars``, then ``co_freevars``. A caller
    fills in the parameters and the closure's cells, and leaves the rest ``UNBOUND``.
    """

    code: CodeType
    slots: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    sites: tuple[OpcodeSite, ...] = field(repr=False)
    """For each instruction, CPython's frame before the opcode that it came from."""
    entries: frozenset[int] = field(repr=False)
    """The indices at which CPython can take over at once."""

    def span(self, index: int) -> tuple[int, int, int, int]:
        """An instruction's first and last line, and its columns; -1 where they are unknown."""
        instruction = self.instructions[max(index, 0)]
        positions: Any = getattr(self.code, "co_positions", tuple)()
        found = next(itertools.islice(positions, instruction.offset // 2, None), (None,))
        line = instruction.line or self.code.co_firstlineno
        return (line, line, -1, -1) if None in found or found[0] != line else found  # type: ignore[return-value]
