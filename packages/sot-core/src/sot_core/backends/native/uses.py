"""What a whole graph does with each of its values, which decides where a run has to end."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Container, Iterable

from sot_core.ops import training
from sot_core.sir import tapes
from sot_core.sir.aliases import Aliases
from sot_core.sir.graph import Graph, Statement, Value, free_symbols


class Uses:
    """``first``, ``last`` and ``writes`` are places in the list of statements.

    ``replayed`` has the statements that take gradients with eager autograd. The others take them
    inside a run, which needs no autograd node for that.
    """

    def __init__(self, graph: Graph, replayed: Container[Statement] = ()) -> None:
        self.aliases = Aliases(graph.statements)
        self.tensor = self.aliases.tensor
        self.first: dict[Value, int] = {}
        self.last: dict[Value, int] = collections.defaultdict(lambda: -1)
        self.writes: dict[Value, list[int]] = collections.defaultdict(list)
        for place, statement in enumerate(graph.statements):
            for value in statement.mutates:
                self.writes[value.storage].append(place)
            self.last.update(dict.fromkeys(statement.inputs, place))
            for value in statement.inputs:
                self.first.setdefault(value, place)
        self._keep_holders(graph)
        self.last.update(dict.fromkeys(graph.outputs, len(graph.statements)))

        opaque = [value for each in graph.statements if each.is_opaque for value in each.inputs]
        mutated = [value for each in graph.statements for value in each.mutates]
        self.exposed = {value.storage for value in (*graph.outputs, *opaque, *mutated)}
        """Storage of which the program can tell who shares it."""

        self.tapes = tapes.tapes_in(graph.statements, self.aliases)
        self._places = {statement: place for place, statement in enumerate(graph.statements)}
        self._walked_at = {
            statement: taker for taker, tape in self.tapes.items() for statement in tape.statements
        }
        inside = {taker: tape for taker, tape in self.tapes.items() if taker not in replayed}
        self.targets = {self.tensor(value) for taker in inside for value in taker.args[1]}
        """The tensors whose gradients are taken inside a run."""
        self.awaited = {each: taker for taker, tape in inside.items() for each in tape.statements}
        """For each statement on the way to them, the last statement that takes those gradients."""
        self.trains = bool(self.tapes) or any(map(_updates_weights, graph.statements))
        self.spent: set[Value] = set()
        """Tensors from which a backward pass would find nothing but freed nodes, or gradients."""
        idle = self._find_spent(graph, replayed)

        self._sinks: dict[Value, int] = collections.defaultdict(int)
        bits = (1 << place for place in itertools.count())
        inputs = self.inputs = set(graph.inputs)
        changed_inputs = [value for value in mutated if value.storage in inputs]
        for value in (*graph.outputs, *opaque, *changed_inputs):
            self._reach([value], next(bits))
        self._outside = next(bits) - 1
        self.sinks: dict[Statement, int] = {}
        """For each statement, the tensors from which a backward pass can reach it, as bits."""
        for statement in reversed(graph.statements):
            written = [*statement.mutates, *(value.storage for value in statement.mutates)]
            if written and not self.sinks_of([*statement.outputs, *written]):
                self._reach(written, next(bits))  # Without a history, Paddle would refuse it.
            is_recorded = statement.grad_enabled and statement not in idle
            sinks = self.sinks_of([*statement.outputs, *written]) if is_recorded else 0
            self.sinks[statement] = sinks
            read = statement.inputs
            self._reach(read[:1] if statement.facts.reads_first_only else read, sinks)
            if statement in replayed:
                for value in read:
                    self._reach([value], next(bits))

    def _keep_holders(self, graph: Graph) -> None:
        """A measured size is read from a result, which so is in use for as long as the symbol."""
        holders: dict[str, Value] = {}
        for place, statement in enumerate(graph.statements):
            if holders:
                for symbol in free_symbols([statement]):
                    if holder := holders.get(symbol.name):
                        self.last[holder] = max(self.last[holder], place)
            for symbol in statement.measures:
                holders.setdefault(symbol.name, statement.holder_of(symbol)[0])

    def _find_spent(self, graph: Graph, replayed: Container[Statement]) -> set[Statement]:
        """Returns the statements that no backward pass outside their run can use."""
        idle: set[Statement] = set()
        if not self.tapes:
            return idle
        for taker, tape in self.tapes.items():
            if taker not in replayed and tapes.frees_its_tape(taker):
                idle.update(tape.statements)
        for statement in graph.statements:
            needy = [self.tensor(v) for v in statement.inputs if not v.meta.stop_gradient]
            if statement.name == tapes.BACKWARD or (needy and self.spent.issuperset(needy)):
                idle.add(statement)
            made = {self.tensor(value) for value in statement.outputs}
            if statement in idle:
                self.spent.update(made)
            elif statement.grad_enabled and needy:
                self.spent.difference_update(made, map(self.tensor, statement.mutates))
        return idle

    @functools.cached_property
    def has_gradients(self) -> bool:
        return any(self.sinks.values())

    def _reach(self, values: Iterable[Value], sinks: int) -> None:
        for value in values:
            if not value.meta.stop_gradient:
                self._sinks[self.tensor(value)] |= sinks

    def sinks_of(self, values: Iterable[Value]) -> int:
        bits = 0
        for value in values:
            if not (value.meta.stop_gradient or self.tensor(value) in self.spent):
                bits |= self._sinks[self.tensor(value)]
        return bits

    def is_changed_too_soon(self, storage: Value, reader: Statement) -> bool:
        """Whether it is written before the last backward pass that can reach the reader."""
        end: float = math.inf
        if taker := self._walked_at.get(reader):
            is_last = tapes.frees_its_tape(taker) or not self.sinks[reader] & self._outside
            end = self._places[taker] if is_last else end
        return any(self._places[reader] < place < end for place in self.writes[storage])


def is_trained(value: Value) -> bool:
    return value.is_weight and not value.meta.stop_gradient


def _updates_weights(statement: Statement) -> bool:
    if training.is_update(statement):
        return True
    return not statement.grad_enabled and any(map(is_trained, statement.mutates))
