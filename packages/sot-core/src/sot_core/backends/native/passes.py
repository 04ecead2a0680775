"""Takes a run from primitives to the calls of its forward pass and of its backward pass."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from sot_compiler import ir
from sot_compiler.codegen.writer import generate
from sot_compiler.ir import Node
from sot_compiler.options import Options
from sot_compiler.passes import autodiff
from sot_compiler.passes.pipeline import optimize
from sot_compiler.schedule.fuse import fuse
from sot_compiler.schedule.indexing import Buffer, View
from sot_compiler.schedule.layout import Schedule
from sot_compiler.schedule.steps import Call
from sot_core.backends.native.partition import Run
from sot_core.ops import quirks


@dataclass
class Pass:
    inputs: Sequence[View]
    outputs: Sequence[View]
    calls: Sequence[Call]
    leaves: Container[Buffer] = ()
    """The outputs whose ``stop_gradient`` is false though they have no history."""


@dataclass
class Derivative:
    """The gradients of a run. Its inputs are numbered with the draws after them."""

    outputs: list[int]
    inputs: list[int]
    """Those that get a gradient."""
    seeds: list[Node]
    gradients: list[Node]
    read: list[int] = field(default_factory=list)
    """The inputs that the backward pass reads, after the saved block and before the seeds."""


@dataclass
class Plan:
    sources: list[Node]
    forward: Pass
    backward: Pass | None = None
    derivative: Derivative | None = None


def plan(run: Run) -> Plan:
    given = {
        node: ir.placeholder(
            node.shape,
            node.dtype,
            trained=not value.meta.stop_gradient,
            learned=value.is_weight and not value.meta.stop_gradient,
        )
        for value, node in run.inputs.items()
    }
    given |= {d.node: ir.placeholder(d.node.shape, d.node.dtype, drawn=True) for d in run.draws}
    updates = tuple(
        ([*given.values()][list(run.inputs).index(value)], new) for value, new in run.writes.items()
    )
    function = ir.Function(
        tuple(given.values()), tuple(run.outputs.values()), updates, tuple(run.fallible)
    )
    function = function.with_roots(ir.substitute(function.roots, given))
    wanted = [place for place, value in enumerate(run.outputs) if value in run.differentiable]
    options = Options(quirks.conventions())
    forward, backward, gradient, count = optimize(function, wanted, options)
    sources = list(function.inputs)
    own = len(run.outputs)
    results = [*forward.outputs[:own], *(new for _, new in forward.updates)]
    first, views = _forward(
        run,
        sources,
        results,
        forward.checks,
        forward.outputs[own:],
        gradient.seeded if gradient else (),
    )
    if not (backward and gradient):
        return Plan(sources, first)
    slopes, _ = autodiff.derivative(
        function, gradient.seeded, gradient.reached, options.conventions
    )
    derivative = Derivative(
        [*gradient.seeded],
        [*gradient.reached],
        [*slopes.inputs[len(sources) :]],
        [*slopes.outputs],
        [*gradient.read],
    )
    tensors = {node: _tensor(node) for node in backward.inputs[count:]}
    outputs = [_tensor(node) for node in backward.outputs]
    schedule = Schedule(
        tensors | dict(zip(backward.inputs, views)), list(zip(backward.outputs, outputs))
    )
    second = Pass([*tensors.values()], outputs, _calls(schedule), {view.buffer for view in outputs})
    return Plan(sources, first, second, derivative)


def _forward(
    run: Run,
    sources: Sequence[Node],
    results: Sequence[Node],
    checks: Sequence[Node],
    saved: Sequence[Node],
    joined: Container[int],
) -> tuple[Pass, list[View]]:
    """The pass, and where it leaves each saved node."""
    given = {node: _tensor(node) for node in sources}
    outputs = [_tensor(node) for node in results[: len(run.outputs)]]
    updates = [View.allocate(node.shape, node.dtype) for node in results[len(run.outputs) :]]
    copies = {node: View.allocate(node.shape, node.dtype) for node in saved if node in given}
    schedule = Schedule(
        given,
        [*zip(results, (*outputs, *updates)), *copies.items()],
        [*checks, *(node for node in saved if node not in copies)],
    )
    views = [copies.get(node) or schedule.in_memory(node) for node in saved]
    for view in views:
        view.buffer.home = "saved"
    # Inputs change last of all, when nothing reads them any more and nothing can fail.
    write_back = Schedule({}, [])
    for value, view in zip(run.writes, updates):
        view.buffer.home = "pending"
        write_back.copy(view, [*given.values()][list(run.inputs).index(value)])
    leaves = {
        outputs[place].buffer
        for place, value in enumerate(run.outputs)
        if not value.meta.stop_gradient and place not in joined
    }
    return Pass([*given.values()], outputs, _calls(schedule) + _calls(write_back), leaves), views


def _tensor(node: Node) -> View:
    return View.allocate(node.shape, node.dtype, home="tensor")


def _calls(schedule: Schedule) -> list[Call]:
    return [step if isinstance(step, Call) else generate(step) for step in fuse(schedule.steps)]
