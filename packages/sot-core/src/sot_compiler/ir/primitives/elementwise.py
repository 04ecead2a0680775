"""Work on each element. A node's inputs all have its shape: these functions broadcast them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir.dtypes import arithmetic, is_float
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    NodeOrNumber,
    Rule,
    define,
    no_gradient,
    require,
    sizes_of,
)


def elementwise(op: str, *operands: NodeOrNumber) -> Node:
    """Nothing is promoted: nodes must share one dtype, which plain numbers take."""
    require(op in ELEMENTWISE, f"{op} is no primitive")
    nodes = aligned(typed(operands))
    dtype = nodes[0].dtype
    require(op not in FLOAT_FUNCTIONS or is_float(dtype), f"{op} of {dtype} is not compiled")
    return Node(op, nodes, nodes[0].shape, "bool" if op in COMPARISONS else dtype)


def cast(x: Node, dtype: str) -> Node:
    if x.dtype == dtype:
        return x
    # A dtype that is only stored converts to and from its arithmetic, and nothing else.
    for middle in (arithmetic(x.dtype), arithmetic(dtype)):
        if middle not in (x.dtype, dtype):
            return cast(cast(x, middle), dtype)
    return Node("cast", (x,), x.shape, dtype)


def copy(x: Node) -> Node:
    """``x``, for a backward pass that must not notice a later write to it."""
    return Node("cast", (x,), x.shape, x.dtype)


def where(condition: Node, if_true: NodeOrNumber, if_false: NodeOrNumber) -> Node:
    """At least one of the two choices must be a node."""
    nodes = aligned([cast(condition, "bool"), *typed((if_true, if_false))])
    return Node("where", nodes, nodes[0].shape, nodes[1].dtype)


def checked(x: Node, is_valid: Node) -> Node:
    """``x``, but the run fails unless ``is_valid`` holds everywhere."""
    nodes = aligned([x, is_valid])
    return Node("checked", nodes, nodes[0].shape, x.dtype)


def typed(operands: Sequence[NodeOrNumber]) -> list[Node]:
    dtype, *others = {each.dtype for each in operands if isinstance(each, Node)}
    require(not others, "the operands' dtypes differ")
    return [each if isinstance(each, Node) else ir.constant(each, dtype) for each in operands]


def aligned(nodes: Sequence[Node]) -> list[Node]:
    shape = ir.broadcast_shapes(*(node.shape for node in nodes))
    return [ir.broadcast(node, shape) for node in nodes]


def _fits(y: Node, *inputs: Node) -> bool:
    return all(sizes_of(each) == sizes_of(y) for each in inputs)


def _define(name: str, gradient: Rule, cost: int, **more: Any) -> frozenset[str]:
    more.setdefault("same_dtype", lambda *nodes: nodes)
    define(name, Kind.ELEMENTWISE, _fits, gradient, cost=cost, keeps_axes=True, **more)
    return frozenset([name])


def _family(cost: int, **gradients: Rule) -> frozenset[str]:
    for name, gradient in gradients.items():
        _define(name, gradient, cost)
    return frozenset(gradients)


def _may_divide_by_zero(y: Node, dividend: Node, divisor: Node) -> bool:
    source = ir.beneath_views(divisor)
    return not is_float(y.dtype) and not (source.op == "constant" and source.attrs["value"])


def _flat(g: Node, y: Node, x: Node) -> list[Node]:
    return [ir.zeros_like(x)]


def _extremum(g: Node, first_wins: Node, second_wins: Node, tie: Node) -> list[Node]:
    """NaN neither wins nor ties."""
    shared = where(tie, g * 0.5, 0)
    return [where(first_wins, g, shared), where(second_wins, g, shared)]


def power_slopes(g: Node, y: Node, base: Node, exponent: Node) -> list[Node]:
    return [g * exponent * base ** (exponent - 1), g * _of("log", base) * y]


def _pow(g: Node, y: Node, base: Node, exponent: Node) -> list[Node]:
    by_base, by_exponent = power_slopes(g, y, base, exponent)
    return [where(exponent.eq(0), 0, by_base), where(base.eq(0) & (exponent >= 0), 0, by_exponent)]


_of = elementwise

FLOAT_FUNCTIONS = (
    _family(1, floor=_flat, ceil=_flat, trunc=_flat, rint=_flat)
    | _family(5, sqrt=lambda g, y, x: [g * 0.5 / y])
    | _family(8, rsqrt=lambda g, y, x: [g * -0.5 * y * y * y])
    | _family(
        16,
        round=_flat,
        exp=lambda g, y, x: [g * y],
        expm1=lambda g, y, x: [g * y + g],
        log=lambda g, y, x: [g / x],
        log1p=lambda g, y, x: [g / (x + 1)],
        log2=lambda g, y, x: [g / (x * math.log(2))],
        log10=lambda g, y, x: [g / (x * math.log(10))],
        sigmoid=lambda g, y, x: [g * y * (1 - y)],
        tanh=lambda g, y, x: [g * (1 - y * y)],
        erf=lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * _of("exp", -(x * x))],
        sin=lambda g, y, x: [g * _of("cos", x)],
        cos=lambda g, y, x: [-g * _of("sin", x)],
        tan=lambda g, y, x: [g * (1 + y * y)],
        asin=lambda g, y, x: [g / _of("sqrt", 1 - x * x)],
        acos=lambda g, y, x: [-g / _of("sqrt", 1 - x * x)],
        atan=lambda g, y, x: [g / (1 + x * x)],
        sinh=lambda g, y, x: [g * _of("cosh", x)],
        cosh=lambda g, y, x: [g * _of("sinh", x)],
        asinh=lambda g, y, x: [g / _of("sqrt", x * x + 1)],
        acosh=lambda g, y, x: [g / _of("sqrt", x * x - 1)],
        atanh=lambda g, y, x: [g / (1 - x * x)],
        pow=_pow,
        atan2=lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)],
        copysign=lambda g, y, a, b: [where(a.eq(0), 0, g * (y / a)), ir.zeros_like(b)],
    )
)
"""As in C: ``round`` takes halves away from zero, and ``rint`` to the even neighbour."""

_ARITHMETIC = (
    _family(
        1,
        neg=lambda g, y, x: [-g],
        abs=lambda g, y, x: [where(x > 0, g, where(x < 0, -g, where(x.eq(0), 0, x)))],
        add=lambda g, y, a, b: [g, g],
        sub=lambda g, y, a, b: [g, -g],
        mul=lambda g, y, a, b: [g * b, g * a],
        maximum=lambda g, y, a, b: _extremum(g, a > b, a < b, a.eq(b)),
        minimum=lambda g, y, a, b: _extremum(g, a < b, a > b, a.eq(b)),
    )
    | _define("div", lambda g, y, a, b: [g / b, -g * (y / b)], 4, may_fail=_may_divide_by_zero)
    | _define(
        "rem", lambda g, y, a, b: [g, -g * _of("trunc", a / b)], 16, may_fail=_may_divide_by_zero
    )
    | _family(1, **dict.fromkeys(("not", "and", "or", "xor", "shl", "shr"), no_gradient))
)
"""``div`` and ``rem`` truncate on integers, as in C, and fail on a zero divisor. ``maximum`` and
``minimum`` pass NaN on. ``not``, ``and``, ``or`` and ``xor`` are logical on bool, else bitwise."""

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
for _name in sorted(COMPARISONS):
    _define(_name, no_gradient, 1, is_comparison=True, same_dtype=lambda y, a, b: [a, b])

# As in eager mode, a gradient passes through a cast to integers and back.
_define("cast", lambda g, y, x: [cast(g, x.dtype)], 1, same_dtype=None)
_define(
    "where",
    lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    1,
    same_dtype=lambda y, condition, a, b: [y, a, b],
)
_define(
    "checked",
    lambda g, y, x, is_valid: [g],
    1,
    has_effect=True,
    same_dtype=lambda y, x, is_valid: [y, x],
)

ELEMENTWISE = FLOAT_FUNCTIONS | _ARITHMETIC | COMPARISONS | {"cast", "where", "checked"}
