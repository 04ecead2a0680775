"""Kernels that select by value.

Each writes into ``room`` for the most that it could select, and gives a count. The functions here
set a symbol to that count, and give the part that was written. What is selected is then a
``gather``, which has the gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sot_compiler import ir
from sot_compiler.ir.nodes import Kind, Node, Shape, define, no_gradient, sizes_of
from sot_compiler.ir.symbols import Number, Size, Symbol, apply


class Detection(NamedTuple):
    """The settings of a ``sot_detection``. A limit of -1 is none."""

    method: str
    """One of "drop", "decay_linear" and "decay_gaussian"."""
    background: int
    most_in_class: int
    most_in_image: int
    is_normalized: bool
    least_score: Number
    overlap: Number = 0.0
    overlap_decay: Number = 1.0
    least_decayed: Number = 0.0
    sigma: Number = 0.0


def true_places(mask: Node, count: Symbol) -> Node:
    """Where the true elements are in the flattened mask."""
    flat = ir.reshape(ir.cast(mask, "bool"), [mask.size])
    places, found = _call("compact", [flat], [(flat.shape, "int64"), ((), "int64")])
    return _first(places, ir.measure(found, count))


def suppress(operands: Sequence[Node], overlap: Number, most: int, count: Symbol) -> Node:
    """The places of the boxes that remain. ``operands`` are the first of a ``sot_suppression``."""
    room: list[tuple[Shape, str]] = [(operands[0].shape[:1], "int64"), ((), "int64")]
    places, found = _call("suppress", operands, room, overlap=overlap, most=most)
    return _first(places, ir.measure(found, count))


def detect(boxes: Node, scores: Node, how: Detection, count: Symbol) -> tuple[Node, Node, Node]:
    """Rows of class, score and box; their places among all boxes; and how many each image has."""
    images, classes, size = scores.shape
    most = images * _at_most(how.most_in_image, classes * _at_most(how.most_in_class, size))
    room: list[tuple[Shape, str]] = [
        ((most, 6), boxes.dtype),
        ((most, 1), "int32"),
        ((images,), "int32"),
    ]
    rows, places, counts = _call("detect", ir.typed((boxes, scores)), room, how=how)
    total = ir.measure(ir.reduce("sum", ir.cast(counts, "int64"), [0]), count)
    return _first(rows, total), _first(places, total), counts


def _at_most(limit: int, size: Size) -> Any:
    return size if limit < 0 else apply("min", limit, size)


def _call(
    op: str, inputs: Sequence[Node], room: Sequence[tuple[Shape, str]], **attrs: Any
) -> list[Node]:
    call = Node(op, inputs, (), inputs[0].dtype, room=tuple(room), **attrs)
    return [Node("result", (call,), *kind, index=index) for index, kind in enumerate(room)]


def _first(room: Node, count: Node) -> Node:
    return ir.narrow(ir.after(room, count), 0, 0, count.measures[0])


def _are_boxes(y: Node, boxes: Node, *others: Node) -> bool:
    return sizes_of(boxes)[-1] == 4


define("compact", Kind.KERNEL, lambda y, mask: mask.ndim == 1, no_gradient, takes_empty=True)
define("suppress", Kind.KERNEL, _are_boxes, no_gradient, takes_empty=True)
define("detect", Kind.KERNEL, _are_boxes, no_gradient, takes_empty=True)
