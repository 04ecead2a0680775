"""The schedule: a tree of commands on buffers. It holds no C, and ``printer.py`` writes it out.

A ``Loop`` or a ``KernelCall`` is a *step*. The other commands steer the steps, and act on symbols
and on memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Union

from sot_compiler.ir import Node
from sot_compiler.ir.symbols import Expr, Size, Symbol, symbols_in
from sot_compiler.kernels.record import Kernel
from sot_compiler.schedule.loops import Loop
from sot_compiler.views import Buffer, View


@dataclass(eq=False)
class KernelCall:
    kernel: Kernel
    node: Node
    inputs: list[View]
    results: list[View]
    epilogue: dict[str, View] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.kernel.op

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in (*self.inputs, *self.epilogue.values())]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.results]

    def move(self, homes: Mapping[Buffer, Buffer]) -> None:
        """Has it use other buffers in place of some."""

        def moved(view: View) -> View:
            return view._replace(buffer=homes.get(view.buffer, view.buffer))

        self.inputs, self.results = [*map(moved, self.inputs)], [*map(moved, self.results)]
        self.epilogue = {name: moved(view) for name, view in self.epilogue.items()}


@dataclass(eq=False)
class Copy:
    """All of a buffer, to the start of another. ``reuse.py`` drops it, or makes it a loop."""

    source: Buffer
    target: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.source]

    @property
    def writes(self) -> list[Buffer]:
        return [self.target]

    def move(self, homes: Mapping[Buffer, Buffer]) -> None:
        self.source, self.target = (homes.get(each, each) for each in (self.source, self.target))


class Control:
    """A command that is no step. It may fail, and no step is moved up past it."""

    @property
    def bodies(self) -> Sequence[list[Command]]:
        return ()

    @property
    def reads(self) -> list[Buffer]:
        return [b.root for body in self.bodies for command in body for b in command.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [b.root for body in self.bodies for command in body for b in command.writes]


@dataclass(eq=False)
class SetSize(Control):
    """Gives symbols their values, all at once. A view stands for the int64 that it holds."""

    symbols: Sequence[Symbol]
    values: Sequence[Size | View]

    @property
    def reads(self) -> list[Buffer]:
        return [value.buffer for value in self.values if isinstance(value, View)]


@dataclass(eq=False)
class Require(Control):
    """Fails the run unless a condition on symbols holds."""

    condition: Expr


@dataclass(eq=False)
class Allocate(Control):
    """Finds memory for a buffer that has no place in the arena."""

    buffer: Buffer
    keeps: bool = False
    """Whether that memory holds something already. Then it grows by doubling."""

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class HandOver(Control):
    """Gives each carried target its source's memory, all at once. Nothing is copied."""

    targets: Sequence[Buffer]
    sources: Sequence[Buffer]

    @property
    def reads(self) -> list[Buffer]:
        return [*self.sources]

    @property
    def writes(self) -> list[Buffer]:
        return [*self.targets]


@dataclass(eq=False)
class If(Control):
    condition: Expr
    then: list[Command]
    otherwise: list[Command]
    results: Sequence[Buffer]
    """Each branch fills them all."""

    @property
    def bodies(self) -> Sequence[list[Command]]:
        return self.then, self.otherwise


@dataclass(eq=False)
class While(Control):
    """The body ends by setting the symbols of the condition anew."""

    condition: Expr
    body: list[Command]
    results: Sequence[Buffer]
    """The states to which the body hands new memory, or the stacks of which it writes a row."""
    rounds: Size | None = None
    """If that is known before it starts. Only other loops count towards a call's limit."""

    @property
    def bodies(self) -> Sequence[list[Command]]:
        return (self.body,)


Step = Union[Loop, KernelCall]
Command = Union[Loop, KernelCall, Copy, Control]


def walk(commands: Sequence[Command]) -> Iterator[Command]:
    """Each command, followed by those in its bodies."""
    for command in commands:
        yield command
        if isinstance(command, Control):
            for body in command.bodies:
                yield from walk(body)


def steps_in(commands: Sequence[Command]) -> list[Step]:
    return [each for each in walk(commands) if isinstance(each, (Loop, KernelCall))]


def symbols_set_by(commands: Sequence[Command]) -> set[str]:
    return {s.name for each in walk(commands) if isinstance(each, SetSize) for s in each.symbols}


def with_requirements(commands: Sequence[Command], conditions: Iterable[Expr]) -> list[Command]:
    """With each condition checked as soon as the commands have given its symbols their values."""
    result = list(commands)
    for condition in conditions:
        names = {symbol.name for symbol in symbols_in(condition)}
        setters = (n for n, each in enumerate(result, 1) if names & symbols_set_by([each]))
        result.insert(max(setters, default=0), Require(condition))
    return result


def roots_of(command: Command) -> list[Buffer]:
    """The buffers whose memory it touches."""
    return list(dict.fromkeys(buffer.root for buffer in (*command.reads, *command.writes)))


def may_refuse(command: Command) -> bool:
    """Whether it can fail for another reason than that a kernel has run out of memory."""
    return isinstance(command, Control) or (isinstance(command, Loop) and command.may_fail)
