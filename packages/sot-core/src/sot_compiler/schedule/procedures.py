"""Takes an optimised function to its calls, and to the memory that they work on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sot_compiler.codegen.writer import generate
from sot_compiler.ir import Function, Node
from sot_compiler.schedule.borrowing import borrow_cleared
from sot_compiler.schedule.fuse import fuse
from sot_compiler.schedule.layout import Schedule
from sot_compiler.schedule.steps import Call
from sot_compiler.schedule.updates import in_place
from sot_compiler.views import Buffer, View


class Procedure(NamedTuple):
    inputs: Sequence[View]
    outputs: Sequence[View]
    calls: Sequence[Call]
    saved: Sequence[Buffer] | None = None
    """What lies in the block that a forward pass leaves for its backward pass."""
    takes_block: bool = False
    contents: Mapping[Node, View] = MappingProxyType({})
    """Where nodes were put, for a profile."""

    @property
    def commit(self) -> int:
        """The first call that changes an input."""
        inputs = {view.buffer for view in self.inputs}
        places = (n for n, call in enumerate(self.calls) if not inputs.isdisjoint(call.writes))
        return next(places, len(self.calls))


def schedule(function: Function, saved: int = 0) -> tuple[Procedure, list[View]]:
    """The function's last ``saved`` outputs are left in any layout, and it says in which."""
    results = function.outputs[: len(function.outputs) - saved]
    kept = function.outputs[len(results) :]
    given = {node: _tensor(node) for node in function.inputs}
    outputs = [(node, _tensor(node)) for node in results]
    pending = {target: _dense(new, "pending") for target, new in function.updates}
    updates = [(new, pending[target]) for target, new in function.updates]
    copies = {node: _dense(node, "saved") for node in kept if node in given}
    in_memory = [*function.checks, *(node for node in kept if node not in copies)]
    scheduled = Schedule(given, [*outputs, *updates, *copies.items()], in_memory)
    views = [copies.get(node) or scheduled.in_memory(node) for node in kept]
    for view in views:
        view.buffer.home = "saved"
    targets = {view.buffer: given[target].buffer for target, view in pending.items()}
    steps = in_place(borrow_cleared(fuse(scheduled.steps), targets), targets)
    calls = [step if isinstance(step, Call) else generate(step) for step in steps]
    contents = scheduled.views | {new: given[target] for target, new in function.updates}
    results_at = [view for _, view in outputs]
    return Procedure([*given.values()], results_at, calls, contents=contents), views


def schedule_both(forward: Function, backward: Function, saved: int) -> tuple[Procedure, Procedure]:
    first, views = schedule(forward, saved)
    tensors = {node: _tensor(node) for node in backward.inputs[saved:]}
    outputs = [(node, _tensor(node)) for node in backward.outputs]
    steps = Schedule.nested(tensors | dict(zip(backward.inputs, views)), outputs)
    calls = [step if isinstance(step, Call) else generate(step) for step in steps]
    block = [b for call in (*first.calls, *calls) for b, _ in call.pointers if b.home == "saved"]
    second = Procedure([*tensors.values()], [view for _, view in outputs], calls, block, True)
    return first._replace(saved=block), second


def _tensor(node: Node) -> View:
    return _dense(node, "tensor")


def _dense(node: Node, home: str) -> View:
    return View.allocate(node.shape, node.dtype, home=home)
