"""For code that is traced now, and runs later or not at all: a backward pass, or a branch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from sot_core.sir import graph
from sot_core.sir.graph import Graph, Statement, free_symbols, renamed
from sot_core.tracer.containers import Table
from sot_core.tracer.values import Object, Variable


def reachable(*roots: Variable) -> Iterator[Variable]:
    """Through the objects that this trace has made."""
    seen, stack = set(), [*roots]
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            yield value
            if isinstance(value, Object) and not value.source:
                contents = value.contents
                if isinstance(contents, Table):
                    stack += [item for _, item in contents.items()]
                stack += [*value.fields.values(), *(contents if isinstance(contents, list) else ())]


def as_graph(
    name: str, given: list[graph.Value], statements: Sequence[Statement], outputs: list[graph.Value]
) -> tuple[Graph, list[Any]]:
    """With values of its own, and the tensors and symbols that it takes after the given ones."""
    made = [value for each in statements for value in each.outputs]
    used = dict.fromkeys([*(value for each in statements for value in each.inputs), *outputs])
    known = {*given, *made}
    saved = [value for value in used if value not in known]
    own: dict[graph.Value, graph.Value] = {}
    for place, value in enumerate((*given, *saved, *made)):
        base = own.get(value.storage) if place >= len(given) + len(saved) else None
        own[value] = graph.Value(value.meta, f"b{place}", base, is_weight=value.is_weight)
    part = Graph(
        tuple(own[value] for value in (*given, *saved)),
        tuple(renamed(each, own) for each in statements),
        tuple(own[value] for value in outputs),
        name,
    )
    symbols = free_symbols(statements, part.size_symbols())
    return dataclasses.replace(part, inputs=(*part.inputs, *symbols)), [*saved, *symbols]
