"""Checks that a schedule is well formed. The tests run it on every one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from sot_compiler.ir.symbols import same, symbols_in
from sot_compiler.schedule.loops import Loop
from sot_compiler.schedule.memory import Known, when_known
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
    may_refuse,
    symbols_set_by,
)
from sot_compiler.views import Buffer, Home, View


class InvalidSchedule(Exception):
    """The scheduler has made commands that do not go together."""


def verify(procedure: Procedure) -> None:
    late = symbols_set_by(procedure.commands)
    given = {view.buffer for view in procedure.inputs}
    if procedure.takes_block:
        given.update(procedure.saved or ())
    state = _State(late, set(), given, set())
    state.follow(procedure.commands)
    for view in procedure.outputs:
        state.require_set(view.shape, "an output")
        state.require_written(view.buffer, "an output")
    if any(map(_may_fail_on_data, procedure.commands[procedure.commit :])):
        raise InvalidSchedule("a command may fail after an input has changed")


def _may_fail_on_data(command: Command) -> bool:
    return may_refuse(command) and not isinstance(command, Allocate)


class _State:
    """What has surely happened when a command is reached."""

    def __init__(
        self, late: set[str], known: set[str], written: set[Buffer], allocated: set[Buffer]
    ) -> None:
        self.late, self.known, self.written, self.allocated = late, known, written, allocated

    def follow(self, commands: Sequence[Command]) -> None:
        for command in commands:
            user = type(command).__name__
            self.require_set(tuple(_numbers(command)), user)
            if isinstance(command, If):
                then, otherwise = map(self._after, command.bodies)
                self.known |= then.known & otherwise.known
                self.written |= then.written & otherwise.written
                self.allocated |= then.allocated & otherwise.allocated
            elif isinstance(command, While):
                self._after(command.body)
                self.written.update(buffer.root for buffer in command.results)
            else:
                self._follow_one(command, user)

    def _follow_one(self, command: Command, user: str) -> None:
        if isinstance(command, Copy):
            raise InvalidSchedule("a Copy is left")
        if isinstance(command, Loop):
            _verify_loop(command)
        written = {buffer.root for buffer in command.writes}
        for buffer in command.reads:
            if not (isinstance(command, Loop) and buffer.root in written):
                self.require_written(buffer, user)
        if isinstance(command, HandOver) and any(
            each.root.home is not Home.CARRIED for each in (*command.sources, *command.targets)
        ):
            raise InvalidSchedule("memory that is not carried is handed over")
        if isinstance(command, (Allocate, HandOver)):
            self.allocated |= written
        if any(when_known(each, self.late) is Known.LATER for each in written - self.allocated):
            raise InvalidSchedule(f"a {user} writes a buffer that has no memory yet")
        if isinstance(command, SetSize):
            self.known.update(symbol.name for symbol in command.symbols)
        if not isinstance(command, Allocate):
            self.written |= written

    def _after(self, body: Sequence[Command]) -> _State:
        inner = _State(self.late, set(self.known), set(self.written), set(self.allocated))
        inner.follow(body)
        return inner

    def require_set(self, numbers: Any, user: str) -> None:
        for symbol in symbols_in(numbers):
            if symbol.name in self.late and symbol.name not in self.known:
                raise InvalidSchedule(f"{user} uses {symbol} before it is set")

    def require_written(self, buffer: Buffer, user: str) -> None:
        if buffer.root not in self.written and not same(buffer.size, 0):
            raise InvalidSchedule(f"{user} reads a buffer before it is written")


def _verify_loop(loop: Loop) -> None:
    for number, each in enumerate(loop.code):
        if any(arg >= number for arg in each.args):
            raise InvalidSchedule(f"{each.op} uses a later instruction")
        if each.index and len(each.index.strides) != len(loop.sizes):
            raise InvalidSchedule(f"{each.op} has an index over other variables")
        stored = loop.code[each.args[0]].dtype if each.is_store else each.dtype
        if each.buffer and not each.buffer.dtype == each.dtype == stored:
            raise InvalidSchedule(f"{each.op} of {stored} is on a buffer of {each.buffer.dtype}")


def _numbers(command: Command) -> Iterator[Any]:
    """All that it computes with, short of its bodies."""
    if isinstance(command, Loop):
        yield from command.sizes
        for each in command.code:
            yield each.number, each.index, each.buffer and each.buffer.start_in_root
    elif isinstance(command, KernelCall):
        views = *command.inputs, *command.results, *command.epilogue.values()
        yield from ((view[1:], view.buffer.start_in_root) for view in views)
    elif isinstance(command, SetSize):
        yield from (each.offset if isinstance(each, View) else each for each in command.values)
    elif isinstance(command, Allocate):
        yield command.buffer.size
    elif isinstance(command, (Require, If, While)):
        yield command.condition
