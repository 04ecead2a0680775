"""Cuts a graph into runs, which are pure and compiled, and the statements replayed between them.

A run returns fresh tensors, and has one autograd node. So it ends wherever the program could
tell: before a write that another tensor would see, and where gradients can part ways. A statement
that takes gradients joins the run if its whole tape is there, and is replayed otherwise.

``mutation.py`` makes a run pure, and ``limits.py`` says when one is long enough.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Union

from sot_compiler import ir
from sot_compiler.ir import Node
from sot_compiler.ir.symbols import Symbol, same, symbols_in
from sot_core.backends.native import limits
from sot_core.backends.native.custom_gradients import require_settled_backward
from sot_core.backends.native.mutation import RunTensors
from sot_core.backends.native.uses import Uses
from sot_core.ops import Draw, Lowered, Unlowerable, lower, training
from sot_core.sir.control import bodies_of
from sot_core.sir.custom import ATTACH
from sot_core.sir.graph import Graph, Statement, Value, free_symbols, leaves
from sot_core.sir.selections import SIZED

_JOINS = ("paddle.concat", "paddle.cat", "paddle.concatenate")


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


def partition(graph: Graph) -> Generator[None, None, Pieces]:
    """It yields after each statement, so that the work can be spread over calls."""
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
        self.replayed = replayed
        self.pieces: list[Run | Statement] = []
        self.reasons: dict[Statement, str] = {}
        self._open()

    def _open(self) -> None:
        self.contents = RunTensors(self.uses)
        self.run = Run(inputs=self.contents.inputs, writes=self.contents.writes)
        self.sinks = 0
        """Those that all its statements with a gradient have. See ``Uses.sinks``."""
        self.takers: set[Statement] = set()
        """The statements still to come that need this run to go on."""
        self.has_updates = False

    def take(self, statement: Statement, place: int) -> None:
        if self._must_end_before(statement, place):
            self.close(place)
        nodes = {value: self.contents.node(value) for value in statement.inputs}
        try:
            self._require_plain(statement)
            self.contents.require_steady_sources(statement)
            lowered = self._lower(statement, nodes)
            self.contents.require_unseen_changes(statement, lowered, place)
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
        if not self.takers and limits.ranks_many(statement, self.contents.defined):
            return True
        # An autograd node needs a run's inputs as they were, so such a run updates none.
        if not (sinks := self.uses.sinks[statement]):
            if self.sinks and self.contents.updates_an_input(statement):
                return True
            # Draws that a backward pass needs would be kept in eager mode too.
            is_optional = statement.is_random and not (self.sinks or self.takers)
            return is_optional and limits.are_enough_draws(self.run.draws)
        if self.sinks not in (0, sinks) or self.has_updates:
            return True
        if self.takers:
            return False
        return limits.has_enough_weights(self.contents, self.uses, statement, place)

    def _lower(self, statement: Statement, nodes: Mapping[Value, Node]) -> Lowered:
        if statement in self.replayed:
            raise Unlowerable(self.replayed[statement])
        if tape := self.uses.tapes.get(statement):
            if not set(self.run.statements).issuperset(tape.statements):
                raise Unlowerable("a part of its forward pass is replayed, or in another run")
            return training.lower_gradients(statement, nodes, self.contents.probes([*nodes]))
        if statement.name == ATTACH:
            require_settled_backward(statement, self.uses)
            return training.lower_attachment(statement, nodes)
        if training.is_update(statement):
            return training.lower_update(statement, nodes)
        if self.contents.is_unrecorded_write(statement):
            return training.lower_unrecorded(statement, nodes)
        return lower(statement, nodes)

    def _require_plain(self, statement: Statement) -> None:
        inputs, outputs = statement.inputs, statement.outputs
        used = [value for value in outputs if self.uses.last[value] >= 0] or outputs
        # A cache begins as an empty tensor, which its first concatenation leaves out.
        is_join = statement.name in _JOINS
        read = [value for value in inputs if not (is_join and value.meta.stop_gradient)]
        is_empty = any(same(size, 0) for value in (*read, *used) for size in value.meta.shape)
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

    def _may_overtake(self, statement: Statement) -> bool:
        """Whether a replayed statement can go before the open run, and so leave it whole."""
        if statement.mutates or statement.is_opaque or statement.is_random or self.run.writes:
            return False
        # A view that the run has taken would be made again of the tensor's new storage.
        if statement in self.uses.tapes or statement.facts.makes_dense:
            return False
        measured = {symbol.name for symbol in self.run.measures}
        if measured and any(symbol.name in measured for symbol in free_symbols([statement])):
            return False
        if self.run.is_open_ended and statement.measures:
            return False
        return not any(value in self.contents.defined for value in statement.inputs)

    def _add(self, statement: Statement, nodes: Mapping[Value, Node], lowered: Lowered) -> None:
        run = self.run
        self.has_updates |= self.contents.updates_an_input(statement)
        self.contents.record(statement, nodes, lowered)
        run.statements.append(statement)
        if _is_open_ended(statement):
            known = {symbol.name for symbol in (*free_symbols(run.statements), *run.measures)}
            run.measures += [each for each in statement.measures if each.name not in known]
            run.is_open_ended = True
        run.draws += lowered.draws
        if statement.is_fallible:
            run.fallible += [*lowered.results.values(), *lowered.writes.values()]
        if taker := self.uses.awaited.get(statement):
            self.takers.add(taker)
        self.takers.discard(statement)

    def close(self, place: int) -> None:
        """Ends the run before that statement."""
        run, uses = self.run, self.uses
        needed, remade = self.contents.survivors(run.statements, place)
        first_names: dict[Value, Value] = {}
        for value in reversed(needed):
            first = first_names.setdefault(uses.tensor(value), value)
            if first is value:
                run.outputs[value] = self.contents.node(value)
            else:
                run.aliases.append((first, value))
        run.differentiable = [value for value in run.outputs if uses.sinks_of([value])]
        if run.outputs or run.writes or run.fallible or run.draws:
            self.pieces += [run, *self.contents.traces([*run.outputs])]
        self.pieces += remade
        self.reasons.update(dict.fromkeys(remade, "its result shares storage with its argument"))
        self._open()


def _is_open_ended(statement: Statement) -> bool:
    return bool(statement.measures or bodies_of(statement))
