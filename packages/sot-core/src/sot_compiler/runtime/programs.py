"""Writes a procedure as a program, in the layout of executable.h."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sot_compiler.ir import item_bytes
from sot_compiler.ir.dtypes import TABLE
from sot_compiler.ir.symbols import Expr
from sot_compiler.runtime.executable import FORMAT
from sot_compiler.runtime.formulas import Parameter, Registers
from sot_compiler.schedule import memory
from sot_compiler.schedule.procedures import Procedure
from sot_compiler.schedule.steps import Call
from sot_compiler.views import Buffer, View

_HEADER_WORDS, _BLOCK, _MAX_RANK = 11, -1, 16
_STEP_COUNT = 6
_UNUSED, _READ, _WRITTEN = range(3)


class Operand(NamedTuple):
    dtype: str | None
    """``None`` for a block."""
    sizes: Sequence[int]
    """Registers."""
    is_used: bool


class Layout(NamedTuple):
    """What a caller has to know of a program."""

    constants: int
    registers: int
    arena: int
    inputs: int
    operands: Sequence[Operand]

    @classmethod
    def of(cls, program: bytes) -> Layout:
        words = array("q", program)
        _, _, constants, formulas, inputs, outputs, _, _, arena, _, _ = words[:_HEADER_WORDS]
        start, operands = _HEADER_WORDS + constants + 3 * formulas, []
        for _ in range(inputs + outputs):
            dtype, _, use, rank = words[start : start + 4]
            name = None if dtype == _BLOCK else list(TABLE)[dtype]
            operands.append(Operand(name, words[start + 4 : start + 4 + rank], use != _UNUSED))
            start += 4 + rank
        return cls(constants, constants + formulas, arena, inputs, operands)


def encode(
    procedure: Procedure,
    functions: Mapping[str, int],
    parameters: list[Parameter],
    conditions: Iterable[Expr],
) -> bytes:
    """``functions`` numbers the steps by their code."""
    writer = _Writer(procedure, Registers(parameters))
    for condition in conditions:
        writer.registers.require(condition)
    calls = procedure.calls
    steps = [word for call in calls for word in (functions[call.code], *writer.step(call))]
    constants, formulas = writer.registers.words()
    inputs = len(procedure.inputs) + procedure.takes_block
    header = [
        *(FORMAT, len(parameters), len(constants), len(formulas) // 3),
        *(inputs, len(writer.operands) - inputs, len(calls), procedure.commit, writer.arena),
        max((len(call.pointers) for call in calls), default=0),
        max((len(call.numbers) for call in calls), default=0),
    ]
    operands = [word for words in writer.operands.values() for word in words]
    return array("q", [*header, *constants, *formulas, *operands, *steps]).tobytes()


def without_steps(given: View, made: View, *, is_written: bool) -> bytes:
    """A program that only takes a tensor and makes one, with which a caller can test itself."""
    call = Call("", reads=[given.buffer], writes=[given.buffer] if is_written else [])
    words = array("q", encode(Procedure([given], [made], [call]), {"": 0}, [], ()))
    words[_STEP_COUNT] = 0
    return words.tobytes()


class _Writer:
    def __init__(self, procedure: Procedure, registers: Registers) -> None:
        self.registers = registers
        self._offsets: dict[Buffer, int] = {}
        self.arena = self._lay_out(memory.shared(procedure.calls))
        self._uses = {buffer: _READ for call in procedure.calls for buffer in call.reads}
        self._uses |= {buffer: _WRITTEN for call in procedure.calls for buffer in call.writes}
        views = *procedure.inputs, *procedure.outputs
        self.operands: dict[Buffer | None, list[int]] = {v.buffer: self._operand(v) for v in views}
        if procedure.saved is not None:
            size = self._lay_out(memory.side_by_side(procedure.saved))
            block: dict[Buffer | None, list[int]] = {None: [_BLOCK, 1, _READ, 1, size]}
            self.operands = (
                block | self.operands if procedure.takes_block else self.operands | block
            )
        self._bases = {buffer: place for place, buffer in enumerate(self.operands, 1)}
        for buffer in (*self._bases, *self._offsets):
            # Loops and kernels take for granted that nothing is empty.
            registers.require(buffer is None or buffer.size > 0)

    def step(self, call: Call) -> list[int]:
        integer, real = self.registers.integer, self.registers.real
        words = [integer(call.count), integer(call.cycles), len(call.pointers), len(call.numbers)]
        for buffer, offset in call.pointers:
            base = self._bases[None] if buffer.home == "saved" else self._bases.get(buffer, 0)
            start = self._offsets.get(buffer, integer(0))
            words += [base, start, integer(offset * item_bytes(buffer.dtype))]
        return words + [real(n) if is_real else integer(n) for n, is_real in call.numbers]

    def _operand(self, view: View) -> list[int]:
        if len(view.shape) > _MAX_RANK:
            raise ValueError(f"a tensor has at most {_MAX_RANK} axes")
        dtype, use = view.buffer.dtype, self._uses.get(view.buffer, _UNUSED)
        sizes = map(self.registers.integer, view.shape)
        return [list(TABLE).index(dtype), item_bytes(dtype), use, len(view.shape), *sizes]

    def _lay_out(self, slots: Mapping[Buffer, memory.Slot]) -> int:
        """Puts the slots one after another, and returns the register with the bytes of them all."""
        registers, starts, fixed = self.registers, {}, 0
        distinct = dict.fromkeys(slots.values())
        for slot in filter(lambda slot: slot.is_fixed, distinct):
            starts[slot] = registers.integer(fixed)
            fixed += memory.aligned(slot.estimate)
        end = registers.integer(fixed)
        for slot in filter(lambda slot: not slot.is_fixed, distinct):
            sizes = map(registers.integer, slot.sizes.values())
            size = functools.reduce(functools.partial(registers.apply, "max"), sizes)
            starts[slot], end = end, registers.apply("add", end, registers.apply("align", size))
        self._offsets.update((buffer, starts[slot]) for buffer, slot in slots.items())
        return end
