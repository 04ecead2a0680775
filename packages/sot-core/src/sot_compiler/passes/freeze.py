"""Moves whatever depends only on frozen inputs and on constants into functions that run once."""

from __future__ import annotations

import dataclasses

from sot_compiler.ir import (
    Function,
    Kind,
    beneath_views,
    placeholder,
    substitute,
    topological,
)
from sot_compiler.passes.packing import frozen_nodes


def freeze(function: Function) -> tuple[Function, list[tuple[Function, list[int]]]]:
    """The function with an input more for each constant; and each constant, with its sources.

    function(x, w frozen):                 function(x, w frozen, c):        function(w):
        return x @ (w * 2)          ->         return x @ c                     return w * 2
    """
    nodes = topological(function.roots)
    fixed = frozen_nodes(function.roots)
    used = [*function.roots, *(each for node in nodes if node not in fixed for each in node.inputs)]
    # A view costs nothing, and a broadcast would take much room.
    bases = (beneath_views(node) for node in used if node in fixed)
    hoisted = {n: placeholder(n.shape, n.dtype) for n in bases if n.kind is not Kind.SOURCE}
    places = {node: place for place, node in enumerate(function.inputs)}
    constants = []
    for node in hoisted:
        parts = topological([node])
        sources = tuple(part for part in parts if part in places)
        checks = tuple(part for part in parts if part.primitive.has_effect)
        constants.append((Function(sources, (node,), checks=checks), [*map(places.get, sources)]))
    rest = function.with_roots(substitute(function.roots, hoisted))
    inputs = *function.inputs, *hoisted.values()
    return dataclasses.replace(rest, inputs=inputs), constants  # type: ignore[return-value]
