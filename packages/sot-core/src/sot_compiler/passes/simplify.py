"""Rewrites that need to see one node only: sharing, folding of views, and strength reduction.

None of them changes what happens to NaN, to infinity or to the sign of zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import FLOATS, Kind, Node, beneath_views, same_shape, topological
from sot_compiler.ir.dtypes import arithmetic
from sot_compiler.ir.symbols import Expr, estimate, same, surely
from sot_compiler.views import SHORT_AXIS

Rule = Callable[[Node], "Node | None"]


def simplify(roots: Sequence[Node], special: Rule | None = None) -> list[Node]:
    """Equivalent nodes, with no notion of gradients left, and every failure a "checked" node.

    ``special`` may give the replacement of an original node, in terms of original nodes.
    """
    done: dict[Node, Node] = {}
    interned: dict[Any, Node] = {}

    def visit(root: Node) -> Node:
        for node in topological([root], done):
            if node in done:
                continue
            replacement = special(node) if special else None
            if replacement is not None and replacement is not node:
                done[node] = visit(replacement)
                continue
            result = simplified(node, tuple(done[each] for each in node.inputs))
            done[node] = done[result] = result
        return done[root]

    def simplified(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.kind is Kind.MARK or node.op == "input":
            return inputs[0] if inputs else node
        key = node.op, inputs, repr((node.shape, node.dtype, node.attrs))
        if key not in interned:
            result = node if inputs == node.inputs else node.with_inputs(inputs)
            rules = *_RULES.get(node.kind, ()), *_RULES.get(node.op, ())
            simpler = next((each for rule in rules if (each := rule(result)) is not None), None)
            interned[key] = result if simpler is None else visit(simpler)
        return interned[key]

    return [visit(root) for root in roots]


def constant_value(node: Node) -> Any:
    """The plain number that every element is, or else ``None``."""
    source = beneath_views(node)
    value = source.attrs["value"] if source.op == "constant" else None
    return None if isinstance(value, Expr) else value


_RULES: dict[str | Kind, list[Rule]] = {}


def _rewrites(*keys: str | Kind) -> Callable[[Rule], Rule]:
    """Registers a rule for primitives, by name or by kind. The first rule that applies is taken."""

    def register(rule: Rule) -> Rule:
        for key in keys:
            _RULES.setdefault(key, []).append(rule)
        return rule

    return register


@_rewrites(
    Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CUMULATIVE, Kind.SCATTER, "constant", "pad", "matmul"
)
def _in_arithmetic_dtype(node: Node) -> Node | None:
    """A dtype that is only for storage is widened before each operation, and rounded after it."""
    dtypes = {each.dtype for each in (node, *node.inputs)}
    wide = {arithmetic(dtype) for dtype in dtypes}
    if (
        wide == dtypes
        or "epilogue" in node.attrs
        or (node.op == "cast" and len(wide) < len(dtypes))
    ):
        return None
    inputs = [ir.cast(each, arithmetic(each.dtype)) for each in node.inputs]
    return ir.cast(
        Node(node.op, inputs, node.shape, arithmetic(node.dtype), **node.attrs), node.dtype
    )


@_rewrites(Kind.VIEW)
def _view_of_view(node: Node) -> Node | None:
    source = node.inputs[0]
    if source.op == "broadcast" and (base := beneath_views(source)).ndim == 0:
        return ir.broadcast(base, node.shape)
    if node.op == source.op == "reshape":
        return ir.reshape(source.inputs[0], node.shape)
    if node.op == source.op == "permute":
        return ir.permute(source.inputs[0], [source.attrs["axes"][a] for a in node.attrs["axes"]])
    if node.op == source.op == "broadcast":
        return ir.broadcast(source.inputs[0], node.shape)
    return None


@_rewrites(Kind.ELEMENTWISE)
def _broadcast_last(node: Node) -> Node | None:
    """Work that is the same all along an axis is done once."""
    if any(each.op != "broadcast" for each in node.inputs):
        return None
    sources = [each.inputs[0] for each in node.inputs]
    shape = ir.broadcast_shapes(*(source.shape for source in sources))
    if same_shape(shape, node.shape):
        return None
    inputs = [ir.broadcast(source, shape) for source in sources]
    return ir.broadcast(Node(node.op, inputs, shape, node.dtype), node.shape)


@_rewrites("mul", "div")
def _by_one(node: Node) -> Node | None:
    left, right = node.inputs
    if constant_value(right) == 1:
        return left
    return right if node.op == "mul" and constant_value(left) == 1 else None


@_rewrites("pow")
def _whole_power(node: Node) -> Node | None:
    x, exponent = node.inputs[0], constant_value(node.inputs[1])
    if exponent not in (1, 2, 3, 4, -1):
        return None
    return 1 / x if exponent == -1 else functools.reduce(Node.__mul__, [x] * int(exponent))


@_rewrites("div", "rem")
def _check_divisor(node: Node) -> Node | None:
    left, right = node.inputs
    if node.dtype in FLOATS or constant_value(right) or beneath_views(right).op == "checked":
        return None
    return ir.elementwise(node.op, left, ir.checked(right, right.ne(0)))


@_rewrites("gather", "scatter")
def _check_indices(node: Node) -> Node | None:
    if not node.may_fail:
        return None
    first = 1 if node.op == "gather" else 2
    inputs = list(node.inputs[:first])
    for index, size in zip(node.inputs[first:], node.inputs[0].shape):
        source = beneath_views(index)
        is_safe = source.op == "iota" and surely(source.size <= size)
        inputs.append(index if is_safe else ir.checked(index, (index >= 0) & (index < size)))
    return node.with_inputs(inputs, in_range=True)


@_rewrites("argmax", "argmin")
def _first_extreme(node: Node) -> Node | None:
    (x,), (axis,) = node.inputs, node.attrs["axes"]
    length = x.shape[axis]
    dtype = "int32" if length < 1 << 31 else "int64"
    places = ir.reshape(ir.iota(length, dtype), [length] + [1] * (x.ndim - axis - 1))
    is_extreme = x.eq(ir.reduce(node.op[3:], x, [axis])) | x.ne(x)
    return ir.cast(ir.reduce("min", ir.where(is_extreme, places, length), [axis]), "int64")


@_rewrites("sum", "prod", "max", "min")
def _short_reduction(node: Node) -> Node | None:
    """A few neighbours are combined one by one, so that another axis can be vectorised."""
    x = node.inputs[0]
    axes = [axis for axis in node.attrs["axes"] if not same(x.shape[axis], 1)]
    if len(axes) < len(node.attrs["axes"]):
        return ir.reduce(node.op, x, axes)
    if axes != [x.ndim - 1] or not surely(x.shape[-1] <= SHORT_AXIS) or estimate(x.shape) < 256:
        return None
    starts = ([0] * axes[0] + [start] for start in range(int(x.shape[-1])))
    parts = [ir.strided_slice(x, start, node.shape, [1] * x.ndim) for start in starts]
    op = node.primitive.combines
    return functools.reduce(lambda left, right: ir.elementwise(op, left, right), parts)


@_rewrites(Kind.CUMULATIVE)
def _single_term(node: Node) -> Node | None:
    return node.inputs[0] if same(node.shape[node.attrs["axis"]], 1) else None
