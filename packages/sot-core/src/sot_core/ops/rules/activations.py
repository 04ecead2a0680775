"""Activation functions, softmax and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import _C_ops

from sot_compiler import ir
from sot_compiler.ir import Node, cast, reduce, require, sum_to, where, with_gradient
from sot_compiler.ir import elementwise as call
from sot_core.ops import quirks
from sot_core.ops.rules.arguments import along, axis_of, dtype_or, listed, number, resized
from sot_core.ops.rules.arithmetic import clamp, scale
from sot_core.ops.rules.table import lowers

_LOWEST_LOGIT = -64
"""Paddle's CPU kernels raise what is further below a row's maximum to this."""
_VECTOR_LENGTH = 8


def _not_in_place(inplace: Any) -> None:
    require(not inplace, "inplace=True is not compiled")


@lowers("F.relu")
def relu(x: Node, inplace: bool = False) -> Node:
    """NaN gives 0."""
    _not_in_place(inplace)
    y = where(x > 0, x, 0)
    return with_gradient(y, [x], lambda g: [g * cast(y > 0, g.dtype)])


@lowers("F.hardtanh")
def hardtanh(x: Node, min: float = -1.0, max: float = 1.0) -> Node:
    y = clamp(x, min, max)
    return with_gradient(y, [x], lambda g: [where((y > min) & (y < max), g, 0)])


lowers("F.relu6")(lambda x: hardtanh(x, 0, 6))


@lowers("F.leaky_relu")
def leaky_relu(x: Node, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    _not_in_place(inplace)

    def backward(g: Node) -> list[Node]:
        return [where(x < 0, g * negative_slope, where(x >= 0, g, 0))]

    return with_gradient(where(x < 0, x * negative_slope, x), [x], backward)


@lowers("F.prelu")
def prelu(x: Node, weight: Node, data_format: str = "NCHW") -> Node:
    axis = 1 if data_format[1] == "C" else x.ndim - 1
    slope = ir.reshape(weight, ()) if weight.size == 1 else along(weight, axis, x.ndim)
    is_on = x > 0

    def backward(g: Node) -> list[Node]:
        return [where(is_on, g, g * slope), sum_to(where(is_on, 0, g * x), slope)]

    return with_gradient(where(is_on, x, x * slope), [x, slope], backward)


@lowers("F.gelu")
def gelu(x: Node, approximate: Any = False) -> Node:
    if approximate in (True, "tanh"):
        root, cubic = math.sqrt(2 / math.pi), 0.044715
        curve = call("tanh", x * (root + root * cubic * (x * x)))
        density = (1 - curve * curve) * (0.5 * root + 1.5 * root * cubic * (x * x))
    else:
        curve = call("erf", x * math.sqrt(0.5))
        density = call("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    share = curve * 0.5 + 0.5
    return with_gradient(x * share, [x], lambda g: [g * (share + x * density)])


@lowers("F.silu F.swish")
def silu(x: Node, inplace: bool = False) -> Node:
    _not_in_place(inplace)
    gate = call("sigmoid", x)
    return with_gradient(x * gate, [x], lambda g: [g * gate * (1 + x * (1 - gate))])


@lowers("F.hardsigmoid")
def hardsigmoid(x: Node, slope: float = 0.1666667, offset: float = 0.5) -> Node:
    return hardtanh(x * slope + offset, 0, 1)


@lowers("F.hardswish")
def hardswish(x: Node) -> Node:
    def backward(g: Node) -> list[Node]:
        return [where(x <= -3, 0, where(x >= 3, g, g * (x * (1 / 3) + 0.5)))]

    return with_gradient(clamp(x + 3, 0, 6) * x * (1 / 6), [x], backward)


def _below_zero(x: Node, y: Node, slope: Node) -> Node:
    """``y`` where ``x`` is not positive. Its slope elsewhere may overflow, so it is not used."""
    return with_gradient(where(x > 0, x, y), [x], lambda g: [where(x > 0, g, g * slope)])


@lowers("F.elu")
def elu(x: Node, alpha: float = 1.0) -> Node:
    return _below_zero(x, (call("exp", x) - 1) * alpha, call("exp", x) * alpha)


@lowers("F.celu")
def celu(x: Node, alpha: float = 1.0) -> Node:
    return _below_zero(x, (call("exp", x / alpha) - 1) * alpha, call("exp", x / alpha))


@lowers("F.selu")
def selu(x: Node, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Node:
    y = elu(x, alpha) * scale
    return with_gradient(y, [x], lambda g: [g * where(x <= 0, y + alpha * scale, scale)])


@lowers("F.softplus")
def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    is_linear = x * beta > threshold
    y = where(is_linear, x, call("log1p", call("exp", x * beta)) / beta)
    return with_gradient(y, [x], lambda g: [where(is_linear, g, g * call("sigmoid", x * beta))])


@lowers("F.log_sigmoid F.logsigmoid")
def log_sigmoid(x: Node) -> Node:
    below = call("minimum", x, 0)
    y = below - call("log", call("exp", below) + call("exp", below - x))
    return with_gradient(y, [x], lambda g: [g * call("sigmoid", -x)])


@lowers("F.softsign")
def softsign(x: Node) -> Node:
    size = abs(x) + 1
    return with_gradient(x / size, [x], lambda g: [g / (size * size)])


lowers("F.mish")(lambda x: x * call("tanh", softplus(x)))
lowers("F.tanhshrink")(lambda x: x - call("tanh", x))


def _halves(x: Node, axis: int) -> tuple[Node, Node]:
    require(x.shape[axis] % 2 == 0, "an odd size is halved")
    half = x.shape[axis] // 2
    return ir.narrow(x, axis, 0, half), ir.narrow(x, axis, half, half)


@lowers("F.glu")
def glu(x: Node, axis: int = -1) -> Node:
    value, gate = map(ir.copy, _halves(x, axis_of(axis, x.ndim)))
    return value * call("sigmoid", gate)


@lowers("F.swiglu incubate.nn.functional.swiglu")
def swiglu(x: Node, y: Node | None = None) -> Node:
    gate, value = _halves(x, x.ndim - 1) if y is None else (x, y)
    return silu(gate) * value


def _shifted(x: Node, axis: int, *, evens_masked_rows: bool = False) -> Node:
    require(x.ndim and x.shape[axis] > 0, "a softmax of nothing")
    largest = reduce("max", x, [axis])
    if evens_masked_rows:
        # Only Paddle's vector code does: one element past the last whole vector makes all NaN.
        is_whole = ir.constant(x.shape[axis] % _VECTOR_LENGTH, "int64").eq(0)
        largest = where(is_whole & largest.eq(-math.inf), 0, largest)
    return call("maximum", x - largest, _LOWEST_LOGIT)


def _evens_masked_rows(x: Node, axis: int) -> bool:
    is_vectorised = x.dtype == "float32" and all(size == 1 for size in x.shape[axis + 1 :])
    return is_vectorised and quirks.softmax_evens_masked_rows()


@lowers("F.softmax")
def softmax(x: Node, axis: int = -1, dtype: Any = None) -> Node:
    axis, x = axis_of(axis, x.ndim), cast(x, dtype_or(dtype, x.dtype))
    evens_masked_rows = _evens_masked_rows(x, axis)
    powers = call("exp", _shifted(x, axis, evens_masked_rows=evens_masked_rows))
    y = powers * (1 / reduce("sum", powers, [axis]))
    marks = {"softmax": axis, "evens_masked_rows": evens_masked_rows}
    return with_gradient(y, [x], lambda g: [(g - reduce("sum", g * y, [axis])) * y], **marks)


lowers("softmax")(lambda x, axis, dtype=None: softmax(x, axis, dtype))


@lowers("F.log_softmax")
def log_softmax(x: Node, axis: int = -1, dtype: Any = None) -> Node:
    axis, x = axis_of(axis, x.ndim), cast(x, dtype_or(dtype, x.dtype))
    return _log_shares(x, axis, _shifted(x, axis))


def log_of_softmax(x: Node, axis: int) -> Node:
    """For losses that call the softmax kernel, and so treat a masked row as that does."""
    return _log_shares(x, axis, _shifted(x, axis, evens_masked_rows=_evens_masked_rows(x, axis)))


def _log_shares(x: Node, axis: int, shifted: Node) -> Node:
    y = shifted - call("log", reduce("sum", call("exp", shifted), [axis]))
    return with_gradient(y, [x], lambda g: [g - call("exp", y) * reduce("sum", g, [axis])])


@lowers("F.dropout")
def dropout(
    x: Node,
    p: Any = 0.5,
    axis: Any = None,
    training: bool = True,
    inplace: Any = False,
    mode: str = "upscale_in_train",
) -> Node:
    if isinstance(inplace, str):  # Before Paddle 3.2, the mode stood here.
        inplace, mode = False, inplace
    _not_in_place(inplace)
    require(0 <= number(p, "a probability") <= 1, "a probability is out of range")
    is_upscaled = mode == "upscale_in_train"
    if p == 0 or not training:
        return x if p == 0 or is_upscaled else x * (1 - p)
    if axis is None:
        return dropped(x, p, is_upscaled=is_upscaled)
    require(p != 1, "dropping everything is not compiled")
    shape: Sequence[Any] = [1] * x.ndim
    for each in listed(axis):
        shape = resized(shape, axis_of(each, x.ndim), x.shape[each])
    is_kept = ir.drawn(shape, "bool", keep_mask, shape, p)
    return (scale(x, 1 / (1 - p)) if is_upscaled else x) * cast(is_kept, x.dtype)


def dropped(x: Node, p: Any, *, is_upscaled: bool) -> Node:
    require(0 <= p < 1, "dropping everything is not compiled")
    is_kept = ir.drawn(x.shape, "bool", keep_mask, x.shape, p)
    return where(is_kept, x * (1 / (1 - p)) if is_upscaled else x, 0)


def keep_mask(shape: Sequence[int], p: float) -> Any:
    """Which elements dropout keeps. It takes one uniform number for each, as its kernel does."""
    numbers = _C_ops.uniform(list(shape), paddle.float32, 0.0, 1.0, 0, paddle.CPUPlace())
    return numbers >= p


@lowers("F.dropout2d F.dropout3d")
def dropout_channels(x: Node, p: Any = 0.5, training: bool = True, data_format: str = "NC") -> Node:
    return dropout(x, p, [0, 1 if data_format[1] == "C" else x.ndim - 1], training)
