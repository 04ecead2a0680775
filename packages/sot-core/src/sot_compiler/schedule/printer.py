"""Writes a schedule as text. docs/architecture.md has examples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sot_compiler.ir.symbols import Size, same
from sot_compiler.schedule.loops import Instruction, Loop
from sot_compiler.schedule.procedures import Procedure
from sot_compiler.schedule.tree import (
    Allocate,
    Command,
    Copy,
    HandOver,
    If,
    KernelCall,
    Require,
    SetSize,
    While,
)
from sot_compiler.views import Buffer, Index, View


def show(procedure: Procedure) -> str:
    printer = _Printer(procedure)
    inputs, outputs = (", ".join(map(printer.typed, each)) for each in procedure[:2])
    return "\n".join([f"procedure({inputs}) -> ({outputs}):", *printer.body(procedure.commands)])


class _Printer:
    def __init__(self, procedure: Procedure) -> None:
        self._names = {view.buffer: f"x{place}" for place, view in enumerate(procedure.inputs)}
        self._names |= {view.buffer: f"y{place}" for place, view in enumerate(procedure.outputs)}
        self._operands = len(self._names)

    def body(self, commands: Sequence[Command]) -> list[str]:
        return [f"    {line}" for command in commands for line in self._lines(command)]

    def typed(self, view: View) -> str:
        return f"{self._name(view.buffer)}: {view.buffer.dtype}{list(view.shape)}"

    def _lines(self, command: Command) -> Iterator[str]:
        if isinstance(command, Loop):
            yield from self._loop(command)
        elif isinstance(command, KernelCall):
            named = (f"{name}={self._view(view)}" for name, view in command.epilogue.items())
            operands = ", ".join([*map(self._view, command.inputs), *named])
            results = ", ".join(map(self._view, command.results))
            yield f"{results} = {command.kernel.name}({operands})"
        elif isinstance(command, SetSize):
            values = (self._view(v) if isinstance(v, View) else repr(v) for v in command.values)
            yield f"set {', '.join(map(repr, command.symbols))} = {', '.join(values)}"
        elif isinstance(command, Allocate):
            verb, buffer = "grow" if command.keeps else "allocate", command.buffer
            yield f"{verb} {self._name(buffer)}: {buffer.dtype}[{buffer.size}]"
        elif isinstance(command, HandOver):
            pairs = zip(map(self._name, command.sources), map(self._name, command.targets))
            if moves := [f"{source} to {target}" for source, target in pairs if source != target]:
                yield f"hand {', '.join(moves)}"
        elif isinstance(command, Require):
            yield f"require {command.condition}"
        elif isinstance(command, Copy):
            yield f"copy {self._name(command.source)} to {self._name(command.target)}"
        elif isinstance(command, If):
            yield from (f"if {command.condition}:", *self.body(command.then))
            yield from ("else:", *self.body(command.otherwise))
        elif isinstance(command, While):
            yield from (f"while {command.condition}:", *self.body(command.body))

    def _loop(self, loop: Loop) -> Iterator[str]:
        ranges = [
            f"{'reduced ' if is_reduced else ''}i{variable} < {size}"
            for variable, (size, is_reduced) in enumerate(zip(loop.sizes, loop.reduced))
        ]
        yield f"for {', '.join(ranges)}:" if ranges else "once:"
        for number, each in enumerate(loop.code):
            yield f"    {self._instruction(number, each)}"

    def _instruction(self, number: int, each: Instruction) -> str:
        args = [f"t{arg}" for arg in each.args]
        if each.op == "constant":
            return f"t{number} = {each.number}"
        if each.index is None:
            return f"t{number} = {each.op}({', '.join(args)})"
        if each.buffer is None:
            return f"t{number} = {_position(each.index, 0, ())}"
        offsets = args[1:] if each.is_store else args
        position = _position(each.index, each.buffer.start_in_root, offsets)
        element = f"{self._name(each.buffer)}[{position}]"
        if each.op == "accumulate":
            return f"{element} = {each.combine}({element}, {args[0]})"
        return f"{element} = {args[0]}" if each.op == "store" else f"t{number} = {element}"

    def _view(self, view: View) -> str:
        start = view.offset + view.buffer.start_in_root
        name = (
            self._name(view.buffer) if same(start, 0) else f"({self._name(view.buffer)} + {start})"
        )
        return f"{name}{list(view.shape)}" + (
            "" if view.is_dense() else f" by {list(view.strides)}"
        )

    def _name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer.root, f"b{len(self._names) - self._operands}")


def _position(index: Index, start: Size, offsets: Sequence[str]) -> str:
    terms = [] if same(index.offset + start, 0) else [repr(index.offset + start)]
    for variable, stride in enumerate(index.strides):
        if not same(stride, 0):
            terms.append(f"i{variable}" if same(stride, 1) else f"{stride} * i{variable}")
    return " + ".join([*terms, *offsets]) or "0"
