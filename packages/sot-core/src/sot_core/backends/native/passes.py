"""Takes a run from primitives to the calls of its forward pass and of its backward pass."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from sot_compiler import ir
from sot_compiler.codegen.writer import generate
from sot_compiler.ir import COMPARISONS, Node, topological
from sot_compiler.passes import patterns
from sot_compiler.passes.autodiff import gradients
from sot_compiler.passes.rematerialize import choose_saved, inline_activations, read_by
from sot_compiler.passes.simplify import simplify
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
    sources = [*run.inputs.values(), *(draw.node for draw in run.draws)]
    roots = [*run.outputs.values(), *run.writes.values(), *run.fallible]
    trained = [
        node
        for value, node in run.inputs.items()
        if run.differentiable and not value.meta.stop_gradient
    ]
    patterns.recognise_attention(roots, _dependents(roots, trained).__contains__)
    derivative = _differentiate(run, sources, trained)

    nodes = simplify([*roots, *(derivative.gradients if derivative else ())])
    count = len(run.outputs) + len(run.writes)
    results, grads = nodes[:count], nodes[len(roots) :]
    checks = [node for node in topological(nodes[: len(roots)]) if node.op == "checked"]
    patterns.merge_sums([*results, *checks, *grads])
    patterns.transpose_products([*results, *checks, *grads])
    if derivative is None:
        return Plan(sources, _forward(run, sources, results, checks, [], ())[0])

    read, draws = read_by(derivative.gradients, roots), {draw.node for draw in run.draws}
    saved, direct, recomputed = choose_saved([*sources, *results, *checks], grads, read, draws)
    # The backward pass gets nodes of its own, since each pass rewrites its nodes in place.
    stand_ins = {node: ir.placeholder(node.shape, node.dtype) for node in saved}
    twins = {node: stand_ins[node] for node in stand_ins.keys() - direct}
    twins.update(zip(recomputed, simplify(recomputed, stand_ins.get)))
    grads = simplify(grads, twins.get)
    inline_activations(grads)
    forward, views = _forward(run, sources, results, checks, saved, derivative.outputs)

    places = {node: place for place, node in enumerate(sources)}
    derivative.read = [places[node] for node in direct]
    given = {node: _tensor(node) for node in (*direct, *derivative.seeds)}
    outputs = [_tensor(node) for node in grads]
    patterns.fold_epilogues(grads)
    schedule = Schedule(given | dict(zip(stand_ins.values(), views)), list(zip(grads, outputs)))
    backward = Pass([*given.values()], outputs, _calls(schedule), {view.buffer for view in outputs})
    return Plan(sources, forward, backward, derivative)


def _dependents(roots: Sequence[Node], sources: Iterable[Node]) -> set[Node]:
    """The nodes through which a gradient can flow to the sources."""
    found = set(sources)
    for node in topological(roots):
        if node.op != "detach" and node.op not in COMPARISONS and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _differentiate(run: Run, sources: Sequence[Node], trained: Sequence[Node]) -> Derivative | None:
    live = _dependents([*run.outputs.values()], trained)
    outputs = {
        place: node
        for place, (value, node) in enumerate(run.outputs.items())
        if value in run.differentiable and node in live
    }
    seeds = [ir.placeholder(node.shape, node.dtype) for node in outputs.values()]
    found = dict(zip(trained, gradients([*outputs.values()], seeds, trained, quirks.conventions())))
    grads = {p: grad for p, node in enumerate(sources) if (grad := found.get(node)) is not None}
    return Derivative([*outputs], [*grads], seeds, [*grads.values()]) if grads else None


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
    patterns.fold_epilogues([*results, *checks, *saved])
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
        write_back.copy(view, given[run.inputs[value]])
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
