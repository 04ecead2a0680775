"""Cuts a graph into runs, which are pure and compiled, and the statements replayed between them.

A run returns fresh tensors, and has one autograd node. So it ends wherever the program could
tell: before a write that another tensor would see, and where gradients can part ways.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field

from sot_compiler import ir
from sot_compiler.ir import Node, same_elements
from sot_compiler.ir.symbols import estimate, same
from sot_core.backends.native.uses import Uses
from sot_core.ops import Draw, Lowered, Unlowerable, lower
from sot_core.sir.graph import Graph, Statement, Value, leaves, made_dense

_MOST_WEIGHTS = 1 << 21


@dataclass(eq=False)
class Run:
    statements: list[Statement] = field(default_factory=list)
    inputs: dict[Value, Node] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)
    outputs: dict[Value, Node] = field(default_factory=dict)
    aliases: list[tuple[Value, Value]] = field(default_factory=list)
    """An output, and another name of the same tensor object."""
    writes: dict[Value, Node] = field(default_factory=dict)
    """New contents for inputs, such as a batch norm's statistics."""
    fallible: list[Node] = field(default_factory=list)
    """Work that may raise, and so is done even if nothing uses it."""
    differentiable: list[Value] = field(default_factory=list)
    """The outputs to which a gradient can come."""


def partition(
    graph: Graph, *, with_gradients: bool = True
) -> tuple[list[Run | Statement], Mapping[Statement, str]]:
    """The pieces in their order, and the reason for each statement that is replayed."""
    cutter = _Cutter(graph, with_gradients)
    for place, statement in enumerate(graph.statements):
        cutter.take(statement, place)
    cutter.close(len(graph.statements))
    return cutter.pieces, cutter.reasons


class _Cutter:
    def __init__(self, graph: Graph, with_gradients: bool) -> None:
        self.uses, self.with_gradients = Uses(graph), with_gradients
        self.made_dense = made_dense(graph)
        self.pieces: list[Run | Statement] = []
        self.reasons: dict[Statement, str] = {}
        self._open()

    def _open(self) -> None:
        self.run = Run()
        self.sinks = 0
        self.weights = 0
        """How many elements the run's trained weights have."""
        self.nodes: dict[Value, Node] = {}
        """The contents of each tensor object that the run has met."""
        self.defined: dict[Value, Statement] = {}
        self.sharers: dict[Value, list[Value]] = collections.defaultdict(list)
        self.views: set[Value] = set()

    def take(self, statement: Statement, place: int) -> None:
        sinks = self.uses.sinks[statement]
        if sinks and (self.sinks not in (0, sinks) or self._has_enough_weights(statement, place)):
            self.close(place)
        nodes = {value: self._node(value) for value in statement.inputs}
        try:
            self._require_plain(statement)
            self._require_steady_sources(statement, place)
            lowered = lower(statement, nodes)
            self._require_unseen_changes(statement, lowered, place)
        except Unlowerable as reason:
            self.reasons[statement] = str(reason)
            if not self._may_overtake(statement):
                self.close(place)
            self.pieces.append(statement)
        else:
            self.sinks = sinks or self.sinks
            self._add(statement, nodes, lowered)

    def _has_enough_weights(self, statement: Statement, place: int) -> bool:
        """Whether to end the run before another layer, where that costs next to nothing.

        A run's gradients all exist at once, and only then are added to those that the weights have.
        """
        is_layer = any(
            _is_trained(value) and len(value.meta.shape) > 1 and self.uses.first[value] == place
            for value in statement.inputs
        )
        if not is_layer or self.weights < _MOST_WEIGHTS:
            return False
        live = [value for value in self.defined if self.uses.last[value] >= place]
        return self.weights >= 16 * sum(estimate(value.meta.shape) for value in live)

    def _node(self, value: Value) -> Node:
        node = self.nodes.get(self.uses.tensor(value))
        return ir.placeholder(value.meta.shape, value.meta.dtype) if node is None else node

    def _require_plain(self, statement: Statement) -> None:
        inputs, outputs = statement.inputs, statement.outputs
        used = [value for value in outputs if self.uses.last[value] >= 0] or outputs
        if any(same(size, 0) for value in (*inputs, *used) for size in value.meta.shape):
            raise Unlowerable("it has an empty tensor")
        if not all(value.meta.stop_gradient for value in outputs):
            if all(value.meta.stop_gradient for value in inputs):
                raise Unlowerable("it makes a leaf that needs a gradient")
            reached = [value for value in outputs if self.uses.sinks_of([value])]
            if any(value.meta.dtype not in ir.FLOATS for value in reached):
                raise Unlowerable("its gradient is not a float")
            if not self.with_gradients:
                raise Unlowerable("compiled code cannot join this Paddle's autograd")

    def _require_steady_sources(self, statement: Statement, place: int) -> None:
        """For the backward pass, eager may save a copy of what a run reads where it is."""
        sources = {value.storage for value in statement.inputs if value not in statement.mutates}
        is_changed = any(
            self.uses.last_write[source] > place for source in sources if source not in self.defined
        )
        if is_changed and self.uses.sinks[statement]:
            raise Unlowerable("it reads a tensor that is changed later")

    def _require_unseen_changes(self, statement: Statement, lowered: Lowered, place: int) -> None:
        uses = self.uses
        if not self.defined.keys() >= self.made_dense.get(statement, set()):
            raise Unlowerable("it may give new storage to a tensor that compiled code did not make")
        for target in {*lowered.writes, *(old for old, _ in statement.updates)}:
            others = [
                v for v in self.sharers[target.storage] if uses.tensor(v) is not uses.tensor(target)
            ]
            if target.storage in self.defined:
                if any(uses.last[other] >= place for other in others):
                    raise Unlowerable("it changes a tensor that shares its storage with another")
                continue
            # Only a write that eager, too, makes without a new version can be done at the end.
            is_named = target in leaves((statement.args[:1], statement.kwargs.get("out")))
            is_plain = (
                target.meta.stop_gradient and not statement.updates and target not in self.defined
            )
            if others or is_named or not is_plain:
                raise Unlowerable("it changes a tensor that compiled code did not make")

    def _may_overtake(self, statement: Statement) -> bool:
        """Whether a replayed statement can go before the open run, and so leave it whole."""
        if statement.mutates or statement.is_opaque or statement.is_random or self.run.writes:
            return False
        return not any(value in self.defined for value in statement.inputs)

    def _add(self, statement: Statement, nodes: Mapping[Value, Node], lowered: Lowered) -> None:
        run, tensor = self.run, self.uses.tensor
        for value, node in nodes.items():
            if value not in self.defined and value not in run.inputs:
                # Under a second name, one tensor is two inputs, of which just one is read.
                is_first = self.nodes.setdefault(tensor(value), node) is node
                is_new = is_first and node not in run.inputs.values()
                run.inputs[value] = node if is_new else ir.placeholder(node.shape, node.dtype)
                self.sharers[value.storage].append(value)
                self.weights += _is_trained(value) * estimate(value.meta.shape)
        run.statements.append(statement)
        run.draws += lowered.draws
        if statement.is_fallible:
            run.fallible += [*lowered.results.values(), *lowered.writes.values()]
        for value, node in (*lowered.writes.items(), *lowered.results.items()):
            # A copy stays one, since the backward pass may need it after the original has changed.
            is_input = self.uses.has_gradients and same_elements(node).op == "input"
            is_copy = is_input and (value.base is None or value in lowered.writes)
            self.nodes[tensor(value)] = ir.copy(node) if is_copy else node
        for value in statement.outputs:
            self.defined[value] = statement
            self.sharers[value.storage].append(value)
            if value.base is not None and tensor(value) is value:
                self.views.add(value)
        for target in (*lowered.writes, *(old for old, _ in statement.updates)):
            if target.storage in self.defined:
                self.views.discard(tensor(target))  # What it was a view of is dead.
            else:
                run.writes[target] = lowered.writes[target]

    def close(self, place: int) -> None:
        """Ends the run before that statement."""
        run, uses = self.run, self.uses
        needed = {value for value in self.defined if uses.last[value] >= place}
        shared = self._shared_storage(needed)
        remade: list[Statement] = []
        for statement in reversed(run.statements):
            wanted = needed & {*statement.outputs, *self.made_dense.get(statement, ())}
            if any(self._needs_replay(value, shared) for value in wanted):
                remade.insert(0, statement)
                needed.difference_update(statement.outputs)
                needed.update(self.defined.keys() & statement.inputs)
        first_names: dict[Value, Value] = {}
        for value in reversed([value for value in self.defined if value in needed]):
            first = first_names.setdefault(uses.tensor(value), value)
            if first is value:
                run.outputs[value] = self.nodes[uses.tensor(value)]
            else:
                run.aliases.append((first, value))
        run.differentiable = [value for value in run.outputs if uses.sinks_of([value])]
        if run.outputs or run.writes or run.fallible or run.draws:
            self.pieces.append(run)
        self.pieces += remade
        self.reasons.update(dict.fromkeys(remade, "its result shares storage with its argument"))
        self._open()

    def _needs_replay(self, value: Value, shared: set[Value]) -> bool:
        """Whether a value that outlives the run has to be made from its source by eager's call."""
        return value.storage not in self.defined or (
            value in self.views and value.storage in shared
        )

    def _shared_storage(self, needed: set[Value]) -> set[Value]:
        """The run's own storage, for whose views a dense copy cannot stand in."""
        tensors: dict[Value, set[Value]] = collections.defaultdict(set)
        for value in needed:
            tensors[value.storage].add(self.uses.tensor(value))
        return {
            storage
            for storage, (first, *others) in tensors.items()
            if storage in self.defined and storage in self.uses.exposed
            if others or _flat(self.nodes[first]) is not _flat(self.nodes[storage])
        }


def _is_trained(value: Value) -> bool:
    return value.is_weight and not value.meta.stop_gradient


def _flat(node: Node) -> Node:
    while node.op in ("reshape", "detach"):
        node = node.inputs[0]
    return node
