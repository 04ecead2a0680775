"""Evaluates a statement's rule on small arrays of integers, which may be symbolic.

So ``stack([shape(x)[0] * 2, full([], 8)])`` is known as ``[2 * n, 8]``, whichever of Paddle's
spellings made it, and ``n`` stays a symbol.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sot_compiler import ir
from sot_compiler.ir import Node, Unlowerable, require
from sot_compiler.ir.symbols import Expr, apply, hint
from sot_core.ops.binding import RuleFault
from sot_core.ops.lowering import apply_rule, pair_up
from sot_core.sir.graph import Statement, Value

_LIMITS = {"int32": 2**31, "int64": 2**63, "bool": 2}


def fold(statement: Statement, wanted: Value, known: Callable[[Value], Any]) -> Any:
    """One result's contents, given a look-up of the operands'. Raises ``Unlowerable``."""
    require(wanted.meta.dtype in _LIMITS, "only integers are folded")
    nodes = {}
    for value in statement.inputs:
        require(value.meta.dtype in ir.DTYPES and value.meta.place != "numpy", "no rule takes it")
        nodes[value] = ir.placeholder(value.meta.shape, value.meta.dtype)
    try:
        results = pair_up(statement.result, apply_rule(statement, nodes).result)
    except RuleFault:
        raise Unlowerable("the rule fails") from None
    root = next(node for value, node in results if value is wanted)
    require(isinstance(root, Node) and root.shape == wanted.meta.shape, "Paddle departs from it")

    values = {node: value for value, node in nodes.items()}
    arrays: dict[Node, Any] = {}
    for node in ir.topological([root]):
        require(not any(isinstance(size, Expr) for size in node.shape), "a size is symbolic")
        if node in values:
            found = known(values[node])
            require(found is not None, "an operand is not known")
        else:
            found = _evaluate(node, *(arrays[each] for each in node.inputs))
        arrays[node] = np.array(found, object).reshape(node.shape)
    return arrays[root]


def _evaluate(node: Node, *operands: Any) -> Any:
    require(node.dtype in _LIMITS, "only integers are folded")
    if node.op in _MOVES:
        return _MOVES[node.op](node, *operands)
    compute = _ELEMENTWISE.get(node.op)
    require(compute, f"{node.op} is not folded")
    assert compute
    rows = zip(*(each.ravel().tolist() for each in operands))
    return [_converted(compute(*row), node.dtype) for row in rows]


def _converted(number: Any, dtype: str) -> Any:
    """As a cast would have it, provided that nothing wraps around."""
    kind = type(hint(number))
    if dtype == "bool":
        return number if kind is bool else number != 0
    if kind is not int:
        require(abs(hint(number)) < _LIMITS[dtype], "a number is out of range")
        number = int(number)
    # No size comes near the end of int64, which spares a guard for each step.
    checked = hint(number) if dtype == "int64" else number
    require(-_LIMITS[dtype] <= checked < _LIMITS[dtype], "a number is out of range")
    return number


def _dividing(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def divide(dividend: Any, divisor: Any) -> Any:
        require(dividend >= 0 and divisor > 0, "C and Python divide these differently")
        return op(dividend, divisor)

    return divide


def _logical(op: Callable[..., Any]) -> Callable[..., Any]:
    def combine(*flags: Any) -> Any:
        require(all(type(hint(flag)) is bool for flag in flags), "bits are not folded")
        return op(*flags)

    return combine


def _slice(node: Node, x: Any) -> Any:
    spans = zip(node.attrs["starts"], node.shape, node.attrs["steps"])
    places = [int(start) + np.arange(int(n)) * step for start, n, step in spans]
    return x[np.ix_(*places)]


def _gather(node: Node, x: Any, *indices: Any) -> Any:
    places = [np.array([*map(int, each.ravel())], int).reshape(each.shape) for each in indices]
    is_valid = all(((each >= 0) & (each < n)).all() for each, n in zip(places, x.shape))
    require(is_valid, "an index is out of range")
    return x[tuple(places)]


def _reduction(combine: Any) -> Callable[[Node, Any], Any]:
    def reduce(node: Node, x: Any) -> Any:
        require(x.size and node.dtype != "bool", "this reduction is not folded")
        for axis in node.attrs["axes"]:
            x = combine.reduce(x, axis, keepdims=True)
        return [_converted(number, node.dtype) for number in x.ravel()]

    return reduce


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *ir.COMPARISONS)},
    "div": _dividing(operator.floordiv),
    "rem": _dividing(operator.mod),
    "maximum": lambda a, b: apply("max", a, b),
    "minimum": lambda a, b: apply("min", a, b),
    # A plain operand is asked first, so that no needless assumption is made of the other.
    "and": _logical(lambda a, b: (b and a) if isinstance(a, Expr) else (a and b)),
    "or": _logical(lambda a, b: (b or a) if isinstance(a, Expr) else (a or b)),
    "not": _logical(operator.not_),
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda x: x,
}
_MOVES: dict[str, Callable[..., Any]] = {
    "constant": lambda node: _converted(node.attrs["value"], node.dtype),
    "iota": lambda node: list(range(node.shape[0])),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "permute": lambda node, x: x.transpose(node.attrs["axes"]),
    "concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "slice": _slice,
    "gather": _gather,
    "sum": _reduction(np.add),
    "prod": _reduction(np.multiply),
    **dict.fromkeys(("reshape", "detach", "with_gradient"), lambda node, x, *rest: x),
}
