"""A loop over the first axis of some sequences, whose length may be a symbol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sot_compiler import ir
from sot_compiler.ir.functions import closed_over
from sot_compiler.ir.nodes import Kind, Node, define, sizes_of


class Scanned(NamedTuple):
    states: list[Node]
    """After the last round."""
    histories: list[Node]
    """Each state as every round found it."""
    outputs: list[Node]
    """Each round's, stacked."""


def scan(
    step: Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]],
    states: Sequence[Node],
    sequences: Sequence[Node],
    *,
    reverse: bool = False,
) -> Scanned:
    """``states, outputs = step(states, elements)`` for each place in the sequences.

    The node holds ``step`` as its ``body``, which takes the states, the elements, and the nodes
    that ``step`` closes over. The node's inputs are in the same order.
    """
    before = [ir.placeholder(each.shape, each.dtype) for each in states]
    elements = [ir.placeholder(each.shape[1:], each.dtype) for each in sequences]
    after, outputs = step(before, elements)
    after = [ir.reshape(new, old.shape) for new, old in zip(after, before)]
    body, captured = closed_over([*before, *elements], [*after, *outputs])
    counts = {"states": len(states), "sequences": len(sequences)}
    inputs = *states, *sequences, *captured
    return results_of(
        Node("scan", inputs, (), inputs[0].dtype, body=body, reverse=reverse, **counts)
    )


def results_of(call: Node) -> Scanned:
    body, count = call.attrs["body"], call.attrs["states"]
    length = call.inputs[count].shape[0]
    kinds = [(node.shape, node.dtype) for node in body.outputs[:count]]
    kinds += [((length, *node.shape), node.dtype) for node in body.outputs]
    nodes = [Node("result", (call,), *kind, index=index) for index, kind in enumerate(kinds)]
    return Scanned(nodes[:count], nodes[count : 2 * count], nodes[2 * count :])


def _fits(y: Node, *inputs: Node) -> bool:
    body, first = y.attrs["body"], y.attrs["states"]
    last = first + y.attrs["sequences"]
    shapes = [sizes_of(node) for node in inputs]
    shapes[first:last] = [shape[1:] for shape in shapes[first:last]]
    lengths = {sizes_of(node)[0] for node in inputs[first:last]}
    return len(lengths) == 1 and shapes == [*map(sizes_of, body.inputs)]


# Its gradient is another scan, which passes/autodiff.py makes from the body's.
define("scan", Kind.KERNEL, _fits, None, bodies=("body",))
