"""Takes an optimised function to its schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sot_compiler.ir import Function, Node
from sot_compiler.schedule.borrowing import borrow_cleared
from sot_compiler.schedule.fuse import fuse
from sot_compiler.schedule.layout import Schedule
from sot_compiler.schedule.memory import with_allocations
from sot_compiler.schedule.reuse import without_copies
from sot_compiler.schedule.tree import Command, Step, roots_of, steps_in, with_requirements
from sot_compiler.schedule.updates import in_place
from sot_compiler.views import Buffer, Home, View


class Procedure(NamedTuple):
    inputs: Sequence[View]
    outputs: Sequence[View]
    commands: Sequence[Command]
    saved: Sequence[Buffer] | None = None
    """What lies in the block that a forward pass leaves for its backward pass."""
    takes_block: bool = False
    contents: Mapping[Node, View] = MappingProxyType({})
    """Where nodes were put, for a profile."""

    @property
    def steps(self) -> list[Step]:
        return steps_in(self.commands)

    @property
    def commit(self) -> int:
        """The place of the first command that changes an input."""
        inputs = {view.buffer for view in self.inputs}
        places = (n for n, each in enumerate(self.commands) if not inputs.isdisjoint(each.writes))
        return next(places, len(self.commands))


def schedule(function: Function, saved: int = 0) -> tuple[Procedure, list[View]]:
    """The function's last ``saved`` outputs are left in any layout, and it says in which."""
    results = function.outputs[: len(function.outputs) - saved]
    kept = function.outputs[len(results) :]
    given = {node: _dense(node, Home.TENSOR) for node in function.inputs}
    outputs = [(node, _dense(node, Home.TENSOR)) for node in results]
    pending = {target: _dense(new, Home.PENDING) for target, new in function.updates}
    updates = [(new, pending[target]) for target, new in function.updates]
    copies = {node: _dense(node, Home.SAVED) for node in kept if node in given}
    in_memory = [*function.checks, *(node for node in kept if node not in copies)]
    scheduled = Schedule(given, [*outputs, *updates, *copies.items()], in_memory)
    views = [copies.get(node) or scheduled.in_memory(node) for node in kept]
    for view in views:
        view.buffer.home = Home.SAVED
    targets = {view.buffer: given[target].buffer for target, view in pending.items()}
    fused = fuse(with_requirements(scheduled.commands, function.assumptions))
    commands = _with_memory(in_place(borrow_cleared(fused, targets), targets))
    contents = scheduled.contents | {new: given[target] for target, new in function.updates}
    results_at = [view for _, view in outputs]
    return Procedure([*given.values()], results_at, commands, contents=contents), views


def schedule_both(forward: Function, backward: Function, saved: int) -> tuple[Procedure, Procedure]:
    first, views = schedule(forward, saved)
    tensors = {node: _dense(node, Home.TENSOR) for node in backward.inputs[saved:]}
    outputs = [(node, _dense(node, Home.TENSOR)) for node in backward.outputs]
    scheduled = Schedule(tensors | dict(zip(backward.inputs, views)), outputs)
    commands = _with_memory(fuse(scheduled.commands))
    touched = (buffer for each in (*first.commands, *commands) for buffer in roots_of(each))
    block = [buffer for buffer in touched if buffer.home is Home.SAVED]
    second = Procedure([*tensors.values()], [view for _, view in outputs], commands, block, True)
    return first._replace(saved=block), second


def _with_memory(commands: Sequence[Command]) -> list[Command]:
    return with_allocations(without_copies(commands))


def _dense(node: Node, home: Home) -> View:
    return View.allocate(node.shape, node.dtype, home=home)
