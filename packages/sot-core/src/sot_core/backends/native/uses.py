"""What a whole graph does with each of its values, which decides where a run has to end."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable

from sot_core.sir.graph import Graph, Statement, Value


class Uses:
    """``first``, ``last`` and ``last_write`` are places in the list of statements."""

    def __init__(self, graph: Graph) -> None:
        self._first_names: dict[Value, Value] = {}
        self.first: dict[Value, int] = {}
        self.last: dict[Value, int] = collections.defaultdict(lambda: -1)
        self.last_write: dict[Value, int] = collections.defaultdict(lambda: -1)
        for place, statement in enumerate(graph.statements):
            self.last_write.update((value.storage, place) for value in statement.mutates)
            self.last.update(dict.fromkeys(statement.inputs, place))
            for value in statement.inputs:
                self.first.setdefault(value, place)
            renamed = [(new, old) for old, new in statement.updates]
            for new, old in (*renamed, *statement.returns_argument.items()):
                self._first_names[new] = self.tensor(old)
        self.last.update(dict.fromkeys(graph.outputs, len(graph.statements)))

        opaque = [value for each in graph.statements if each.is_opaque for value in each.inputs]
        mutated = [value for each in graph.statements for value in each.mutates]
        self.exposed = {value.storage for value in (*graph.outputs, *opaque, *mutated)}
        """Storage of which the program can tell who shares it."""

        self._sinks: dict[Value, int] = collections.defaultdict(int)
        bits = (1 << place for place in itertools.count())
        changed_inputs = [value for value in mutated if value.storage in graph.inputs]
        for value in (*graph.outputs, *opaque, *changed_inputs):
            self._reach([value], next(bits))
        self.sinks: dict[Statement, int] = {}
        """For each statement, the tensors from which a backward pass can reach it, as bits."""
        for statement in reversed(graph.statements):
            written = [*statement.mutates, *(value.storage for value in statement.mutates)]
            if written and not self.sinks_of([*statement.outputs, *written]):
                self._reach(written, next(bits))  # Without a history, Paddle would refuse it.
            sinks = self.sinks_of([*statement.outputs, *written]) if statement.grad_enabled else 0
            self.sinks[statement] = sinks
            # `expand_as` and its like take only a shape or a dtype from their second operand.
            has_model = statement.name.endswith("_as") and statement.args
            self._reach(statement.inputs[:1] if has_model else statement.inputs, sinks)

    @functools.cached_property
    def has_gradients(self) -> bool:
        return any(self.sinks.values())

    def _reach(self, values: Iterable[Value], sinks: int) -> None:
        for value in values:
            if not value.meta.stop_gradient:
                self._sinks[self.tensor(value)] |= sinks

    def tensor(self, value: Value) -> Value:
        """The first name of the tensor object."""
        return self._first_names.get(value, value)

    def sinks_of(self, values: Iterable[Value]) -> int:
        bits = 0
        for value in values:
            bits |= self._sinks[self.tensor(value)] * (not value.meta.stop_gradient)
        return bits
