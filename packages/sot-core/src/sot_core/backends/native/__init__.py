"""The fusing CPU compiler. docs/native.md follows a graph through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sot_core.backends.native.graphs import NativeGraph, forget_pending, wait_until_compiled
from sot_core.sir.graph import Graph

__all__ = ["compile_native", "forget_pending", "wait_until_compiled"]


@dataclass
class Replayed:
    run: Callable[..., Any]


def compile_native(
    graph: Graph, example_inputs: Sequence[Any], *, wait: bool
) -> NativeGraph | Replayed:
    """Returns an object whose ``run`` is replay at first, and compiled code once that is ready."""
    if graph.autocast:
        return Replayed(graph.replay)
    compiled = NativeGraph(graph)
    if wait:
        compiled.advance(wait=True)
    return compiled
