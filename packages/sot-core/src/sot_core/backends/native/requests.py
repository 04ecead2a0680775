"""Puts a run into the terms of the compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable

from sot_compiler import ir
from sot_compiler import options as compiler
from sot_compiler.compiler import Request
from sot_compiler.ir.symbols import Expr, Symbol, symbols_in
from sot_core.backends.native.partition import Run
from sot_core.backends.rounding import narrowing
from sot_core.ops import quirks
from sot_core.options import Options
from sot_core.sir.graph import Graph, Value, free_symbols


def subgraph(run: Run, whole: Graph) -> Graph:
    """The run's statements as a graph, whose replay does what the compiled run does."""
    needs_gradient = not all(value.meta.stop_gradient for value in run.outputs)
    return dataclasses.replace(
        whole,
        inputs=(*run.inputs, *free_symbols(run.statements)),
        statements=tuple(run.statements),
        outputs=tuple(run.outputs),
        grad_enabled=whole.grad_enabled or needs_gradient,
    )


def request_for(
    run: Run, graph: Graph, assumed: Iterable[Expr], frozen: Container[Value], options: Options
) -> Request:
    """Its function takes the run's inputs, and then its draws."""
    given = {}
    for value, node in run.inputs.items():
        needs_gradient = not value.meta.stop_gradient
        given[node] = ir.placeholder(
            node.shape,
            node.dtype,
            trained=needs_gradient and bool(run.differentiable),
            learned=needs_gradient and value.is_weight,
            frozen=value in frozen,
        )
    for node in (draw.node for draw in run.draws):
        given[node] = ir.placeholder(node.shape, node.dtype, drawn=True)
    updates = tuple((given[run.inputs[value]], new) for value, new in run.writes.items())
    function = ir.Function((*given.values(),), (*run.outputs.values(),), updates, (*run.fallible,))
    symbols = [each for each in graph.inputs if isinstance(each, Symbol)]
    names = {symbol.name for symbol in symbols}
    names |= {symbol.name for symbol in run.measures}
    expected = [condition for statement in run.statements for condition in statement.expects]
    conditions = {each.text: each for each in (*assumed, *expected)}.values()
    return Request(
        function.with_roots(ir.substitute(function.roots, given)),
        symbols,
        [place for place, value in enumerate(run.outputs) if value in run.differentiable],
        [each for each in conditions if all(symbol.name in names for symbol in symbols_in(each))],
        compiler.Options(quirks.conventions(), options.exact, **narrowing(options)),
    )
