"""A plan is a graph after lowering: what to compile, and what to replay in between."""

from __future__ import annotations

from collections.abc import Container, Generator, Mapping
from typing import NamedTuple

from sot_compiler.compiler import Request
from sot_compiler.ir import Function, Node, topological
from sot_compiler.ir.symbols import Expr
from sot_core.backends.native.partition import Run, partition
from sot_core.backends.native.requests import request_for, subgraph
from sot_core.options import Options
from sot_core.sir.graph import Graph, Statement, Value


class Part(NamedTuple):
    run: Run
    graph: Graph
    """The run's statements alone."""
    request: Request
    key: str


class Plan(NamedTuple):
    pieces: list[Part | Statement]
    reasons: Mapping[Statement, str]
    """For each statement that is replayed."""

    @property
    def parts(self) -> list[Part]:
        return [piece for piece in self.pieces if isinstance(piece, Part)]

    def nodes(self) -> list[Node]:
        return topological(root for part in self.parts for root in part.request.function.roots)


def make_plan(
    graph: Graph, assumed: Mapping[str, Expr], frozen: Container[Value], options: Options
) -> Generator[None, None, Plan]:
    """Whoever resumes it adds to ``assumed`` what has been assumed since the last pause."""
    pieces, reasons = yield from partition(graph)
    plan = Plan([], reasons)
    for piece in pieces:
        if not isinstance(piece, Run):
            plan.pieces.append(piece)
            continue
        yield
        own = subgraph(piece, graph)
        request = request_for(piece, own, assumed.values(), frozen, options)
        _adopt_nodes(piece, request.function)
        yield
        plan.pieces.append(Part(piece, own, request, request.key()))
    return plan


def _adopt_nodes(run: Run, function: Function) -> None:
    """The request has a copy of the run's nodes. Only that one is held on to, and kept on disk."""
    run.inputs = dict(zip(run.inputs, function.inputs))
    run.outputs = dict(zip(run.outputs, function.outputs))
    run.writes = dict(zip(run.writes, (new for _, new in function.updates)))
    run.fallible = [*function.checks]
