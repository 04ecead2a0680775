"""The primitives: a few pure operations that statements and their gradients are lowered to.

Nodes have shapes but no strides: the backend chooses every layout. Each function here is the
shape rule of one primitive, and a node's ``attrs`` are named after that function's parameters.
Sizes and constants may be symbolic, so call these inside ``symbols.recording()``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, Union

from sot_compiler.ir.symbols import Number, Size, same

Shape = tuple[Size, ...]
Operand = Union["Node", Number]

FLOATS = ("float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
DTYPES = (*FLOATS, *INTEGERS, "bool")

FLOAT_FUNCTIONS = frozenset({
    "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt", "sigmoid", "tanh", "erf",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "floor",
    "ceil", "trunc", "round", "rint", "pow", "atan2", "copysign",
})  # fmt: skip
"""As in C: ``round`` takes halves away from zero, and ``rint`` to the even neighbour."""
ARITHMETIC = frozenset({
    "neg", "abs", "add", "sub", "mul", "div", "rem", "maximum", "minimum", "not", "and", "or",
    "xor", "shl", "shr",
})  # fmt: skip
"""``div`` and ``rem`` truncate on integers, as in C, and fail on a zero divisor. ``maximum`` and
``minimum`` pass NaN on. ``not``, ``and``, ``or`` and ``xor`` are logical on bool, else bitwise."""
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
ELEMENTWISE = FLOAT_FUNCTIONS | ARITHMETIC | COMPARISONS | {"cast", "where", "checked"}
VIEWS = frozenset({"reshape", "permute", "broadcast", "slice"})
REDUCTIONS = frozenset({"sum", "prod", "max", "min", "argmax", "argmin"})


class Unlowerable(Exception):
    """The primitives cannot express this, for the reason given, so it is replayed."""


class Node:
    """One tensor, defined by a primitive. ``==`` is identity; compare values with ``eq``."""

    __slots__ = ("attrs", "dtype", "inputs", "op", "shape")

    def __init__(
        self, op: str, inputs: Iterable[Node], shape: Iterable[Size], dtype: str, /, **attrs: Any
    ) -> None:
        self.op, self.inputs, self.attrs = op, tuple(inputs), attrs
        self.shape: Shape = tuple(shape)
        self.dtype = dtype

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

    def _binary(op: str, reflected: bool = False) -> Callable[[Node, Operand], Node]:  # type: ignore[misc]
        def method(self: Node, other: Operand) -> Node:
            return elementwise(op, other, self) if reflected else elementwise(op, self, other)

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
        return elementwise("neg", self)

    def __abs__(self) -> Node:
        return elementwise("abs", self)

    def __invert__(self) -> Node:
        return elementwise("not", self)

    def __matmul__(self, other: Node) -> Node:
        return matmul(self, other)


def topological(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, each after its inputs, short of the known nodes."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in done and node not in known:
            stack.append((node, True))
            stack += [(part, False) for part in reversed(node.inputs) if part not in done]
    return list(done)


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Whether two shapes are equal whatever the symbols are."""
    return len(left) == len(right) and all(map(same, left, right))


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unlowerable(reason)


# Sources


def placeholder(shape: Sequence[Size], dtype: str, name: str = "") -> Node:
    """An input."""
    return Node("input", (), shape, dtype, name=name)


def drawn(shape: Sequence[Size], dtype: str, function: Callable[..., Any], *args: Any) -> Node:
    """An input that is made before each run, as ``function(*args)`` with the symbols' values."""
    return Node("input", (), shape, dtype, name="", recipe=(function, args))


def opaque(shape: Sequence[Size], dtype: str, *, is_fallible: bool = False) -> Node:
    """A result of which only the shape is known, so its statement is replayed."""
    node = Node("opaque", (), shape, dtype)
    return checked(node, constant(True, "bool")) if is_fallible else node


def scratch() -> Node:
    """A result that holds a kernel's working state, which its callers drop."""
    return Node("scratch", (), (), "bool")


def constant(value: Number, dtype: str, shape: Sequence[Size] = ()) -> Node:
    """One number, converted to ``dtype`` as C does, everywhere in ``shape``."""
    return broadcast(Node("constant", (), (), dtype, value=value), shape)


def iota(size: Size, dtype: str = "int64") -> Node:
    """0, 1, ..., size - 1."""
    return cast(Node("iota", (), (size,), "int64"), dtype)


# Elementwise work. A node's inputs all have its shape: these functions broadcast them.


def elementwise(op: str, *operands: Operand) -> Node:
    """Nothing is promoted: nodes must share one dtype, which plain numbers take."""
    require(op in ELEMENTWISE, f"{op} is no primitive")
    nodes = _aligned(_typed(operands))
    dtype = nodes[0].dtype
    require(op not in FLOAT_FUNCTIONS or dtype in FLOATS, f"{op} of {dtype} is not compiled")
    return Node(op, nodes, nodes[0].shape, "bool" if op in COMPARISONS else dtype)


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Node("cast", (x,), x.shape, dtype)


def copy(x: Node) -> Node:
    """``x``, for a backward pass that must not notice a later write to it."""
    return Node("cast", (x,), x.shape, x.dtype)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    """At least one of the two choices must be a node."""
    nodes = _aligned([cast(condition, "bool"), *_typed((if_true, if_false))])
    return Node("where", nodes, nodes[0].shape, nodes[1].dtype)


def checked(x: Node, is_valid: Node) -> Node:
    """``x``, but the run fails unless ``is_valid`` holds everywhere."""
    nodes = _aligned([x, is_valid])
    return Node("checked", nodes, nodes[0].shape, x.dtype)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif not same(size, 1) and size != result[axis]:
                require(size == 1 or result[axis] == 1, "the shapes do not broadcast")
                result[axis] = result[axis] if size == 1 else size
    return tuple(result)


def _typed(operands: Sequence[Operand]) -> list[Node]:
    dtype, *others = {each.dtype for each in operands if isinstance(each, Node)}
    require(not others, "the operands' dtypes differ")
    return [each if isinstance(each, Node) else constant(each, dtype) for each in operands]


def _aligned(nodes: Sequence[Node]) -> list[Node]:
    shape = broadcast_shapes(*(node.shape for node in nodes))
    return [broadcast(node, shape) for node in nodes]


# Rearranging. Axes are never negative, and no size is -1.


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    if same_shape(x.shape, shape):
        return x
    result = Node("reshape", (x,), shape, x.dtype)
    require(result.size == x.size, "a reshape changes the number of elements")
    return result


def permute(x: Node, axes: Sequence[int]) -> Node:
    if list(axes) == list(range(x.ndim)):
        return x
    return Node("permute", (x,), [x.shape[axis] for axis in axes], x.dtype, axes=tuple(axes))


def swap_last(x: Node) -> Node:
    return permute(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    """As NumPy's ``broadcast_to``. The node's input has its rank, with 1 where it repeats."""
    require(x.ndim <= len(shape), "the shapes do not broadcast")
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    kept = [not same(old, 1) and bool(old == new) for old, new in zip(sizes, shape)]
    require(
        all(is_kept or old == 1 for is_kept, old in zip(kept, sizes)), "the shapes do not broadcast"
    )
    fitted = [new if is_kept else 1 for is_kept, new in zip(kept, shape)]
    x = x if same_shape(x.shape, fitted) else Node("reshape", (x,), fitted, x.dtype)
    return x if same_shape(x.shape, shape) else Node("broadcast", (x,), shape, x.dtype)


def strided_slice(
    x: Node, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]
) -> Node:
    """``result[i] = x[starts + i * steps]``, which must be in range. Steps may be negative."""
    if same_shape(x.shape, shape) and all(same(s, 0) for s in starts) and set(steps) <= {1}:
        return x
    return Node("slice", (x,), shape, x.dtype, starts=tuple(starts), steps=tuple(steps))


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """A slice along one axis."""
    starts: list[Size] = [0] * x.ndim
    shape, steps = list(x.shape), [1] * x.ndim
    starts[axis], shape[axis], steps[axis] = start, length, step
    return strided_slice(x, starts, shape, steps)


def flip(x: Node, axes: Container[int]) -> Node:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return strided_slice(x, starts, x.shape, [-1 if axis in axes else 1 for axis in range(x.ndim)])


def pad(
    x: Node, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int], value: Number = 0
) -> Node:
    """The slice's inverse: ``result[starts + i * steps] = x[i]``, and ``value`` elsewhere."""
    if backwards := [axis for axis, step in enumerate(steps) if step < 0]:
        firsts = [s + (n - 1) * min(step, 0) for s, n, step in zip(starts, x.shape, steps)]
        return pad(flip(x, backwards), firsts, shape, [abs(step) for step in steps], value)
    if same_shape(x.shape, shape) and set(steps) <= {1}:
        return x
    return Node("pad", (x,), shape, x.dtype, starts=tuple(starts), steps=tuple(steps), value=value)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first, *rest = _typed(parts)
    shape = list(first.shape)
    for index, part in enumerate(parts := list(parts)):
        shape[axis] = part.shape[axis]
        require(part.ndim == first.ndim and list(part.shape) == shape, "the parts' shapes differ")
        parts[index] = reshape(part, shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Node("concat", parts, shape, first.dtype, axis=axis) if rest else first


def gather(x: Node, indices: Sequence[Node], *, in_range: bool = False) -> Node:
    """``x[tuple(indices)]``: the indices broadcast together and select along the first axes.

    The run fails on an index outside ``range(size)``, so rules wrap negative ones first.
    ``in_range`` promises that there is none.
    """
    indices = _aligned([cast(index, "int64") for index in indices])
    shape = indices[0].shape + x.shape[len(indices) :]
    return Node("gather", (x, *indices), shape, x.dtype, **({"in_range": True} if in_range else {}))


def scatter(
    x: Node, indices: Sequence[Node], updates: Node, *, add: bool, in_range: bool = False
) -> Node:
    """A copy of ``x`` after ``x[tuple(indices)] = updates`` or ``+=``, element by element in order.

    The indices are as for ``gather``. The node's inputs are ``(x, updates, *indices)``.
    """
    target = gather(x, indices, in_range=in_range)
    updates = broadcast(_typed((x, updates))[1], target.shape)
    inputs = x, updates, *target.inputs[1:]
    return Node("scatter", inputs, x.shape, x.dtype, add=add, **target.attrs)


# Reductions


def reduce(op: str, x: Node, axes: Iterable[int], *, keepdim: bool = True) -> Node:
    """The node itself keeps the axes, with size 1.

    ``max`` and ``min`` pass NaN on, and on bool are "any" and "all". ``argmax`` and ``argmin``
    take one axis, and give the first extreme as int64.
    """
    axes = tuple(sorted(axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    dtype = "int64" if op.startswith("arg") else x.dtype
    result = Node(op, (x,), shape, dtype, axes=axes) if axes else x
    kept = [size for axis, size in enumerate(shape) if keepdim or axis not in axes]
    return reshape(result, kept)


def cumsum(x: Node, axis: int) -> Node:
    return Node("cumsum", (x,), x.shape, x.dtype, axis=axis)


# Gradients. Both primitives have the value of their first input.


def detach(x: Node) -> Node:
    return Node("detach", (x,), x.shape, x.dtype)


def with_gradient(
    value: Node,
    sources: Sequence[Node],
    backward: Callable[[Node], Sequence[Node | None]],
    **marks: Any,
) -> Node:
    """``value``, whose gradient goes only to ``sources``, as ``backward(gradient)`` says.

    ``marks`` tell the backend what it computes: ``softmax=axis``.
    """
    inputs = value, *sources
    return Node("with_gradient", inputs, value.shape, value.dtype, backward=backward, **marks)


# Hand-written kernels. Images are [batch, channels, height, width], whatever their layout.


def matmul(left: Node, right: Node) -> Node:
    """``[..., m, k] @ [..., k, n]``. The node's inputs have the same batch axes."""
    require(_typed((left, right))[0].dtype in FLOATS, f"matmul of {left.dtype} is not compiled")
    require(left.shape[-1] == right.shape[-2], "the inner sizes differ")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    inputs = [broadcast(each, batch + each.shape[-2:]) for each in (left, right)]
    return Node("matmul", inputs, (*batch, left.shape[-2], right.shape[-1]), left.dtype)


class Window(NamedTuple):
    """How a filter slides over height and width. The output's size implies the far padding."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    """Above, and on the left."""
    dilation: tuple[int, int] = (1, 1)


def conv(x: Node, weight: Node, window: Window, groups: int, output_size: Sequence[Size]) -> Node:
    """``weight`` is [output channels, input channels / groups, height, width]."""
    shape = (x.shape[0], weight.shape[0], *output_size)
    return Node("conv", _typed((x, weight)), shape, x.dtype, window=window, groups=groups)


def conv_input_grad(grad: Node, weight: Node, window: Window, groups: int, shape: Shape) -> Node:
    """The gradient of ``conv`` for an ``x`` of that shape; also the transposed convolution."""
    inputs = _typed((grad, weight))
    return Node("conv_input_grad", inputs, shape, grad.dtype, window=window, groups=groups)


def conv_weight_grad(grad: Node, x: Node, window: Window, groups: int) -> Node:
    shape = (grad.shape[1], x.shape[1] // groups, *window.size)
    return Node("conv_weight_grad", _typed((grad, x)), shape, x.dtype, window=window, groups=groups)


def pool(kind: str, x: Node, window: Window, output_size: Sequence[Size]) -> Node:
    """The "max" or "sum" of each window's part inside the image. Rules divide for an average."""
    return Node("pool", (x,), (*x.shape[:2], *output_size), x.dtype, kind=kind, window=window)


def pool_grad(kind: str, grad: Node, x: Node, window: Window) -> Node:
    """For "max", a window's gradient goes to its first maximum. "sum" has no input ``x``."""
    inputs = (grad, x) if kind == "max" else (grad,)
    return Node("pool_grad", inputs, x.shape, x.dtype, kind=kind, window=window)


def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: float, causal: bool
) -> tuple[Node, Node]:
    """``softmax(query @ key.T * scale + mask) @ value``, and each row's logsumexp.

    All are [batch, heads, length, features], with the same heads. The mask is added, and gets no
    gradient. With ``causal``, query ``i`` sees the keys up to ``i``.
    """
    rows = query.shape[:3]
    masks = [] if mask is None else [broadcast(mask, (*rows, key.shape[2]))]
    inputs = _typed((query, key, value, *masks))
    call = Node("attention", inputs, (), query.dtype, scale=scale, causal=causal)
    return _result(call, 0, (*rows, value.shape[3])), _result(call, 1, rows)


def attention_grad(call: Node, grad: Node) -> tuple[Node, ...]:
    """The gradients of query, key and value, for an "attention" node and its output's gradient.

    The new node's inputs are ``(grad, output, logsumexp, query, key, value[, mask])``.
    """
    saved = _result(call, 0, grad.shape), _result(call, 1, grad.shape[:3])
    grads = Node("attention_grad", (grad, *saved, *call.inputs), (), grad.dtype, **call.attrs)
    return tuple(_result(grads, index, each.shape) for index, each in enumerate(call.inputs[:3]))


def _result(call: Node, index: int, shape: Shape) -> Node:
    """One output of a primitive that has several, and so has no value of its own."""
    return Node("result", (call,), shape, call.dtype, index=index)
