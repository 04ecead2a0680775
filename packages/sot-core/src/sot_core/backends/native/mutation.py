"""Removes mutation from a run, by following what each tensor object holds.

    t0 = x * 2                v0 = mul(x, 2)
    t0.add_(y)          ->    v1 = add(v0, y)      t0 holds v1 from here on
    t1 = t0.exp()             v2 = exp(v1)

That is exact only while no other tensor could see the write. Such a statement is refused here,
and Paddle replays it.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from sot_compiler import ir
from sot_compiler.ir import Node, require, same_elements
from sot_core.backends.native import traces
from sot_core.backends.native.uses import Uses
from sot_core.ops import Lowered, training
from sot_core.sir import tapes
from sot_core.sir.graph import Statement, Value, leaves


class RunTensors:
    """The tensors that one run has met, from its first statement to its latest."""

    def __init__(self, uses: Uses) -> None:
        self._uses, self._tensor = uses, uses.tensor
        self.inputs: dict[Value, Node] = {}
        self.writes: dict[Value, Node] = {}
        """New contents for inputs."""
        self.defined: dict[Value, Statement] = {}
        self._nodes: dict[Value, Node] = {}
        self._input_nodes: set[Node] = set()
        self._probes: dict[Value, Node] = {}
        self._sharers: dict[Value, list[Value]] = collections.defaultdict(list)
        self._views: set[Value] = set()
        self._versioned: dict[Value, None] = {}
        """The inputs whose writes eager counts."""

    def node(self, value: Value) -> Node:
        node = self._nodes.get(self._tensor(value))
        return ir.placeholder(value.meta.shape, value.meta.dtype) if node is None else node

    def probes(self, values: Sequence[Value]) -> dict[Value, Node]:
        """The nodes at which a statement that takes gradients finds those of these values."""
        watched = (value for value in values if self._tensor(value) in self._probes)
        return {value: self._probes[self._tensor(value)] for value in watched}

    def updates_an_input(self, statement: Statement) -> bool:
        is_update = training.is_update(statement) or self.is_unrecorded_write(statement)
        return is_update and any(value.storage not in self.defined for value in statement.mutates)

    def is_unrecorded_write(self, statement: Statement) -> bool:
        """Such as clipping a gradient in place, or an update that the user has written out."""
        is_whole = statement.facts.writes_first and not statement.name.endswith("__setitem__")
        if not (self._uses.trains and is_whole) or statement.grad_enabled or statement.updates:
            return False
        if training.is_update(statement):
            return False
        # A tensor with a history would keep it for its new contents.
        return all(value.meta.stop_gradient or self._is_leaf(value) for value in statement.mutates)

    def _is_leaf(self, value: Value) -> bool:
        """Or an input, whose history is as Paddle has it."""
        first = self._tensor(value)
        return first not in self.defined or self.defined[first].name == tapes.BACKWARD

    def require_steady_sources(self, statement: Statement) -> None:
        """For the backward pass, eager may save a copy of what a run reads where it is."""
        if not self._uses.sinks[statement]:
            return
        sources = {value.storage for value in statement.inputs if value not in statement.mutates}
        for source in sources - self.defined.keys():
            is_changed = self._uses.is_changed_too_soon(source, statement)
            require(not is_changed, "it reads a tensor that is changed later")

    def require_unseen_changes(self, statement: Statement, lowered: Lowered, place: int) -> None:
        uses, tensor = self._uses, self._tensor
        require(
            self.defined.keys() >= uses.aliases.made_dense.get(statement, set()),
            "it may give new storage to a tensor that compiled code did not make",
        )
        for target in _targets(statement, lowered):
            others = [v for v in self._sharers[target.storage] if tensor(v) is not tensor(target)]
            is_seen = any(uses.last[other] >= place for other in others)
            require(not is_seen, "it changes a tensor that shares its storage with another")
            if target.storage in self.defined:
                continue
            if self.updates_an_input(statement) and tensor(target) is target.storage:
                continue
            # Only a write that eager, too, makes without a new version can be done at the end.
            is_named = target in leaves((statement.args[:1], statement.kwargs.get("out")))
            is_plain = (
                target.meta.stop_gradient and not statement.updates and target not in self.defined
            )
            can_wait = is_plain and not (others or is_named)
            require(can_wait, "it changes a tensor that compiled code did not make")

    def record(self, statement: Statement, nodes: Mapping[Value, Node], lowered: Lowered) -> None:
        """``nodes`` are what the statement was lowered on."""
        uses, tensor = self._uses, self._tensor
        for value, node in nodes.items():
            if value not in self.defined and value not in self.inputs:
                self._add_input(value, node)
        for value, node in (*lowered.writes.items(), *lowered.results.items()):
            # A copy stays one, since the backward pass may need it after the original has changed.
            is_input = uses.has_gradients and same_elements(node).op == "input"
            if is_input and (value.base is None or value in lowered.writes):
                node = ir.copy(node)
            if tensor(value) in uses.targets and tapes.is_recorded(statement):
                node, self._probes[tensor(value)] = training.watched(node)
            self._nodes[tensor(value)] = node
        for value in statement.outputs:
            self.defined[value] = statement
            self._sharers[value.storage].append(value)
            if value.base is not None and tensor(value) is value:
                self._views.add(value)
        for target in _targets(statement, lowered):
            if target.storage in self.defined:
                self._views.discard(tensor(target))  # What it was a view of is dead.
                continue
            self.writes[target.storage] = lowered.writes[target]
            if self.is_unrecorded_write(statement):
                self._versioned[target.storage] = None
        if tapes.frees_its_tape(statement):
            freed = uses.tapes[statement].statements
            for value in {tensor(value) for each in freed for value in each.outputs}:
                self._nodes[value] = ir.detach(self._nodes[value])

    def _add_input(self, value: Value, node: Node) -> None:
        # Under a second name, one tensor is two inputs, of which just one is read.
        is_first = self._nodes.setdefault(self._tensor(value), node) is node
        is_new = is_first and node not in self._input_nodes
        self.inputs[value] = node if is_new else ir.placeholder(node.shape, node.dtype)
        self._input_nodes.add(self.inputs[value])
        self._sharers[value.storage].append(value)

    def survivors(
        self, statements: Sequence[Statement], place: int
    ) -> tuple[list[Value], list[Statement]]:
        """What the run has to return if it ends before that place, and what Paddle then replays.

        A run returns fresh tensors. So a view that has to share its storage is made again by
        eager's call, from a source that the run returns instead.
        """
        needed = {value for value in self.defined if self._uses.last[value] >= place}
        shared, made_dense = self._shared_storage(needed), self._uses.aliases.made_dense
        remade: list[Statement] = []
        for statement in reversed(statements):
            wanted = needed & {*statement.outputs, *made_dense.get(statement, ())}
            if any(self._needs_replay(value, shared) for value in wanted):
                remade.insert(0, statement)
                needed.difference_update(statement.outputs)
                needed.update(self.defined.keys() & statement.inputs)
        return [value for value in self.defined if value in needed], remade

    def _needs_replay(self, value: Value, shared: set[Value]) -> bool:
        if value.storage not in self.defined:
            return True
        return value in self._views and value.storage in shared

    def _shared_storage(self, needed: set[Value]) -> set[Value]:
        """The run's own storage, for whose views a dense copy cannot stand in."""
        tensors: dict[Value, set[Value]] = collections.defaultdict(set)
        for value in needed:
            tensors[value.storage].add(self._tensor(value))
        return {
            storage
            for storage, (first, *others) in tensors.items()
            if storage in self.defined and storage in self._uses.exposed
            if others or _flat(self._nodes[first]) is not _flat(self._nodes[storage])
        }

    def traces(self, outputs: Sequence[Value]) -> list[Statement]:
        """Statements that leave on the tensors what eager would have: versions, freed tapes."""
        freed = [
            value
            for value in outputs
            if self._tensor(value) in self._uses.spent
            if not (value.meta.stop_gradient or self._is_leaf(value))
        ]
        versions = [traces.new_versions([*self._versioned])] if self._versioned else []
        return [*versions, *([traces.freed_history(freed)] if freed else [])]


def _targets(statement: Statement, lowered: Lowered) -> list[Value]:
    return [*lowered.writes, *(old for old, _ in statement.updates)]


def _flat(node: Node) -> Node:
    while node.kind is ir.Kind.MARK or node.op == "reshape":
        node = node.inputs[0]
    return node
