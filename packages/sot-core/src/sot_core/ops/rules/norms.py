"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, reduce, require, reshape, with_gradient
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import hint
from sot_core.ops.rules.arguments import along, axes_of, axis_of, has_examples, integers, resized
from sot_core.ops.rules.arithmetic import clip
from sot_core.ops.rules.rearranging import as_format, channels_first
from sot_core.ops.rules.reductions import count, p_norm
from sot_core.ops.rules.table import Written, lowers

_Average = Callable[[Node], Node]


def _standardised(x: Node, average: _Average, epsilon: float) -> tuple[Node, Node, Node]:
    """``x`` with a mean of 0 and a variance of 1, and the mean and variance that it had."""
    require(has_examples(x), "nothing is normalised")
    mean = average(x)
    centred = x - mean
    variance = average(centred * centred)
    scale = 1 / call("sqrt", variance + epsilon)
    y = centred * scale

    def backward(g: Node) -> list[Node]:
        return [(g - average(g) - y * average(g * y)) * scale]

    return with_gradient(y, [x], backward), mean, variance


def _over(axes: Sequence[int]) -> _Average:
    return lambda x: reduce("sum", x, axes) / count(x, axes)


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Sequence[Any]) -> Node:
    x = x if weight is None else x * reshape(weight, shape)
    return x if bias is None else x + reshape(bias, shape)


def _per_channel(x: Node, weight: Node | None, bias: Node | None, axis: int = 1) -> Node:
    return _affine(x, weight, bias, resized([1] * x.ndim, axis, x.shape[axis]))


def _trained_together(
    weight: Node | None, bias: Node | None, trained: Container[Node]
) -> list[Node | None]:
    """Some of Paddle's kernels give a gradient to both, or to neither."""
    if weight in trained and bias in trained:
        return [weight, bias]
    return [None if each is None else ir.detach(each) for each in (weight, bias)]


@lowers("F.layer_norm")
def layer_norm(
    x: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    epsilon: float = 1e-5,
) -> Node:
    first = x.ndim - len(shape := integers(normalized_shape))
    require(first >= 0 and list(x.shape[first:]) == shape, "the shapes differ")
    return _affine(_standardised(x, _over(range(first, x.ndim)), epsilon)[0], weight, bias, shape)


@lowers("F.batch_norm")
def batch_norm(
    x: Node,
    running_mean: Node,
    running_var: Node,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    *,
    trained: Container[Node],
) -> Any:
    weight, bias = _trained_together(weight, bias, trained)
    axis = 1 if data_format[1] == "C" else x.ndim - 1
    old_mean, old_variance = ir.detach(running_mean), ir.detach(running_var)
    if not training if use_global_stats is None else use_global_stats:
        scale = 1 / call("sqrt", old_variance + epsilon)
        scale = scale if weight is None else scale * weight
        shift = -(old_mean * scale) if bias is None else bias - old_mean * scale
        return x * along(scale, axis, x.ndim) + along(shift, axis, x.ndim)

    require(training, "outside training, Paddle's gradient is that of the running statistics")
    axes = [each for each in range(x.ndim) if each != axis]
    require(count(x, axes) > 1, "Paddle passes a batch of one element through")
    y, mean, variance = _standardised(x, _over(axes), epsilon)

    def moved(old: Node, new: Node) -> Node:
        return old * momentum + ir.detach(reshape(new, old.shape)) * (1 - momentum)

    writes = {running_mean: moved(old_mean, mean), running_var: moved(old_variance, variance)}
    return Written(_per_channel(y, weight, bias, axis), writes)


@lowers("F.group_norm")
def group_norm_in_any_order(x: Node, num_groups: int, *options: Any, **keywords: Any) -> Node:
    if options and not isinstance(hint(options[0]), float):  # As PyTorch orders them.
        options, keywords = (), keywords | dict(zip(("weight", "bias", "epsilon"), options))
    return group_norm(x, num_groups, *options, **keywords)


def group_norm(
    x: Node,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Node | None = None,
    bias: Node | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Node:
    require(weight is not None, "without a weight, Paddle's gradient is not the true one")
    x = channels_first(x, data_format)
    groups = x.shape[0], num_groups, x.shape[1] // num_groups

    def average(node: Node) -> Node:
        # Only the channels' means are regrouped, so the image can keep any layout.
        channels = _over(range(2, x.ndim))(node)
        return reshape(ir.broadcast(_over([2])(reshape(channels, groups)), groups), channels.shape)

    return as_format(_per_channel(_standardised(x, average, epsilon)[0], weight, bias), data_format)


@lowers("F.instance_norm")
def instance_norm(
    x: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    *,
    trained: Container[Node],
) -> Node:
    """Paddle ignores the running statistics and the format."""
    weight, bias = _trained_together(weight, bias, trained)
    return _per_channel(_standardised(x, _over(range(2, x.ndim)), eps)[0], weight, bias)


@lowers("F.normalize")
def normalize(x: Node, p: float = 2, axis: Any = 1, epsilon: float = 1e-12) -> Node:
    return x / call("maximum", p_norm(x, p, axes_of(axis, x.ndim), epsilon), epsilon)


@lowers("F.cosine_similarity")
def cosine_similarity(x1: Node, x2: Node, axis: Any = 1, eps: float = 1e-8) -> Node:
    require(x1.shape == x2.shape, "broadcast similarities are not compiled")
    axes = [axis_of(axis, x1.ndim)]
    both, first, second = (
        reduce("sum", a * b, axes, keepdim=False) for a, b in ((x1, x2), (x1, x1), (x2, x2))
    )
    return both / call("sqrt", clip(first * second, eps * eps))
