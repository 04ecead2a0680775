"""Draws from a distribution that a tensor gives, with the random numbers that eager would use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import _C_ops

from sot_compiler import ir
from sot_compiler.ir import Node, cast, require
from sot_core.ops.rules.arguments import integer
from sot_core.ops.rules.table import lowers

_MOST_SAMPLES = 8
"""Each is compared with a whole row, where eager searches it."""


def uniform_numbers(shape: Sequence[int], dtype: str) -> Any:
    return _C_ops.uniform(list(shape), getattr(paddle, dtype), 0.0, 1.0, 0, paddle.CPUPlace())


@lowers("multinomial")
def multinomial(x: Node, num_samples: Any = 1, replacement: bool = False) -> Node:
    """Each sample is the first category whose running share reaches a uniform number."""
    count, last = integer(num_samples), x.ndim - 1
    require(x.ndim in (1, 2) and x.size > 0 and count > 0, "there is nothing to draw")
    shape = (*x.shape[:last], count)
    if x.dtype not in ir.FLOATS or count > _MOST_SAMPLES or (count > 1 and not replacement):
        return ir.opaque(shape, "int64", is_fallible=True)
    sums = ir.cumsum(ir.checked(ir.detach(x), x >= 0), last)
    total = ir.narrow(sums, last, x.shape[last] - 1, 1)
    shares = sums / ir.checked(total, (total > 0) & (total - total).eq(0))
    numbers = ir.drawn(shape, x.dtype, uniform_numbers, shape, x.dtype)
    is_below = ir.reshape(shares, (*shape[:last], 1, x.shape[last])) < ir.reshape(
        numbers, (*shape, 1)
    )
    return ir.reduce("sum", cast(is_below, "int64"), [last + 1], keepdim=False)
