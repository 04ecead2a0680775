"""Loss functions."""

from __future__ import annotations

from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, cast, reduce, require, reshape, where, with_gradient
from sot_compiler.ir import elementwise as call
from sot_core.ops import quirks
from sot_core.ops.rules.activations import log_of_softmax, relu
from sot_core.ops.rules.arguments import axis_of, number, positions, resized
from sot_core.ops.rules.arithmetic import power
from sot_core.ops.rules.indexing import one_hot, take_along_axis
from sot_core.ops.rules.reductions import mean, sum_
from sot_core.ops.rules.table import lowers


def _reduced(loss: Node, reduction: str) -> Node:
    require(loss.size > 0, "a loss of nothing")
    return {"none": lambda x: x, "mean": mean, "sum": sum_}[reduction](loss)


def _alike(x: Node, label: Node) -> None:
    require(x.shape == label.shape, "the shapes differ")


@lowers("F.square_error_cost")
def squared_error(x: Node, label: Node) -> Node:
    error = x - label
    return error * error


lowers("F.mse_loss")(
    lambda x, label, reduction="mean": _reduced(squared_error(x, label), reduction)
)
lowers("F.l1_loss")(lambda x, label, reduction="mean": _reduced(abs(x - label), reduction))


@lowers("F.smooth_l1_loss")
def smooth_l1_loss(
    x: Node, label: Node, reduction: str = "mean", delta: float = 1.0, is_huber: bool = True
) -> Node:
    _alike(x, label)
    error = label - x
    is_near = abs(error) <= delta
    loss = where(is_near, error * error * 0.5, (abs(error) - 0.5 * delta) * delta)
    # A missing label, NaN, has the slope of one that is far below.
    slope = where(is_near, error, where(error > 0, ir.constant(delta, x.dtype), -delta))
    loss = with_gradient(loss, [error], lambda g: [g * slope])
    return _reduced(loss if is_huber else loss / delta, reduction)


@lowers("F.kl_div")
def kl_div(x: Node, label: Node, reduction: str = "mean", log_target: bool = False) -> Node:
    _alike(x, label)
    label = ir.detach(label)
    if log_target:
        loss = call("exp", label) * (label - x)
    else:
        loss = where(label <= 0, 0, label * (call("log", label) - x))
        loss = with_gradient(loss, [x], lambda g: [where(label <= 0, 0, -label * g)])
    return sum_(loss) / x.shape[0] if reduction == "batchmean" else _reduced(loss, reduction)


@lowers("F.binary_cross_entropy")
def binary_cross_entropy(
    x: Node, label: Node, weight: Node | None = None, reduction: str = "mean"
) -> Node:
    _alike(x, label)
    x = ir.checked(x, (x >= 0) & (x <= 1))
    yes, no = (call("maximum", call("log", each), -100) for each in (x, 1 - x))
    loss = with_gradient(
        (label - 1) * no - label * yes,
        [x],
        lambda g: [g * (x - label) / call("maximum", (1 - x) * x, 1e-12)],
    )
    return _reduced(loss if weight is None else loss * weight, reduction)


def with_logits(
    logit: Node, label: Node, pos_weight: Node | None = None, ignored: int = -100
) -> Node:
    _alike(logit, label)
    emphasis = 1 if pos_weight is None else label * (pos_weight - 1) + 1
    tail, is_ignored = call("log", call("exp", -abs(logit)) + 1), label.eq(ignored)
    if pos_weight is None:
        loss = call("maximum", logit, 0) - logit * label + tail
    else:
        loss = (1 - label) * logit + (tail + call("maximum", -logit, 0)) * emphasis

    def backward(g: Node) -> list[Node]:
        slope = 1 - label - call("sigmoid", -logit) * emphasis
        if pos_weight is None and quirks.logit_loss_dips_at_zero():
            slope = where(logit.eq(0), slope - 1, slope)
        return [where(is_ignored, 0, g * slope)]

    return with_gradient(where(is_ignored, 0, loss), [logit], backward)


@lowers("F.binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    logit: Node,
    label: Node,
    weight: Node | None = None,
    reduction: str = "mean",
    pos_weight: Node | None = None,
) -> Node:
    loss = with_logits(logit, label, pos_weight)
    return _reduced(loss if weight is None else loss * weight, reduction)


@lowers("F.margin_ranking_loss")
def margin_ranking_loss(
    x: Node, y: Node, label: Node, margin: float = 0.0, reduction: str = "mean"
) -> Node:
    return _reduced(relu((y - x) * label + margin), reduction)


@lowers("F.sigmoid_focal_loss")
def sigmoid_focal_loss(
    logit: Node,
    label: Node,
    normalizer: Node | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
) -> Node:
    p = call("sigmoid", logit)
    miss = 1 - (p * label + (1 - p) * (1 - label))
    loss = (
        power(miss, gamma) * (label * alpha + (1 - label) * (1 - alpha)) * with_logits(logit, label)
    )
    return _reduced(loss if normalizer is None else loss / normalizer, reduction)


def _valid_labels(label: Node, classes: Any, ignore_index: int) -> tuple[Node, Node]:
    """The labels with 0 for the ignored ones, and which are not ignored."""
    label = cast(label, "int64")
    is_counted = label.ne(ignore_index)
    label = where(is_counted, label, 0)
    return ir.checked(label, (label >= 0) & (label < classes)), is_counted


def _picked(scores: Node, label: Node, axis: int) -> Node:
    """The label's score, with a gradient that fuses instead of scattering."""
    is_picked = positions(scores.shape, axis).eq(label)
    picked = take_along_axis(scores, label, axis)
    return with_gradient(picked, [scores], lambda g: [where(is_picked, g, 0)])


@lowers("F.cross_entropy")
def cross_entropy(
    x: Node,
    label: Node,
    weight: Node | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: Any = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Node:
    require(use_softmax and x.size > 0, "this cross entropy is not compiled")
    axis, is_short = axis_of(axis, x.ndim), label.ndim == x.ndim - 1
    scores, classes = log_of_softmax(x, axis), x.shape[axis]
    if number(label_smoothing, "a share") > 0:
        require(axis == x.ndim - 1, "labels are smoothed along another axis")
        label = cast(one_hot(label, classes), x.dtype) if is_short else label
        label, soft_label = label * (1 - label_smoothing) + label_smoothing / classes, True

    if soft_label:
        _alike(x, label)
        require(weight is None and ignore_index < 0, "weighted soft labels are not compiled")
        label = ir.detach(label)
        # Paddle's gradient takes the labels to add up to 1.
        loss = -reduce("sum", scores * label, [axis])
        loss = with_gradient(loss, [x], lambda g: [g * (call("exp", scores) - label)])
    else:
        expected = resized(x.shape, axis) if is_short else resized(x.shape, axis, 1)
        require(list(label.shape) == expected, "the shapes differ")
        label = reshape(label, resized(x.shape, axis, 1))
        label, is_counted = _valid_labels(label, classes, ignore_index)
        shares = cast(is_counted, x.dtype)
        errors = call("exp", scores) - cast(positions(x.shape, axis).eq(label), x.dtype)
        loss = where(is_counted, -take_along_axis(scores, label, axis), 0)
        loss = with_gradient(loss, [x], lambda g: [where(is_counted, g * errors, 0)])
        if weight is not None:
            require(weight.shape == (classes,), "the weights do not match the classes")
            shares = shares * ir.gather(weight, [label])
            loss = loss * shares
        if reduction == "mean" and (ignore_index >= 0 or weight is not None):
            total = sum_(shares)
            return sum_(loss) / (total + cast(total.eq(0), x.dtype))
    return _reduced(reshape(loss, resized(x.shape, axis)) if is_short else loss, reduction)


@lowers("F.nll_loss")
def nll_loss(
    x: Node,
    label: Node,
    weight: Node | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Node:
    require(list(label.shape) == resized(x.shape, 1) and x.size > 0, "the shapes differ")
    label, is_counted = _valid_labels(
        reshape(label, resized(x.shape, 1, 1)), x.shape[1], ignore_index
    )
    shares = cast(is_counted, x.dtype)
    if weight is not None:
        shares = shares * ir.gather(ir.detach(weight), [label])
    loss = reshape(where(is_counted, -_picked(x, label, 1) * shares, 0), resized(x.shape, 1))
    if reduction != "mean":
        return _reduced(loss, reduction)
    total = sum_(shares)
    return sum_(loss) / where(total.eq(0), 1, total)


@lowers("F.log_loss")
def log_loss(x: Node, label: Node, epsilon: float = 1e-4) -> Node:
    _alike(x, label)
    label = ir.detach(label)
    return -label * call("log", x + epsilon) - (1 - label) * call("log", 1 - x + epsilon)
