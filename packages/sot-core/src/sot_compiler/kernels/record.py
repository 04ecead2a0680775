"""The record that says all that the passes and the scheduler know of a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional, Protocol, Union

from sot_compiler.ir import Node, Shape
from sot_compiler.ir.symbols import Number, same
from sot_compiler.kernels.calls import Code, Epilogue, Operand
from sot_compiler.views import CHANNELS_LAST, View

Order = Optional[Sequence[int]]
"""The axes from the outermost in memory; row-major if ``None``."""


Result = Union[tuple[Shape, Order], tuple[Shape, Order, str]]
"""With a dtype, if that is not the node's."""


class Layouts(Protocol):
    """What a kernel may ask of the scheduler."""

    factors: Counter[Node]
    """How many products have the node on their right."""

    def in_memory(self, node: Node) -> View: ...
    def in_order(self, node: Node, order: Order = None) -> View: ...
    def destination(self, node: Node, order: Order = None) -> View: ...


Layout = Callable[[Node, Layouts], View]
"""Puts an input in memory as a kernel needs it."""


def strided(node: Node, layouts: Layouts) -> View:
    return layouts.in_memory(node)


def row_major(node: Node, layouts: Layouts) -> View:
    return layouts.in_order(node)


def in_rows(node: Node, layouts: Layouts) -> View:
    """With neighbours along the last axis."""
    view = layouts.in_memory(node)
    return view if same(view.strides[-1], 1) or same(view.shape[-1], 1) else layouts.in_order(node)


def channels_last(node: Node, layouts: Layouts) -> View:
    return layouts.in_order(node, CHANNELS_LAST)


def picture(node: Node, layouts: Layouts) -> View:
    """Reading across planes is slow, unless they are as few as a picture's."""
    is_few = isinstance(node.shape[1], int) and node.shape[1] <= 4
    return strided(node, layouts) if is_few else channels_last(node, layouts)


class Storage(NamedTuple):
    """Which of a kernel's tensors may be stored in bfloat16."""

    reads: bool = False
    """Its first input."""
    writes: bool = False
    """Its result, and then its addend is too."""
    is_tied: bool = False
    """Whether it is both or neither."""


WIDE, EITHER, ALIKE = Storage(), Storage(True, True), Storage(True, True, is_tied=True)


class Site(NamedTuple):
    """A node, with its operands in memory."""

    node: Node
    results: Sequence[Operand]
    inputs: Sequence[Operand]
    """Without those of the epilogue."""
    epilogue: Epilogue
    real: Callable[[Number], float | str]
    """Gives a number, which may be symbolic, as C."""


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str
    """The primitive that it computes."""
    write: Callable[[Site], Code]
    inputs: Sequence[Layout]
    """Optional inputs may be missing at the end."""
    order: Order = None
    """Of its result."""
    results: Callable[[Node], Sequence[Result]] | None = None
    """In place of ``order``, if it has several."""
    applies: Callable[[Node], bool] = lambda node: True
    pack: Callable[[Node], Sequence[Node]] | None = None
    """If given, it serves only frozen weights, and this makes what it reads in their place."""
    storage: Callable[[Node], Storage] = lambda node: WIDE
    may_overwrite_addend: Callable[[Node], bool] = lambda node: False
