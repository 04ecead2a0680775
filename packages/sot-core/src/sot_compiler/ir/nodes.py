"""A node is one tensor, defined by a primitive. A primitive is a record for passes to ask."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import itertools
import math
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Optional, Union

from sot_compiler import ir
from sot_compiler.ir.symbols import Number, Size, Symbol, hint, same

Shape = tuple[Size, ...]
NodeOrNumber = Union["Node", Number]
Rule = Callable[..., Sequence[Optional["Node"]]]
"""``rule(gradient, node, *node.inputs)`` gives the gradients of the node's first inputs."""


class Kind(enum.Enum):
    SOURCE = "it has no inputs"
    ELEMENTWISE = "each element follows from the inputs' elements in the same place"
    VIEW = "its elements are its input's, at affine indices"
    MOVE = "each element is one of its inputs', or a constant"
    SCATTER = "a copy with some elements changed, in order"
    REDUCTION = "it combines the elements along some axes"
    CUMULATIVE = "it gives each partial result of a reduction"
    KERNEL = "it is a step of its own, on operands in memory"
    RESULT = "one of a kernel's several outputs"
    MARK = "it is its first input, with another gradient"

    __hash__ = object.__hash__  # An enum would hash its name, in Python.


_INLINED = (Kind.SOURCE, Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVE)


@dataclass(frozen=True)
class Primitive:
    name: str
    kind: Kind
    fits: Callable[..., bool]
    """The shape rule: whether ``(node, *node.inputs)`` go together, at the traced call's sizes."""
    gradient: Rule | None
    """Without one, it is that of ``expand``. Without either, asking for it is an error."""
    cost: int = 0
    """Roughly, the cycles that one vector takes in a loop."""
    combines: str = ""
    """For a reduction or a running one, the elementwise primitive that joins two terms."""
    expand: Callable[..., Sequence[Node]] | None = None
    """``expand(node, *node.inputs)`` gives the node's results in simpler primitives."""
    has_effect: bool = False
    """It may fail or set a size, so it is computed even if nothing uses its value."""
    takes_empty: bool = False
    """It copes with an empty operand. Other kernels and reductions see sizes of 1 or more."""
    may_fail: Callable[..., bool] | None = None
    """``may_fail(node, *node.inputs)`` says whether some values of the operands are an error."""
    is_comparison: bool = False
    """It gives bool, whatever the dtype of its operands."""
    same_dtype: Callable[..., Sequence[Node]] | None = None
    """``same_dtype(node, *node.inputs)`` lists the nodes that must share one, for the verifier."""
    is_computed: bool = True
    """Otherwise no code can give its value: it is an input, or only its shape is known."""
    indexes_first: bool = False
    """It reads its first input at computed places, so that input has to be in memory."""
    keeps_axes: bool = False
    """Each axis of its result is that axis of its inputs, so one layout suits them all."""
    bodies: tuple[str, ...] = ()
    """The attributes that hold functions which it runs."""
    is_piecewise: bool = False
    """Its inputs fill separate parts of its result, so a loop that inlines it is cut in pieces."""
    flops: Callable[..., Size] | None = None
    """``flops(node, *node.inputs)`` counts the arithmetic of a product, for profiles."""


PRIMITIVES: dict[str, Primitive] = {}


def define(
    name: str, kind: Kind, fits: Callable[..., bool], gradient: Rule | None, **more: Any
) -> None:
    PRIMITIVES[name] = Primitive(name, kind, fits, gradient, **more)


def no_gradient(*nodes: Node) -> Sequence[Node]:
    """The rule of a primitive at which gradients stop."""
    return ()


class Unlowerable(Exception):
    """The primitives cannot express this, for the reason given, so it is replayed."""


_serials = itertools.count()
_origin: contextvars.ContextVar[Any] = contextvars.ContextVar("origin", default=None)


@contextlib.contextmanager
def attributed_to(origin: Any) -> Iterator[None]:
    """Gives the nodes that are made meanwhile that origin. Otherwise they have an input's."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


class Node:
    """It never changes. ``==`` is identity; compare values with ``eq``."""

    __slots__ = ("attrs", "dtype", "inputs", "kind", "op", "origin", "serial", "shape")
    op: str
    kind: Kind
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: str
    attrs: Mapping[str, Any]
    serial: int
    """It grows in the order in which nodes are made."""
    origin: Any
    """What it was made for, as far as that is known. Only a profile looks at it."""

    def __init__(
        self, op: str, inputs: Iterable[Node], shape: Iterable[Size], dtype: str, /, **attrs: Any
    ) -> None:
        inputs, origin = tuple(inputs), _origin.get()
        for each in inputs:
            origin = origin or each.origin
        _fill(self, op, inputs, tuple(shape), dtype, types.MappingProxyType(attrs), origin)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a node cannot be changed: make another, and substitute it")

    def with_inputs(self, inputs: Iterable[Node], **attrs: Any) -> Node:
        node = Node.__new__(Node)
        merged = types.MappingProxyType({**self.attrs, **attrs}) if attrs else self.attrs
        _fill(node, self.op, tuple(inputs), self.shape, self.dtype, merged, self.origin)
        return node

    @property
    def primitive(self) -> Primitive:
        return PRIMITIVES[self.op]

    @property
    def is_always_stored(self) -> bool:
        """Otherwise a loop that needs the node can compute it."""
        return self.kind not in _INLINED or self.primitive.has_effect

    @property
    def may_fail(self) -> bool:
        """Whether running it can end in an error, as for an index that is out of range."""
        rule = self.primitive.may_fail
        return self.primitive.has_effect or (rule is not None and rule(self, *self.inputs))

    @property
    def bodies(self) -> dict[str, ir.Function]:
        """The functions that it runs, by the names of their attributes."""
        names = PRIMITIVES[self.op].bodies
        return {name: self.attrs[name] for name in names} if names else {}

    @property
    def measures(self) -> tuple[Symbol, ...]:
        """The sizes that only running it tells."""
        return self.attrs.get("measures", ())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a node's value is not known until the graph runs")

    def _binary(op: str, reflected: bool = False) -> Callable[[Node, NodeOrNumber], Node]:  # type: ignore[misc]
        def method(self: Node, other: NodeOrNumber) -> Node:
            return ir.elementwise(op, other, self) if reflected else ir.elementwise(op, self, other)

        return method

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Node:
        return ir.elementwise("neg", self)

    def __abs__(self) -> Node:
        return ir.elementwise("abs", self)

    def __invert__(self) -> Node:
        return ir.elementwise("not", self)

    def __matmul__(self, other: Node) -> Node:
        return ir.matmul(self, other)


_set_attrs, _set_dtype, _set_inputs, _set_kind, _set_op, _set_origin, _set_serial, _set_shape = (
    vars(Node)[name].__set__ for name in Node.__slots__
)


def _fill(
    node: Node, op: str, inputs: Any, shape: Shape, dtype: str, attrs: Any, origin: Any
) -> None:
    """Through the slots' own setters, which is the quickest way past ``__setattr__``."""
    _set_op(node, op)
    _set_kind(node, PRIMITIVES[op].kind)
    _set_inputs(node, inputs)
    _set_shape(node, shape)
    _set_dtype(node, dtype)
    _set_attrs(node, attrs)
    _set_origin(node, origin)
    _set_serial(node, next(_serials))


def topological(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, each after its inputs, short of the known nodes."""
    done: dict[Node, None] = {}
    stack: list[tuple[Node, Iterator[Node]]] = []
    siblings = iter(roots)
    while True:
        for node in siblings:
            if node not in done and node not in known:
                stack.append((node, siblings))
                siblings = iter(node.inputs)
                break
        else:
            if not stack:
                return list(done)
            node, siblings = stack.pop()
            done[node] = None


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Whether two shapes are equal whatever the symbols are."""
    return left is right or (len(left) == len(right) and all(map(same, left, right)))


def sizes_of(node: Node) -> tuple[int, ...]:
    """The shape in the traced call. It assumes nothing, so it suits checks and heuristics only."""
    return tuple(map(hint, node.shape))


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unlowerable(reason)
