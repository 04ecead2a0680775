"""Where elements live: buffers, strided views of them, and indices that are affine in loops."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sot_compiler.ir import Node, Shape, item_bytes
from sot_compiler.ir.symbols import Size, hint, product, same

CHANNELS_LAST = (0, 2, 3, 1)
SHORT_AXIS = 4
"""An innermost loop up to this long is unrolled, so that the next one can be vectorised."""
_LARGE = 1 << 18


def may_be_large(size: Size) -> bool:
    """Whether so many elements count towards the peak of memory. A symbol may grow at any call."""
    return not isinstance(size, int) or size >= _LARGE


class Home(enum.Enum):
    SCRATCH = "it lives from its first use to its last"
    PENDING = "scratch that waits to be written to an input"
    CARRIED = "a loop's state or a branch's result, whose memory is handed from buffer to buffer"
    SAVED = "a part of the block that goes from the forward pass to the backward pass"
    TENSOR = "an input or an output"


@dataclass(eq=False)
class Buffer:
    dtype: str
    size: Size
    home: Home = Home.SCRATCH
    plane: Size = 0
    """The stride of a short axis whose elements were written one by one, if there is one."""
    lies_in: Buffer | None = None
    """The buffer whose memory it uses, from ``start`` on, if it has none of its own."""
    start: Size = 0

    @property
    def root(self) -> Buffer:
        """The buffer that has the memory."""
        return self.lies_in.root if self.lies_in else self

    @property
    def start_in_root(self) -> Size:
        return self.start + self.lies_in.start_in_root if self.lies_in else 0

    @property
    def bytes(self) -> Size:
        return self.size * item_bytes(self.dtype)


class Index(NamedTuple):
    """``offset + sum(stride * variable)``, over the variables of a loop nest."""

    offset: Size
    strides: tuple[Size, ...]

    def scaled(self, factor: Size, shift: Size = 0) -> Index:
        return Index(self.offset * factor + shift, tuple(s * factor for s in self.strides))

    def span(self, sizes: Sequence[Size]) -> tuple[Size, Size]:
        """The least and the greatest value."""
        low = high = self.offset
        for stride, size in zip(self.strides, sizes):
            if hint(stride) < 0:
                low = low + stride * (size - 1)
            else:
                high = high + stride * (size - 1)
        return low, high


def flatten(indices: Sequence[Index], strides: Sequence[Size], offset: Size, depth: int) -> Index:
    """The position of an element, in a nest of ``depth`` loops."""
    total: list[Size] = [0] * depth
    for index, stride in zip(indices, strides):
        offset = offset + index.offset * stride
        for variable, step in enumerate(index.strides):
            if not same(step, 0):
                total[variable] += step * stride
    return Index(offset, tuple(total))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """``order`` lists the axes from the outermost in memory to the innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


class View(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def allocate(
        cls, shape: Shape, dtype: str, order: Sequence[int] | None = None, home: Home = Home.SCRATCH
    ) -> View:
        return cls(Buffer(dtype, product(shape), home), shape, dense_strides(shape, order))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        triples = zip(self.shape, self.strides, dense_strides(self.shape, order))
        return all(same(size, 1) or same(mine, wanted) for size, mine, wanted in triples)

    def order_if_whole(self) -> list[int] | None:
        """The order of its axes in memory, if it has each element of its buffer once."""
        order = sorted(range(len(self.shape)), key=lambda axis: -hint(self.strides[axis]))
        is_whole = same(self.offset, 0) and same(product(self.shape), self.buffer.size)
        return order if is_whole and self.is_dense(order) else None

    def innermost(self) -> int | None:
        """The axis along which elements are neighbours."""
        pairs = enumerate(zip(self.shape, self.strides))
        return next((a for a, (size, step) in pairs if same(step, 1) and not same(size, 1)), None)

    def sliced(self, starts: Sequence[Size], shape: Shape, steps: Sequence[int]) -> View:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides))
        return View(self.buffer, shape, tuple(a * b for a, b in zip(self.strides, steps)), offset)

    def reshaped(self, shape: Shape) -> View | None:
        """``None`` if no strides can describe the result."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides):
            if runs and same(runs[-1][1], stride * size):
                runs[-1] = runs[-1][0] * size, stride
            elif not same(size, 1):
                runs.append((size, stride))
        strides: list[Size] = []
        taken: Size = 1
        for size in reversed(shape):
            strides.append(runs[-1][1] * taken if runs else 1)
            taken = taken * size
            if runs and same(taken, runs[-1][0]):
                taken = 1
                runs.pop()
        if not runs:
            return View(self.buffer, shape, tuple(strides[::-1]), self.offset)
        # The sizes may be equal only by assumption, as `n` and `2 * (n // 2)` can be.
        return self._replace(shape=shape, strides=dense_strides(shape)) if self.is_dense() else None

    def through(self, node: Node) -> View | None:
        """The result of a view primitive whose input is this."""
        if node.op == "reshape":
            return self.reshaped(node.shape)
        if node.op == "slice":
            return self.sliced(node.attrs["starts"], node.shape, node.attrs["steps"])
        if node.op == "permute":
            strides = tuple(self.strides[axis] for axis in node.attrs["axes"])
        else:
            strides = tuple(0 if same(n, 1) else s for n, s in zip(self.shape, self.strides))
        return View(self.buffer, node.shape, strides, self.offset)
