"""Turns a code object into a ``BytecodeProgram``, following its control flow from the first opcode.

The lowered stack is CPython's without the hidden entries of ``layout.Kind``. Only instructions
that can raise carry a handler. No handler turns a generator's ``StopIteration`` into a
``RuntimeError``: on every version, that is left to whoever runs the generator.
"""

from __future__ import annotations

from types import CodeType
from typing import Any, NamedTuple, Union

from sot_core.bytecode import opcodes
from sot_core.bytecode.decoding import VERSION, Opcode, Protection, decode, read_exception_table
from sot_core.bytecode.emitter import ENDS_FLOW, Emitter
from sot_core.bytecode.instructions import BytecodeProgram, Handler, Instruction, Op
from sot_core.bytecode.layout import BlockEntry, Kind, Layout, OpcodeSite, count_visible

__all__ = ["lower"]

_CAN_RAISE = frozenset(
    {Op.LOAD_LOCAL, Op.LOAD_CELL, Op.LOAD_GLOBAL, Op.APPLY, Op.CALL}
    | {Op.YIELD, Op.DELEGATE, Op.RAISE, Op.RERAISE, Op.UNSUPPORTED}
)
# Before these, CPython's frame is in a passing state that a prologue cannot rebuild.
_NO_ENTRY = frozenset({"MAKE_CELL", "POP_EXCEPT", "RERAISE"})
_STOP_ITERATION_ERROR = ("CALL_INTRINSIC_1", 3)
_HANDLER_ENTRIES = (
    *(Kind.SAVED_PART, Kind.SAVED, Kind.SAVED_PART),
    *(Kind.TRACEBACK, Kind.VALUE, Kind.TYPE),
)

# An opcode's start; or, before 3.11, the block stack whose landing pad is meant.
_Label = Union[int, tuple[BlockEntry, ...]]


class _Group(NamedTuple):
    """The instructions of one opcode or landing pad. Targets are still labels."""

    site: OpcodeSite
    emitted: list[tuple[Op, Any]]
    handler: _Label | None
    is_entry: bool


def lower(code: CodeType) -> BytecodeProgram:
    return _Lowering(code).run()


class _Lowering:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        self.slots = code.co_varnames + cells + code.co_freevars
        self.opcodes = decode(code)
        self.protections: dict[int, Protection] = {
            offset: row
            for row in read_exception_table(code)
            if self.opcodes[row.target][:2] != _STOP_ITERATION_ERROR
            for offset in range(row.start, row.end, 2)
        }
        self.groups: dict[int, _Group] = {}
        self.pads: dict[tuple[BlockEntry, ...], _Group] = {}
        self.pending: list[tuple[int, Layout, tuple[BlockEntry, ...]]] = [(0, (), ())]

    def run(self) -> BytecodeProgram:
        while self.pending:
            start, layout, blocks = self.pending.pop()
            if start not in self.groups:
                self.groups[start] = self._lower(self.opcodes[start], layout, blocks)
            elif self.groups[start].site[1:3] != (layout, blocks):
                raise ValueError(f"{self.code!r} reaches offset {start} with two different stacks")
        return self._link([(-1, self._prelude()), *sorted(self.groups.items()), *self.pads.items()])

    def _prelude(self) -> _Group:
        """Before 3.11, the call itself makes the cells."""
        names = self.code.co_cellvars if VERSION < (3, 11) else ()
        emitted = [(Op.MAKE_CELL, self.slots.index(name)) for name in names]
        return _Group(self.groups[0].site, emitted, None, is_entry=False)

    def _lower(self, opcode: Opcode, layout: Layout, blocks: tuple[BlockEntry, ...]) -> _Group:
        site = OpcodeSite(opcode, layout, blocks, self.protections.get(opcode.offset))
        emitter = Emitter(self.code, self.slots, site)
        opcodes.RULES.get(opcode.name, opcodes.unsupported)(emitter)
        if not emitter.emitted or emitter.emitted[-1][0] not in ENDS_FLOW:
            emitter.flow_to(opcode.end)
        self.pending += emitter.successors
        can_raise = any(op in _CAN_RAISE for op, _ in emitter.emitted)
        handler = self._reach_handler(site) if can_raise else None
        return _Group(site, emitter.emitted, handler, opcode.name not in _NO_ENTRY)

    def _reach_handler(self, site: OpcodeSite) -> _Label | None:
        if site.protection:
            pushed = (Kind.LASTI, Kind.VALUE) if site.protection.lasti else (Kind.VALUE,)
            self.pending.append((site.protection.target, site.kept + pushed, ()))
            return site.protection.target
        if site.blocks and site.blocks not in self.pads:
            self.pads[site.blocks] = self._landing_pad(site)
        return site.blocks or None

    def _landing_pad(self, raising: OpcodeSite) -> _Group:
        """Does what CPython before 3.11 does when an exception pops the innermost block."""
        target, level = raising.blocks[-1]
        site = OpcodeSite(raising.opcode, (*raising.kept, Kind.VALUE), raising.blocks[:-1], None)
        emitter = Emitter(self.code, self.slots, site)
        if target is None:
            emitter.swap()
            emitter.emit(Op.STORE_HANDLED)
            emitter.emit(Op.RERAISE)
            return _Group(site, emitter.emitted, self._reach_handler(site), is_entry=False)
        opcodes.begin_handler(emitter)
        emitter.declare(1, *_HANDLER_ENTRIES)
        emitter.blocks += (BlockEntry(None, level),)
        emitter.jump(target)
        self.pending += emitter.successors
        return _Group(site, emitter.emitted, None, is_entry=False)

    def _link(self, groups: list[tuple[_Label, _Group]]) -> BytecodeProgram:
        indices: dict[_Label, int] = {}
        sites: list[OpcodeSite] = []
        for label, group in groups:
            indices[label] = len(sites)
            sites += [group.site] * len(group.emitted)
        instructions = []
        for _, (site, emitted, label_of_handler, _) in groups:
            handler = None
            if label_of_handler is not None:
                handler = Handler(indices[label_of_handler], count_visible(site.kept))
            for op, argument in emitted:
                if op is Op.JUMP:
                    argument = indices[argument]
                elif op is Op.BRANCH:
                    argument = (*argument[:2], indices[argument[2]])
                own = handler if op in _CAN_RAISE else None
                instructions.append(
                    Instruction(op, argument, site.opcode.line, own, site.opcode.offset)
                )
        entries = frozenset(
            indices[label] for label, group in groups if group.is_entry and group.emitted
        )
        return BytecodeProgram(self.code, self.slots, tuple(instructions), tuple(sites), entries)
