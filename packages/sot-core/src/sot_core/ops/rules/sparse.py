"""Optimizers on sparse gradients. Where rows without a gradient stay as they are, none is read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from sot_compiler import ir
from sot_compiler.ir import Node, require, where
from sot_core.ops.rules import indexing, optimizers
from sot_core.ops.rules.optimizers import UPDATES, Writes
from sot_core.ops.rules.sorting import argsort
from sot_core.ops.rules.table import lowers_own
from sot_core.sir import sparse

GRADIENT_PLACES = {"sgd_": 2, "momentum_": 1, "adam_": 1, "adagrad_": 1, "rmsprop_": 2, "lamb_": 1}
"""The kernels that take a sparse gradient, and where. Eager's others raise or crash."""
_FIRST_MOMENT, _IS_LAZY = 3, 13
"""Places among Adam's arguments."""
_NEGLIGIBLE = 1e-30


@lowers_own(sparse.look_up)
def look_up(ids: Node, table: Node, padding_idx: int | None) -> Node:
    return ir.detach(indexing.embedding(ids, table, padding_idx))


def update(kernel: str, place: int, rows: Node, values: Node, *others: Any) -> Writes:
    table, rule = others[0], UPDATES[f"paddle._C_ops.{kernel}"]
    require(values.shape == (*rows.shape, *table.shape[1:]), "the gradient does not fit")
    require(values.dtype == table.dtype and table.ndim == 2, "the gradient does not fit")
    args = [*others[:place], None, *others[place:]]
    is_lazy = kernel == "adam_" and args[_IS_LAZY]
    if kernel == "adam_":
        is_touched = None
        if not is_lazy:
            # For each element, so that narrow rows do not cut the loop into short vectors.
            untouched = ir.constant(False, "bool", table.shape)
            is_touched = ir.scatter(untouched, [rows], ir.constant(True, "bool"), in_range=True)
        rule = functools.partial(_adam, is_touched)
    if is_lazy or kernel in ("sgd_", "adagrad_"):
        return _by_rows(rule, args, place, rows, values)
    args[place] = ir.scatter(ir.zeros_like(table), [rows], values, add=True, in_range=True)
    return rule(*args)


UPDATES[f"{sparse.__name__}.update"] = update


def _by_rows(
    rule: Callable[..., Writes], args: list[Any], place: int, rows: Node, values: Node
) -> Writes:
    """A row that repeats is computed each time, from its total, with the same result."""
    tables = [each for each in args if isinstance(each, Node) and each.ndim == 2]
    parts = {table: ir.gather(table, [rows], in_range=True) for table in tables}
    given = [parts.get(each, each) if isinstance(each, Node) else each for each in args]
    given[place] = _totals(rows, values)
    writes = rule(*given)
    for table, part in parts.items():
        if part in writes:
            writes[table] = ir.scatter(table, [rows], writes.pop(part), add=False, in_range=True)
    return writes


def _totals(rows: Node, values: Node) -> Node:
    """For each entry, the sum of all that have its row."""
    order, count = argsort(rows, stable=True), rows.shape[0]
    ranked = ir.gather(rows, [order], in_range=True)
    before = ir.gather(ranked, [ir.elementwise("maximum", ir.iota(count) - 1, 0)], in_range=True)
    numbers = ir.cumsum(where(ranked.eq(before), 0, ir.constant(1, "int64", [count])), 0)
    groups = ir.scatter(ir.zeros_like(numbers), [order], numbers, add=False, in_range=True)
    sums = ir.scatter(ir.zeros_like(values), [groups], values, add=True, in_range=True)
    return ir.gather(sums, [groups], in_range=True)


def _adam(is_touched: Node | None, *args: Any) -> Writes:
    require(_adam_is_as_known(), "this Paddle's sparse Adam is not known")
    writes = optimizers.adam(*args, advances_first=True, scales_epsilon=is_touched)
    if is_touched is not None:
        # An idle row's moment would decay into denormal numbers, which are slow, and stay there.
        first = args[_FIRST_MOMENT]
        writes[first] = where(abs(writes[first]) < _NEGLIGIBLE, 0, writes[first])
    return writes


@functools.cache
def _adam_is_as_known() -> bool:
    """Unlike the dense kernel, it advances the powers of the betas before it uses them.

    And in rows that have no gradient, it leaves epsilon without the correction for bias.
    """

    def tensor(*numbers: Any) -> Any:
        return paddle.to_tensor(numbers, "float32", place=paddle.CPUPlace())

    table, first, second = tensor([0], [0]), tensor([0], [0.5]), tensor([0], [0.25])
    rows, powers = paddle.zeros([1], "int64").cpu(), (tensor(0.25), tensor(0.5625))
    settings = None, None, 0.5, 0.75, 0.5, False, 1000, False, False, False
    state = tensor(1), first, second, None, *powers
    sparse.update("adam_", 1, rows, tensor([1]), table, *state, *settings)
    return bool(paddle.allclose(table, tensor([-0.4936339], [-0.2328388])))
