"""The statement that gives tensors the history of a ``PyLayer``, whose backward pass is a graph."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_core.sir.graph import Graph

ATTACH = f"{__name__}.attach"


@dataclasses.dataclass(eq=False, repr=False)
class Backward:
    """The graph takes a seed for each result, then the results, then what else it has saved."""

    graph: Graph
    reached: tuple[bool, ...]
    """For each source, whether the graph has a gradient for it among its outputs."""
    constant: tuple[int, ...]
    """The results that are marked as not differentiable."""

    @functools.cached_property
    def unrecorded(self) -> Graph:
        """As it runs unless ``create_graph`` is set."""
        statements = (dataclasses.replace(s, grad_enabled=False) for s in self.graph.statements)
        return dataclasses.replace(self.graph, statements=tuple(statements), grad_enabled=False)

    def __repr__(self) -> str:
        digest = hashlib.sha256(f"{self.graph}{self.reached}{self.constant}".encode()).hexdigest()
        return f"<{self.graph.name} {digest[:12]}>"


def attach(
    results: Sequence[Any], sources: Sequence[Any], saved: Sequence[Any], backward: Backward
) -> tuple[Any, ...]:
    """New objects for the results of the forward pass, whose gradients go to the sources."""
    attached: tuple[Any, ...] = _Attached.apply(lambda: (results, saved, backward), *sources)
    return attached


class _Attached(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, others: Any, *sources: Any) -> Any:
        # They come from a function, since PyLayer takes any tensors in a list for its inputs.
        results, context.saved, context.rule = others()
        # Views, since PyLayer takes even the twin of a source for a change in place.
        attached = tuple(result.unsqueeze(0).squeeze(0) for result in results)
        context.save_for_backward(*attached)
        if context.rule.constant:
            context.mark_non_differentiable(*(attached[place] for place in context.rule.constant))
        return attached

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        rule = context.rule
        graph = rule.graph if core._has_grad() else rule.unrecorded
        gradients = iter(graph.replay(*seeds, *context.saved_tensor(), *context.saved))
        return tuple(next(gradients) if is_reached else None for is_reached in rule.reached)
