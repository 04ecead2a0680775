"""A whole graph as one pure function of its arguments, in which all else is a constant."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

from sot_compiler import ir
from sot_compiler.ir import Node
from sot_compiler.ir.symbols import has_symbols
from sot_core.backends.comparison import as_array
from sot_core.backends.native.partition import Run, partition
from sot_core.errors import BundleError
from sot_core.ops import Draw, Unlowerable, lower
from sot_core.sir.control import bodies_of
from sot_core.sir.graph import Graph, Statement, Value, leaves

T = TypeVar("T")


class Functional:
    """``nodes`` has each value's final contents, and ``constants`` an array for each other input.

    Nobody can look at a bundle's storage, so views that a run leaves to Paddle are lowered too.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Any], arguments: Mapping[int, Node]) -> None:
        """``arguments`` has a node for each tensor that varies, by its ``id``."""
        self.nodes: dict[Value, Node] = {}
        self.constants: dict[Node, Any] = {}
        self.checks: list[Node] = []
        self.origins: dict[Node, str] = {}
        self._graph, self._inputs = graph, inputs
        self._fixed: set[Value] = set()
        for value, real in zip(graph.inputs, inputs):
            if isinstance(value, Value) and id(real) in arguments:
                self.nodes[value] = arguments[id(real)]
            elif isinstance(value, Value):
                self._fix(value, real)
        for statement in graph.statements:
            self._survey(statement)
        pieces, self._reasons = _finished(partition(graph))
        for piece in pieces:
            if isinstance(piece, Run):
                self._add_run(piece)
            else:
                self._add_statement(piece)

    def constant(self, real: Any, dtype: str, origin: str = "", *, learned: bool = False) -> Node:
        if 0 in real.shape:
            return ir.constant(0, dtype, real.shape)
        is_unset = hasattr(real, "_is_initialized") and not real._is_initialized()
        node = ir.placeholder(() if is_unset else real.shape, dtype, frozen=True, learned=learned)
        self.constants[node], self.origins[node] = None if is_unset else real, origin
        return node

    def _fix(self, value: Value, real: Any) -> None:
        self._fixed.add(value)
        if value.meta.dtype in ir.DTYPES:
            is_learned = value.is_weight and not value.meta.stop_gradient
            self.nodes[value] = self.constant(
                real, value.meta.dtype, value.origin, learned=is_learned
            )

    def _survey(self, statement: Statement) -> None:
        if statement.is_random:
            raise BundleError(f"{statement.name} draws random numbers", statement)
        if any(value.storage in self._graph.inputs for value in statement.mutates):
            raise BundleError(f"{statement.name} changes an argument or a weight", statement)
        numbers = leaves((statement.args, statement.kwargs))
        is_fixed = self._fixed.issuperset(statement.inputs) and not statement.is_opaque
        is_fixed &= not (statement.measures or bodies_of(statement))
        if is_fixed and not any(map(has_symbols, numbers)):
            self._fixed.update(statement.outputs)
        else:
            changed = {value.storage for value in statement.mutates}
            self._fixed = {value for value in self._fixed if value.storage not in changed}

    def _add_run(self, run: Run) -> None:
        given = {node: self._node(value, run.statements[0]) for value, node in run.inputs.items()}
        given |= self._drawn(run.draws, run.statements)
        results = ir.substitute([*run.outputs.values(), *run.fallible], given)
        self.nodes.update(zip(run.outputs, results))
        self.nodes.update((other, self.nodes[first]) for first, other in run.aliases)
        self.checks += results[len(run.outputs) :]

    def _add_statement(self, statement: Statement) -> None:
        if statement.facts.sets_flag:  # A bundle has no gradients.
            self.nodes.update((new, self._node(old, statement)) for old, new in statement.updates)
            return
        reason = self._reasons.get(statement, "")
        if (
            not statement.mutates
            and statement.outputs
            and self._fixed.issuperset(statement.outputs)
        ):
            until = self._graph.statements[: self._graph.statements.index(statement) + 1]
            graph = dataclasses.replace(
                self._graph, statements=until, outputs=(*statement.outputs,)
            )
            with graph.rehearsal(self._inputs) as stand_ins:
                for value, real in zip(graph.outputs, graph.replay(*stand_ins)):
                    self._fix(value, real)
            return
        try:
            if statement.mutates:
                raise Unlowerable(reason)
            lowered = lower(statement, {v: self._node(v, statement) for v in statement.inputs})
        except Unlowerable as cause:
            raise BundleError(
                f"{statement.name} is not compiled: {reason or cause}", statement
            ) from None
        results = ir.substitute(lowered.results.values(), self._drawn(lowered.draws, [statement]))
        if statement.measures:
            self.checks += results
        self.nodes.update(zip(lowered.results, results))

    def _node(self, value: Value, user: Statement) -> Node:
        if value not in self.nodes:
            raise BundleError(f"{value.meta.dtype} is not compiled", user)
        return self.nodes[value]

    def _drawn(self, draws: Sequence[Draw], statements: Sequence[Statement]) -> dict[Node, Node]:
        """Without random numbers, these are tensors that Paddle makes from plain numbers."""
        try:
            return {d.node: self.constant(as_array(d.make({})), d.node.dtype) for d in draws}
        except NameError:
            culprit = next((each for each in statements if not each.inputs), statements[0])
            raise BundleError("Paddle makes a tensor from a free size here", culprit) from None


def _finished(generator: Generator[Any, None, T]) -> T:
    try:
        while True:
            next(generator)
    except StopIteration as end:
        return end.value
