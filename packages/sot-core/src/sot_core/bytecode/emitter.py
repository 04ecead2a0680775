"""Collects the instructions that one opcode becomes, and follows their effect on the stack."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

from sot_core.bytecode.instructions import Op
from sot_core.bytecode.layout import VISIBLE, BlockEntry, Kind, Layout, OpcodeSite, count_visible

ENDS_FLOW = (Op.JUMP, Op.RETURN, Op.RAISE, Op.RERAISE, Op.UNSUPPORTED)

_PUSHES = (Op.CONST, Op.GLOBALS, Op.LOAD_LOCAL, Op.LOAD_SLOT, Op.LOAD_CELL, Op.LOAD_GLOBAL)
_POPS = (Op.STORE_LOCAL, Op.STORE_CELL, Op.BRANCH, Op.RETURN, Op.RAISE, Op.RERAISE)
_FIXED_EFFECTS = {
    **dict.fromkeys((*_PUSHES, Op.LOAD_HANDLED), 1),
    **dict.fromkeys((*_POPS, Op.STORE_HANDLED), -1),
}


def stack_effect(op: Op, argument: Any) -> int:
    """By how much an instruction grows the lowered stack."""
    if op is Op.SHUFFLE:
        return len(argument[1]) - int(argument[0])
    if op is Op.SPREAD:
        return int(argument) - 1
    if op is Op.APPLY:
        return 1 - int(argument[1])
    if op is Op.CALL:
        return -int(argument[0])
    return _FIXED_EFFECTS.get(op, 0)


class Emitter:
    """Rules that touch only ordinary values just emit. The others also ``declare`` the layout."""

    def __init__(self, code: CodeType, slots: tuple[str, ...], site: OpcodeSite) -> None:
        self.code = code
        self.slots = slots
        self.site = site
        self.blocks = site.blocks
        self.emitted: list[tuple[Op, Any]] = []
        self.successors: list[tuple[int, Layout, tuple[BlockEntry, ...]]] = []
        self._declared = site.layout
        self._growth = 0

    @property
    def argument(self) -> int:
        return self.site.opcode.argument

    @property
    def name(self) -> str:
        return self.code.co_names[self.argument]

    @property
    def layout(self) -> Layout:
        if self._growth < 0:
            return self._declared[: self._growth]
        return self._declared + (Kind.VALUE,) * self._growth

    def top(self, count: int) -> Layout:
        """The top of CPython's stack before the opcode."""
        return self.site.layout[len(self.site.layout) - count :]

    def declare(self, popped: int, *pushed: Kind) -> None:
        """States the whole effect so far on CPython's stack."""
        self._declared = self.site.layout[: len(self.site.layout) - popped] + pushed
        self._growth = 0

    def emit(self, op: Op, argument: Any = None) -> None:
        self.emitted.append((op, argument))
        self._growth += stack_effect(op, argument)

    def const(self, value: Any) -> None:
        self.emit(Op.CONST, value)

    def apply(self, function: Callable[..., Any], count: int, *constants: Any) -> None:
        self.emit(Op.APPLY, (function, count, constants))

    def perform(self, function: Callable[..., Any], count: int, *constants: Any) -> None:
        """Applies a function for its side effect."""
        self.apply(function, count, *constants)
        self.drop()

    def shuffle(self, count: int, *picks: int) -> None:
        if picks != tuple(range(count)):
            self.emit(Op.SHUFFLE, (count, picks))

    def drop(self, count: int = 1) -> None:
        self.shuffle(count)

    def swap(self) -> None:
        self.shuffle(2, 1, 0)

    def copy(self, depth: int = 1) -> None:
        self.shuffle(depth, *range(depth), 0)

    def rearrange(self, count: int, *picks: int) -> None:
        """Shuffles CPython's stack, hidden entries included."""
        kinds = self.top(count)
        visible = [count_visible(kinds[:pick]) for pick in picks if kinds[pick] in VISIBLE]
        self.shuffle(count_visible(kinds), *visible)
        self.declare(count, *(kinds[pick] for pick in picks))

    def jump(self, target: int) -> None:
        self.emit(Op.JUMP, target)
        self.flow_to(target)

    def branch(self, constant: Any, expected: bool, target: int) -> None:
        self.emit(Op.BRANCH, (constant, expected, target))
        self.flow_to(target)

    def flow_to(self, target: int) -> None:
        self.successors.append((target, self.layout, self.blocks))
