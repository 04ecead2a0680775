"""Reverse-mode differentiation of nodes. At ties and kinks it does what eager Paddle does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sot_compiler import ir
from sot_compiler.ir import Node, constant, topological, where
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import same

_Rule = Callable[..., Sequence["Node | None"]]
"""``rule(gradient, node, *node.inputs)`` gives the gradients of the node's first inputs."""


class Conventions(NamedTuple):
    """What a gradient is where calculus gives none. Paddle's releases differ in this."""

    splits_ties: bool = True
    """Otherwise the second operand of ``maximum`` or ``minimum`` gets the whole gradient."""
    pow_has_slope_at_zero: bool = True
    """Whether ``0 ** y`` has a gradient of 0 for ``y``, and ``x ** 0`` for ``x``, and not NaN."""


def gradients(
    outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node], conventions: Conventions
) -> list[Node | None]:
    """For each input, its gradient given the outputs' ``seeds``, or ``None`` without a path."""
    order = topological(outputs, known=(live := set(inputs)))
    for node in order:
        sources = node.inputs[1:] if node.op == "with_gradient" else node.inputs
        # As in eager mode, a gradient passes through a cast to integers and back.
        if (node.op in _RULES or node.op == "result") and not live.isdisjoint(sources):
            live.add(node)

    totals: dict[Node, Node] = {}

    def accumulate(targets: Sequence[Node], terms: Sequence[Node | None]) -> None:
        for target, term in zip(targets, terms):
            if term is not None and target in live:
                term = ir.reshape(term, target.shape)
                totals[target] = totals[target] + term if target in totals else term

    accumulate(outputs, seeds)
    for node in reversed(order):
        if node in totals:
            # Of a primitive with several outputs, only the first is ever differentiated.
            source = node.inputs[0] if node.op == "result" else node
            rule = _RULES[source.op]
            how = {"conventions": conventions} if rule in (_pow, _extremum) else {}
            accumulate(source.inputs, rule(totals[node], source, *source.inputs, **how))
    return [totals.get(node) for node in inputs]


def _zeros(like: Node) -> Node:
    return constant(0, like.dtype, like.shape)


_SLOPES: dict[str, Callable[[Node, Node, Node], Node]] = {
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: where(x > 0, g, where(x < 0, -g, where(x.eq(0), 0, x))),
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * y + g,
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (x + 1),
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "sqrt": lambda g, y, x: g * 0.5 / y,
    "rsqrt": lambda g, y, x: g * -0.5 * y * y * y,
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi)) * call("exp", -(x * x)),
    "sin": lambda g, y, x: g * call("cos", x),
    "cos": lambda g, y, x: -g * call("sin", x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "asin": lambda g, y, x: g / call("sqrt", 1 - x * x),
    "acos": lambda g, y, x: -g / call("sqrt", 1 - x * x),
    "atan": lambda g, y, x: g / (1 + x * x),
    "sinh": lambda g, y, x: g * call("cosh", x),
    "cosh": lambda g, y, x: g * call("sinh", x),
    "asinh": lambda g, y, x: g / call("sqrt", x * x + 1),
    "acosh": lambda g, y, x: g / call("sqrt", x * x - 1),
    "atanh": lambda g, y, x: g / (1 - x * x),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "rint"), lambda g, y, x: _zeros(x)),
    "cast": lambda g, y, x: ir.cast(g, x.dtype),
    "reshape": lambda g, y, x: g,
    "permute": lambda g, y, x: ir.permute(g, [*map(y.attrs["axes"].index, range(x.ndim))]),
    "broadcast": lambda g, y, x: sum_to(g, x),
    "slice": lambda g, y, x: ir.pad(g, y.attrs["starts"], x.shape, y.attrs["steps"]),
    "pad": lambda g, y, x: ir.strided_slice(g, y.attrs["starts"], x.shape, y.attrs["steps"]),
    "sum": lambda g, y, x: ir.broadcast(g, x.shape),
    "prod": lambda g, y, x: g * y * (1 / x),
    "cumsum": lambda g, y, x: _sums_from_the_end(g, y.attrs["axis"]),
    "pool": lambda g, y, x: ir.pool_grad(y.attrs["kind"], g, x, y.attrs["window"]),
}
"""For primitives with one input ``x`` and the value ``y``."""


def sum_to(gradient: Node, source: Node) -> Node:
    """The gradient of a ``source`` that was broadcast to the gradient's shape."""
    shape = (1,) * (gradient.ndim - source.ndim) + source.shape
    axes = [axis for axis, size in enumerate(gradient.shape) if not same(size, shape[axis])]
    total = ir.reduce("sum", gradient, [axis for axis in axes if shape[axis] == 1])
    return ir.reshape(total, source.shape)


def _sums_from_the_end(g: Node, axis: int) -> Node:
    return ir.flip(ir.cumsum(ir.flip(g, [axis]), axis), [axis])


def _extremum(g: Node, y: Node, a: Node, b: Node, conventions: Conventions) -> list[Node]:
    """NaN neither wins nor ties."""
    first_wins, second_wins = (a > b, a < b) if y.op == "maximum" else (a < b, a > b)
    tie = a.eq(b)
    if not conventions.splits_ties:
        return [where(first_wins, g, 0), where(second_wins | tie, g, 0)]
    shared = where(tie, g * 0.5, 0)
    return [where(first_wins, g, shared), where(second_wins, g, shared)]


def _extreme(g: Node, y: Node, x: Node) -> list[Node]:
    """Ties share the gradient."""
    is_extreme = ir.cast(x.eq(y), x.dtype)
    return [is_extreme * (g / ir.reduce("sum", is_extreme, y.attrs["axes"]))]


def _pow(g: Node, y: Node, base: Node, exponent: Node, conventions: Conventions) -> list[Node]:
    slopes = g * exponent * base ** (exponent - 1), g * call("log", base) * y
    if not conventions.pow_has_slope_at_zero:
        return list(slopes)
    return [where(exponent.eq(0), 0, slopes[0]), where(base.eq(0) & (exponent >= 0), 0, slopes[1])]


def _concat(g: Node, y: Node, *parts: Node) -> list[Node]:
    axis, start, pieces = y.attrs["axis"], 0, []
    for part in parts:
        pieces.append(ir.narrow(g, axis, start, part.shape[axis]))
        start += part.shape[axis]
    return pieces


def _gather(g: Node, y: Node, x: Node, *indices: Node) -> list[Node]:
    return [ir.scatter(_zeros(x), indices, g, add=True, **y.attrs)]


def _scatter(g: Node, y: Node, x: Node, updates: Node, *indices: Node) -> list[Node]:
    in_range = y.attrs.get("in_range", False)
    rest = ir.scatter(g, indices, _zeros(updates), add=False, in_range=in_range)
    return [g if y.attrs["add"] else rest, ir.gather(g, indices, in_range=in_range)]


def _conv(g: Node, y: Node, x: Node, weight: Node) -> list[Node]:
    how = y.attrs["window"], y.attrs["groups"]
    return [ir.conv_input_grad(g, weight, *how, x.shape), ir.conv_weight_grad(g, x, *how)]


def _transposed_conv(g: Node, y: Node, x: Node, weight: Node) -> list[Node]:
    how = y.attrs["window"], y.attrs["groups"]
    return [ir.conv(g, weight, *how, x.shape[2:]), ir.conv_weight_grad(x, g, *how)]


def _attention(g: Node, y: Node, query: Node, key: Node, value: Node, *masks: Node) -> list[Node]:
    grads = list(ir.attention_grad(y, g))
    for mask in masks:
        # Only a learned mask keeps these nodes alive, so the kernel need not know of them.
        scores = query @ ir.swap_last(key) * y.attrs["scale"] + mask
        if y.attrs["causal"]:
            rows = ir.reshape(ir.iota(query.shape[2]), [query.shape[2], 1])
            scores = where(ir.iota(key.shape[2]) <= rows, scores, -math.inf)
        weights = call("exp", scores - ir.reduce("max", scores, [3]))
        weights = weights / ir.reduce("sum", weights, [3])
        slopes = g @ ir.swap_last(value)
        grads.append(weights * (slopes - ir.reduce("sum", slopes * weights, [3])))
    return grads


def _one_input(slope: Callable[[Node, Node, Node], Node]) -> _Rule:
    return lambda g, y, x: [slope(g, y, x)]


_RULES: dict[str, _Rule] = {
    **{op: _one_input(slope) for op, slope in _SLOPES.items()},
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * (y / b)],
    "rem": lambda g, y, a, b: [g, -g * call("trunc", a / b)],
    "pow": _pow,
    "atan2": lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)],
    "copysign": lambda g, y, a, b: [where(a.eq(0), 0, g * (y / a)), _zeros(b)],
    "maximum": _extremum,
    "minimum": _extremum,
    "where": lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    "checked": lambda g, y, x, is_valid: [g],
    "with_gradient": lambda g, y, *inputs: [None, *y.attrs["backward"](g)],
    "max": _extreme,
    "min": _extreme,
    "concat": _concat,
    "gather": _gather,
    "scatter": _scatter,
    "matmul": lambda g, y, a, b: [g @ ir.swap_last(b), ir.swap_last(a) @ g],
    "attention": _attention,
    "conv": _conv,
    "conv_input_grad": _transposed_conv,
}
