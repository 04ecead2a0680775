"""Copies of a graph that differ in what is known of its values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from sot_compiler.ir.symbols import evaluate
from sot_core.sir.graph import Graph, Value, map_leaves


def specialised(graph: Graph, values: Mapping[str, Any]) -> Graph:
    """With numbers for the symbols. It still takes those that were inputs."""
    return _rewritten(graph, lambda leaf: evaluate(leaf, values))


def as_if_on_cpu(graph: Graph) -> Graph:
    return _rewritten(graph, lambda leaf: leaf, place="cpu")


def _rewritten(graph: Graph, other: Callable[[Any], Any], **facts: Any) -> Graph:
    @functools.cache
    def tensor(value: Value) -> Value:
        meta = value.meta._replace(shape=convert(value.meta.shape), **facts)
        return dataclasses.replace(value, meta=meta, base=value.base and tensor(value.base))

    def convert(structure: Any) -> Any:
        return map_leaves(lambda x: tensor(x) if isinstance(x, Value) else other(x), structure)

    fields = ("args", "kwargs", "result", "mutates", "updates")
    statements = [
        dataclasses.replace(
            each,
            returns_argument=dict(convert([*each.returns_argument.items()])),
            **{name: convert(getattr(each, name)) for name in fields},
        )
        for each in graph.statements
    ]
    inputs = [tensor(each) if isinstance(each, Value) else each for each in graph.inputs]
    return dataclasses.replace(
        graph, inputs=tuple(inputs), statements=tuple(statements), outputs=convert(graph.outputs)
    )
