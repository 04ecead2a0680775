"""Makes a graph of its own from some statements, as for a branch or a loop's round."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from sot_core.sir.graph import Graph, Statement, Value, free_symbols, renamed


def as_graph(
    name: str, given: list[Value], statements: Sequence[Statement], outputs: list[Value]
) -> tuple[Graph, list[Any]]:
    """With values of its own, and the tensors and symbols that it takes after the given ones."""
    made = [value for each in statements for value in each.outputs]
    used = dict.fromkeys([*(value for each in statements for value in each.inputs), *outputs])
    known = {*given, *made}
    saved = [value for value in used if value not in known]
    own: dict[Value, Value] = {}
    for place, value in enumerate((*given, *saved, *made)):
        base = own.get(value.storage) if place >= len(given) + len(saved) else None
        own[value] = Value(value.meta, f"b{place}", base, is_weight=value.is_weight)
    part = Graph(
        tuple(own[value] for value in (*given, *saved)),
        tuple(renamed(each, own) for each in statements),
        tuple(own[value] for value in outputs),
        name,
    )
    symbols = free_symbols(statements, part.size_symbols())
    return dataclasses.replace(part, inputs=(*part.inputs, *symbols)), [*saved, *symbols]
