"""Cuts a graph into runs, which are pure and compiled, and the statements replayed between them.

A run returns fresh tensors, and has one autograd node. So it ends wherever the program could
tell: before a write that another tensor would see, and where gradients can part ways. A statement
that takes gradients joins the run if its whole tape is there, and is replayed otherwise.
"""

from __future__ import annotations

import collections
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Union

from sot_compiler import ir
from sot_compiler.ir import Node, same_elements
from sot_compiler.ir.symbols import Symbol, estimate, same, symbols_in
from sot_core.backends.native import traces
from sot_core.backends.native.custom_gradients import require_settled_backward
from sot_core.backends.native.uses import Uses
from sot_core.ops import Draw, Lowered, Unlowerable, lower, training
from sot_core.sir import tapes
from sot_core.sir.control import bodies_of
from sot_core.sir.custom import ATTACH
from sot_core.sir.graph import Graph, Statement, Value, free_symbols, leaves
from sot_core.sir.selections import SIZED

_MOST_WEIGHTS = 1 << 21
_FEW_RANKS, _FEW_TESTS = 16, 1 << 12
_MOST_DRAWS, _MOST_DRAWN = 8, 1 << 20
"""A run's random inputs are all made before it starts."""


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
    measures: list[Symbol] = field(default_factory=list)
    """The sizes that it sets while it runs."""
    is_open_ended: bool = False
    """Whether it measures, branches or loops. It then cannot save a block for a backward pass."""


Pieces = tuple[list[Union[Run, Statement]], Mapping[Statement, str]]
"""The pieces in their order, and the reason for each statement that is replayed."""


def partition_slowly(graph: Graph) -> Generator[None, None, Pieces]:
    """Pauses after each statement."""
    replayed: dict[Statement, str] = {}
    while True:
        cutter = _Cutter(graph, replayed)
        for place, statement in enumerate(graph.statements):
            cutter.take(statement, place)
            yield
        cutter.close(len(graph.statements))
        # Runs on the tape of such a statement need autograd nodes, and may have to end elsewhere.
        failed = cutter.reasons.keys() & cutter.uses.tapes.keys() - replayed.keys()
        if not failed:
            return cutter.pieces, cutter.reasons
        replayed.update((statement, cutter.reasons[statement]) for statement in failed)


class _Cutter:
    def __init__(self, graph: Graph, replayed: Mapping[Statement, str]) -> None:
        self.uses = Uses(graph, replayed)
        self.replayed, self.made_dense = replayed, self.uses.aliases.made_dense
        self.pieces: list[Run | Statement] = []
        self.reasons: dict[Statement, str] = {}
        inside = {taker: tape for taker, tape in self.uses.tapes.items() if taker not in replayed}
        self.targets = {self.uses.tensor(value) for taker in inside for value in taker.args[1]}
        self.awaited = {each: taker for taker, tape in inside.items() for each in tape.statements}
        """For each statement on such a tape, the last statement that walks it."""
        self.trains = bool(self.uses.tapes) or any(
            training.is_update(each)
            or (not each.grad_enabled and any(map(_is_trained, each.mutates)))
            for each in graph.statements
        )
        self._open()

    def _open(self) -> None:
        self.run = Run()
        self.sinks = 0
        self.weights = 0
        """How many elements the run's trained weights have."""
        self.nodes: dict[Value, Node] = {}
        """The contents of each tensor object that the run has met."""
        self.probes: dict[Value, Node] = {}
        self.defined: dict[Value, Statement] = {}
        self.sharers: dict[Value, list[Value]] = collections.defaultdict(list)
        self.views: set[Value] = set()
        self.takers: set[Statement] = set()
        """The statements still to come that need this run to go on."""
        self.has_updates = False
        self.versioned: dict[Value, None] = {}
        """The inputs whose writes eager counts."""

    def take(self, statement: Statement, place: int) -> None:
        if self._must_end_before(statement, place):
            self.close(place)
        nodes = {value: self._node(value) for value in statement.inputs}
        try:
            self._require_plain(statement)
            self._require_steady_sources(statement)
            lowered = self._lower(statement, nodes)
            self._require_unseen_changes(statement, lowered, place)
            if any(self.uses.last[value] >= 0 for value in lowered.scratch):
                raise Unlowerable("a kernel's working state is used")
        except Unlowerable as reason:
            self.reasons[statement] = str(reason)
            if not self._may_overtake(statement):
                self.close(place)
            self.pieces.append(statement)
        else:
            if self._draws_by_measure(lowered):
                self.close(place)
                return self.take(statement, place)
            self.sinks = self.uses.sinks[statement] or self.sinks
            self._add(statement, nodes, lowered)

    def _draws_by_measure(self, lowered: Lowered) -> bool:
        """A run's draws are made before it starts."""
        recipes = [(draw.node.shape, draw.node.attrs["recipe"][1]) for draw in lowered.draws]
        used = {symbol.name for leaf in leaves(recipes) for symbol in symbols_in(leaf)}
        return any(symbol.name in used for symbol in self.run.measures)

    def _must_end_before(self, statement: Statement, place: int) -> bool:
        if self.sinks and _is_open_ended(statement):
            return True
        if self.run.is_open_ended and self.uses.sinks[statement]:
            return True
        if not self.takers and self._ranks_many(statement):
            return True
        # An autograd node needs a run's inputs as they were, so such a run updates none.
        if not (sinks := self.uses.sinks[statement]):
            if self.sinks and self._updates_an_input(statement):
                return True
            return statement.is_random and self._has_enough_draws()
        if self.sinks not in (0, sinks) or self.has_updates:
            return True
        return not self.takers and self._has_enough_weights(statement, place)

    def _ranks_many(self, statement: Statement) -> bool:
        """The check could not tell a swap of near ties from a fault, but for a given operand."""
        if not self.defined.keys() & statement.inputs:
            return False
        if statement.measures and statement.facts.is_measured:
            largest = max(estimate(value.meta.shape) for value in statement.inputs)
            return largest > (_FEW_RANKS if statement.facts.ranks else _FEW_TESTS)
        if not statement.facts.ranks:
            return False
        return estimate(statement.outputs[0].meta.shape) > _FEW_RANKS

    def _updates_an_input(self, statement: Statement) -> bool:
        is_update = training.is_update(statement) or self._is_unrecorded_write(statement)
        return is_update and any(value.storage not in self.defined for value in statement.mutates)

    def _has_enough_draws(self) -> bool:
        """Those that a backward pass needs would be kept in eager mode too."""
        shapes = [draw.node.shape for draw in self.run.draws]
        if len(shapes) < _MOST_DRAWS or self.sinks or self.takers:
            return False
        return (
            any(True for _ in symbols_in(tuple(shapes)))
            or sum(map(estimate, shapes)) >= _MOST_DRAWN
        )

    def _lower(self, statement: Statement, nodes: Mapping[Value, Node]) -> Lowered:
        if statement in self.replayed:
            raise Unlowerable(self.replayed[statement])
        if tape := self.uses.tapes.get(statement):
            if not set(self.run.statements).issuperset(tape.statements):
                raise Unlowerable("a part of its forward pass is replayed, or in another run")
            tensor = self.uses.tensor
            probes = {v: self.probes[tensor(v)] for v in nodes if tensor(v) in self.probes}
            return training.lower_gradients(statement, nodes, probes)
        if statement.name == ATTACH:
            require_settled_backward(statement, self.uses)
            return training.lower_attachment(statement, nodes)
        if training.is_update(statement):
            return training.lower_update(statement, nodes)
        if self._is_unrecorded_write(statement):
            return training.lower_unrecorded(statement, nodes)
        return lower(statement, nodes)

    def _is_unrecorded_write(self, statement: Statement) -> bool:
        """Such as clipping a gradient in place, or an update that the user has written out."""
        is_whole = statement.facts.writes_first and not statement.name.endswith("__setitem__")
        if not (self.trains and is_whole) or statement.grad_enabled or statement.updates:
            return False
        if training.is_update(statement):
            return False
        # A tensor with a history would keep it for its new contents.
        return all(value.meta.stop_gradient or self._is_leaf(value) for value in statement.mutates)

    def _is_leaf(self, value: Value) -> bool:
        """Or an input, whose history is as Paddle has it."""
        first = self.uses.tensor(value)
        return first not in self.defined or self.defined[first].name == tapes.BACKWARD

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
        is_empty = any(same(size, 0) for value in (*inputs, *used) for size in value.meta.shape)
        if is_empty and not (bodies_of(statement) or statement.name == SIZED):
            raise Unlowerable("it has an empty tensor")
        if _is_open_ended(statement) and self.uses.sinks[statement]:
            raise Unlowerable("its gradient needs a size or a branch that comes from data")
        if statement.is_opaque and bodies_of(statement):
            raise Unlowerable("it may return a tensor that it was given, or has effects")
        if not all(value.meta.stop_gradient for value in outputs):
            if all(value.meta.stop_gradient for value in inputs):
                raise Unlowerable("it makes a leaf that needs a gradient")
            reached = [value for value in outputs if self.uses.sinks_of([value])]
            if any(value.meta.dtype not in ir.FLOATS for value in reached):
                raise Unlowerable("its gradient is not a float")

    def _require_steady_sources(self, statement: Statement) -> None:
        """For the backward pass, eager may save a copy of what a run reads where it is."""
        sources = {value.storage for value in statement.inputs if value not in statement.mutates}
        if self.uses.sinks[statement] and any(
            self.uses.is_changed_too_soon(source, statement)
            for source in sources - self.defined.keys()
        ):
            raise Unlowerable("it reads a tensor that is changed later")

    def _require_unseen_changes(self, statement: Statement, lowered: Lowered, place: int) -> None:
        uses = self.uses
        if not self.defined.keys() >= self.made_dense.get(statement, set()):
            raise Unlowerable("it may give new storage to a tensor that compiled code did not make")
        for target in {*lowered.writes, *(old for old, _ in statement.updates)}:
            others = [
                v for v in self.sharers[target.storage] if uses.tensor(v) is not uses.tensor(target)
            ]
            if any(uses.last[other] >= place for other in others):
                raise Unlowerable("it changes a tensor that shares its storage with another")
            if target.storage in self.defined:
                continue
            if self._updates_an_input(statement) and uses.tensor(target) is target.storage:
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
        if statement in self.uses.tapes:
            return False
        measured = {symbol.name for symbol in self.run.measures}
        if measured and any(symbol.name in measured for symbol in free_symbols([statement])):
            return False
        if self.run.is_open_ended and statement.measures:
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
        self.has_updates |= self._updates_an_input(statement)
        run.statements.append(statement)
        if _is_open_ended(statement):
            known = {symbol.name for symbol in (*free_symbols(run.statements), *run.measures)}
            run.measures += [each for each in statement.measures if each.name not in known]
            run.is_open_ended = True
        run.draws += lowered.draws
        if statement.is_fallible:
            run.fallible += [*lowered.results.values(), *lowered.writes.values()]
        for value, node in (*lowered.writes.items(), *lowered.results.items()):
            # A copy stays one, since the backward pass may need it after the original has changed.
            is_input = self.uses.has_gradients and same_elements(node).op == "input"
            is_copy = is_input and (value.base is None or value in lowered.writes)
            node = ir.copy(node) if is_copy else node
            if tensor(value) in self.targets and tapes.is_recorded(statement):
                node, self.probes[tensor(value)] = training.watched(node)
            self.nodes[tensor(value)] = node
        for value in statement.outputs:
            self.defined[value] = statement
            self.sharers[value.storage].append(value)
            if value.base is not None and tensor(value) is value:
                self.views.add(value)
        for target in (*lowered.writes, *(old for old, _ in statement.updates)):
            if target.storage in self.defined:
                self.views.discard(tensor(target))  # What it was a view of is dead.
                continue
            run.writes[target.storage] = lowered.writes[target]
            if self._is_unrecorded_write(statement):
                self.versioned[target.storage] = None
        if statement in self.awaited:
            self.takers.add(self.awaited[statement])
        self.takers.discard(statement)
        if tapes.frees_its_tape(statement):
            freed = self.uses.tapes[statement].statements
            for value in {tensor(value) for each in freed for value in each.outputs}:
                self.nodes[value] = ir.detach(self.nodes[value])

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
            self.pieces += [run, *self._traces()]
        self.pieces += remade
        self.reasons.update(dict.fromkeys(remade, "its result shares storage with its argument"))
        self._open()

    def _traces(self) -> list[Statement]:
        freed = [
            value
            for value in self.run.outputs
            if self.uses.tensor(value) in self.uses.spent
            and not value.meta.stop_gradient
            and not self._is_leaf(value)
        ]
        versions = [traces.new_versions([*self.versioned])] if self.versioned else []
        return [*versions, *([traces.freed_history(freed)] if freed else [])]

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


def _is_open_ended(statement: Statement) -> bool:
    return bool(statement.measures or bodies_of(statement))


def _is_trained(value: Value) -> bool:
    return value.is_weight and not value.meta.stop_gradient


def _flat(node: Node) -> Node:
    while node.op in ("reshape", "detach", "with_gradient"):
        node = node.inputs[0]
    return node
