"""Writes a procedure as a program, in the layout of executable.h."""

from __future__ import annotations

import enum
import functools
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sot_compiler.codegen.calls import Call
from sot_compiler.ir import item_bytes
from sot_compiler.ir.dtypes import TABLE
from sot_compiler.ir.symbols import Expr, Size, divides, surely, symbols_in
from sot_compiler.runtime.executable import FORMAT
from sot_compiler.runtime.formulas import Parameter, Registers
from sot_compiler.schedule import memory
from sot_compiler.schedule.loops import Loop, copying
from sot_compiler.schedule.procedures import Procedure
from sot_compiler.schedule.tree import (
    Allocate,
    Command,
    HandOver,
    If,
    KernelCall,
    Require,
    SetSize,
    Step,
    While,
    symbols_set_by,
    walk,
)
from sot_compiler.views import Buffer, Home, View

_BLOCK, _MAX_RANK, _FORMULA_WORDS = -1, 16, 4
_Code = enum.IntEnum("_Code", "STEP SET_SIZES ALLOCATE SWAP CHECK ROUND JUMP_UNLESS", start=0)
Use = enum.IntEnum("Use", "UNUSED READ WRITTEN LATE", start=0)


class Header(NamedTuple):
    """A ``sot_program``."""

    format: int
    parameters: int
    constants: int
    formulas: int
    inputs: int
    outputs: int
    words: int
    commit: int
    arena: int
    most_pointers: int
    most_numbers: int
    slots: int
    sets_sizes: int


class Port(NamedTuple):
    """A ``sot_operand``: one of a program's inputs or outputs."""

    dtype: str | None
    """``None`` for a block."""
    sizes: Sequence[int]
    """Registers."""
    use: Use


def read(program: bytes) -> tuple[Header, list[Port]]:
    """What a caller has to know of a program."""
    words = array("q", program)
    header = Header(*words[: len(Header._fields)])
    start, ports = len(header) + header.constants + _FORMULA_WORDS * header.formulas, []
    for _ in range(header.inputs + header.outputs):
        dtype, _, use, rank = words[start : start + 4]
        name = None if dtype == _BLOCK else list(TABLE)[dtype]
        ports.append(Port(name, words[start + 4 : start + 4 + rank], Use(use)))
        start += 4 + rank
    return header, ports


def encode(
    procedure: Procedure,
    calls: Mapping[Step, Call],
    functions: Mapping[str, int],
    parameters: list[Parameter],
    conditions: Iterable[Expr],
) -> bytes:
    """``calls`` has each step as it was rendered, and ``functions`` numbers those by their code."""
    writer = _Writer(procedure, Registers(parameters), calls, functions)
    for condition in conditions:
        writer.registers.apply("require", writer.registers.integer(condition))
    writer.write(procedure.commands[: procedure.commit])
    before_commit = len(writer.instructions)
    writer.write(procedure.commands[procedure.commit :])
    words, starts = writer.words()
    constants, formulas = writer.registers.words()
    inputs = len(procedure.inputs) + procedure.takes_block
    own = [calls[step] for step in procedure.steps]
    header = Header(
        format=FORMAT,
        parameters=len(parameters),
        constants=len(constants),
        formulas=len(formulas) // _FORMULA_WORDS,
        inputs=inputs,
        outputs=len(writer.ports) - inputs,
        words=len(words),
        commit=starts[before_commit],
        arena=writer.arena,
        most_pointers=max((len(call.pointers) for call in own), default=0),
        most_numbers=max((len(call.numbers) for call in own), default=0),
        slots=writer.slots,
        sets_sizes=bool(writer.late),
    )
    ports = [word for each in writer.ports.values() for word in each]
    return array("q", [*header, *constants, *formulas, *ports, *words]).tobytes()


def without_steps(given: View, made: View, *, is_written: bool) -> bytes:
    """A program that only takes a tensor and makes one, with which a caller can test itself."""
    given.buffer.home = made.buffer.home = Home.TENSOR
    step = copying(given.buffer, given.buffer if is_written else made.buffer)
    skipped: dict[Step, Call] = {step: Call("", work=[0])}
    return encode(Procedure([given], [made], [step]), skipped, {"": 0}, [], ())


class _Writer:
    def __init__(
        self,
        procedure: Procedure,
        registers: Registers,
        calls: Mapping[Step, Call],
        functions: Mapping[str, int],
    ) -> None:
        self.registers, self._calls, self._functions = registers, calls, functions
        self._numbers = {step: number for number, step in enumerate(procedure.steps)}
        self.instructions: list[list[int]] = []
        """Until ``words``, a jump's target is a place in this list."""
        self._depth = 0
        self.late = symbols_set_by(procedure.commands)
        for command in walk(procedure.commands):
            if isinstance(command, SetSize):
                registers.declare(command.symbols)

        commands = procedure.commands
        self._uses = {buffer.root: Use.READ for each in commands for buffer in each.reads}
        self._uses |= {buffer.root: Use.WRITTEN for each in commands for buffer in each.writes}
        views = *procedure.inputs, *procedure.outputs
        self.ports: dict[Buffer | None, list[int]] = {v.buffer: self._port(v) for v in views}
        self._starts: dict[Buffer, int] = {}
        if procedure.saved is not None:
            size = self._lay_out(memory.side_by_side(procedure.saved))
            block: dict[Buffer | None, list[int]] = {None: [_BLOCK, 1, Use.READ, 1, size]}
            self.ports = block | self.ports if procedure.takes_block else self.ports | block
        self._bases = {buffer: place for place, buffer in enumerate(self.ports, 1)}

        slots = memory.shared(commands)
        heap: dict[memory.Slot, int] = {}
        for buffer, slot in slots.items():
            if slot.known is memory.Known.LATER:
                self._bases[buffer] = heap.setdefault(slot, 1 + len(self.ports) + len(heap))
        self.slots = len(heap)
        self.arena = self._lay_out({b: slot for b, slot in slots.items() if slot not in heap})

    def words(self) -> tuple[list[int], list[int]]:
        """The instructions, and where each begins. No formula may be added afterwards."""
        for each in self.instructions:
            if each[0] == _Code.SET_SIZES:
                formulas = self.registers.computed_at(self.registers.stage(each[3]))
                each[2] = len(formulas)
                each += formulas
        starts = [0]
        for each in self.instructions:
            starts.append(starts[-1] + len(each))
        for each in self.instructions:
            if each[0] == _Code.JUMP_UNLESS:
                each[2] = starts[each[2]]
        return [word for each in self.instructions for word in each], starts

    def write(self, commands: Sequence[Command]) -> None:
        integer = self.registers.integer
        for command in commands:
            if isinstance(command, (Loop, KernelCall)):
                self._step(command)
            elif isinstance(command, SetSize):
                self._set_size(command)
            elif isinstance(command, Allocate):
                base, size = self._bases[command.buffer.root], integer(command.buffer.bytes)
                self.instructions.append([_Code.ALLOCATE, base, size, command.keeps])
            elif isinstance(command, HandOver):
                self._hand_over(command)
            elif isinstance(command, Require):
                self._require(integer(command.condition))
            elif isinstance(command, If):
                skip = self._jump_unless(command.condition)
                self._body(command.then)
                end = self._jump_unless(0)
                skip[2] = len(self.instructions)
                self._body(command.otherwise)
                end[2] = len(self.instructions)
            else:
                assert isinstance(command, While)
                head, end = len(self.instructions), self._jump_unless(command.condition)
                if command.rounds is None:
                    self.instructions.append([_Code.ROUND, 0, 0])
                self._body(command.body)
                self._jump_unless(0)[2] = head
                end[2] = len(self.instructions)

    def _body(self, commands: Sequence[Command]) -> None:
        self._depth += 1
        self.write(commands)
        self._depth -= 1

    def _jump_unless(self, condition: Size) -> list[int]:
        self.instructions.append([_Code.JUMP_UNLESS, self.registers.integer(condition), 0])
        return self.instructions[-1]

    def _require(self, register: int) -> None:
        """What is sure to be reached, and is known at the start, is checked before any work."""
        if self._depth or self.registers.stage(register):
            self.instructions.append([_Code.CHECK, register, 0])
        else:
            self.registers.apply("require", register)

    def _step(self, step: Step) -> None:
        call, registers = self._calls[step], self.registers
        integer, real = registers.integer, registers.real
        for work, size in call.needs:
            if not surely(size > 0) and not divides(size, work):
                is_working = registers.apply("min", integer(work), integer(1))
                self._require(registers.apply("le", is_working, integer(size)))
        work = functools.reduce(functools.partial(registers.apply, "max"), map(integer, call.work))
        words = [_Code.STEP, self._numbers[step], self._functions[call.code], work]
        words += [integer(call.count), integer(call.cycles), len(call.pointers), len(call.numbers)]
        for buffer, offset in call.pointers:
            words += self._address(buffer, offset)
        words += [real(n) if is_real else integer(n) for n, is_real in call.numbers]
        self.instructions.append(words)

    def _set_size(self, command: SetSize) -> None:
        integer = self.registers.integer
        words = [_Code.SET_SIZES, len(command.symbols), 0]
        for symbol, value in zip(command.symbols, command.values):
            words.append(integer(symbol))
            if isinstance(value, View):
                words += self._address(value.buffer, value.offset)
            else:
                words += [-1, integer(value), 0]
            if isinstance(value, View) and symbol.minimum > -math.inf:
                least = self.registers.apply("le", integer(int(symbol.minimum)), integer(symbol))
                self.registers.apply("require", least)
        self.instructions.append(words)

    def _hand_over(self, command: HandOver) -> None:
        sources = [self._bases[buffer.root] for buffer in command.sources]
        for place, buffer in enumerate(command.targets):
            source, target = sources[place], self._bases[buffer.root]
            if source != target:
                self.instructions.append([_Code.SWAP, source, target])
                sources = [source if each == target else each for each in sources]

    def _address(self, buffer: Buffer, offset: Size) -> list[int]:
        root, integer = buffer.root, self.registers.integer
        base = self._bases[None] if root.home is Home.SAVED else self._bases.get(root, 0)
        offset = (offset + buffer.start_in_root) * item_bytes(buffer.dtype)
        return [base, self._starts.get(root, integer(0)), integer(offset)]

    def _port(self, view: View) -> list[int]:
        if len(view.shape) > _MAX_RANK:
            raise ValueError(f"a tensor has at most {_MAX_RANK} axes")
        dtype, use = view.buffer.dtype, self._uses.get(view.buffer, Use.UNUSED)
        if any(symbol.name in self.late for symbol in symbols_in(view.shape)):
            use = Use.LATE
        else:
            for size in view.shape:
                if not surely(size >= 0):
                    self._require(self.registers.integer(size >= 0))
        sizes = map(self.registers.integer, view.shape)
        return [list(TABLE).index(dtype), item_bytes(dtype), use, len(view.shape), *sizes]

    def _lay_out(self, slots: Mapping[Buffer, memory.Slot]) -> int:
        """Puts the slots one after another, and returns the register with the bytes of them all."""
        registers, starts, fixed = self.registers, {}, 0
        distinct = dict.fromkeys(slots.values())
        for slot in distinct:
            if slot.known is memory.Known.ALWAYS:
                starts[slot] = registers.integer(fixed)
                fixed += memory.aligned(slot.estimate)
        end = registers.integer(fixed)
        for slot in distinct:
            if slot not in starts:
                sizes = map(registers.integer, slot.sizes.values())
                size = functools.reduce(functools.partial(registers.apply, "max"), sizes)
                starts[slot], end = end, registers.apply("add", end, registers.apply("align", size))
        self._starts.update((buffer, starts[slot]) for buffer, slot in slots.items())
        return end
