"""The kernels of optimizers and of clipping, and the other calls that update a training's state.

An update returns the new contents of the arguments that it writes. Autograd never hears of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot_compiler import ir
from sot_compiler.ir import Node, require, where
from sot_compiler.ir import elementwise as call
from sot_compiler.ir.symbols import Number
from sot_core.ops.rules.table import lowers, lowers_own
from sot_core.sir import curvature

Writes = dict[Node, Node]
UPDATES: dict[str, Callable[..., Writes]] = {}
"""By the names of their statements."""


def _updates(*names: str) -> Callable[[Callable[..., Writes]], Callable[..., Writes]]:
    def register(rule: Callable[..., Writes]) -> Callable[..., Writes]:
        UPDATES.update((f"paddle.{name}", rule) for name in names)
        return rule

    return register


def _exact(number: Number, like: Node) -> Node:
    require(not isinstance(number, Node), "a setting of the optimizer is a tensor")
    return ir.constant(number, like.dtype)


def _single(number: Number, like: Node) -> Node:
    """A setting that the kernel takes as a C float."""
    return ir.cast(_exact(number, ir.constant(0, "float32")), like.dtype)


def _scalar(tensor: Node, like: Node) -> Node:
    return ir.cast(ir.reshape(tensor, ()), like.dtype)


def _require_plain(*extras: Any) -> None:
    require(all(each is None or each is False for each in extras), "it is in mixed precision")


def _squares(x: Node) -> Node:
    return ir.reduce("sum", x * x, range(x.ndim), keepdim=False)


@lowers("_C_ops.squared_l2_norm")
def squared_l2_norm(x: Node) -> Node:
    return ir.reshape(_squares(x), [1])


@lowers("_C_ops.clip_by_norm")
def clip_by_norm(x: Node, max_norm: Number) -> Node:
    norm, limit = call("sqrt", _squares(x)), _single(max_norm, x)
    return x * where(norm <= limit, 1, limit / norm)


@_updates("Tensor.copy_", "Tensor.set_value")
def overwrite(x: Node, source: Node, blocking: bool = True) -> Writes:
    require(x.dtype == source.dtype and x.shape == source.shape, "it changes the shape or dtype")
    return {x: source}


@_updates("_C_ops.sgd_")
def sgd(param: Node, rate: Node, grad: Node, master: Any, is_mixed: bool) -> Writes:
    _require_plain(master, is_mixed)
    return {param: param - _scalar(rate, param) * grad}


@_updates("_C_ops.momentum_")
def momentum(
    param: Node, grad: Node, velocity: Node, rate: Node, master: Any, mu: Number, nesterov: bool,
    decay_method: str, decay: Number, is_mixed: bool, rescale: Number,
) -> Writes:  # fmt: skip
    """The kernel for CPUs ignores ``rescale``."""
    _require_plain(master, is_mixed)
    if decay_method == "l2_decay":
        grad = param * _single(decay, param) + grad
    new_velocity = velocity * _single(mu, param) + grad
    step = grad + new_velocity * _single(mu, param) if nesterov else new_velocity
    return {param: param - step * _scalar(rate, param), velocity: new_velocity}


def _average(old: Node, term: Node, beta: Node) -> Node:
    return beta * old + (1 - beta) * term


@_updates("_C_ops.adam_")
def adam(
    param: Node, grad: Node, rate: Node, first: Node, second: Node, largest: Node | None,
    power1: Node, power2: Node, master: Any, skip: Any, beta1: Number, beta2: Number,
    epsilon: Number, is_lazy: bool, rows: int, is_mixed: bool, shares_powers: bool, amsgrad: bool,
    *, advances_first: bool = False, scales_epsilon: Node | None = None,
) -> Writes:  # fmt: skip
    """The keywords are for the kernel on sparse gradients."""
    _require_plain(master, skip, is_mixed, shares_powers)
    b1, b2 = _exact(beta1, param), _exact(beta2, param)
    writes = {first: _average(first, grad, b1), second: _average(second, grad * grad, b2)}
    variance = writes[second]
    if amsgrad and largest is not None:
        variance = writes[largest] = call("maximum", variance, largest)
    writes |= {power1: power1 * b1, power2: power2 * b2}
    if advances_first:
        power1, power2 = writes[power1], writes[power2]
    correction = call("sqrt", 1 - _scalar(power2, param))
    size = _scalar(rate, param) * (correction / (1 - _scalar(power1, param)))
    if scales_epsilon is not None:
        correction = where(scales_epsilon, correction, 1)
    direction = writes[first] / (call("sqrt", variance) + _exact(epsilon, param) * correction)
    return writes | {param: param - size * direction}


@_updates("_C_ops.adamw_")
def adamw(param: Node, grad: Node, rate: Node, *others: Any) -> Writes:
    before, (ratio, decay, has_decay), after = others[:10], others[10:13], others[13:]
    require(ratio == 1, "it has an lr_ratio")
    if not has_decay:
        return adam(param, grad, rate, *before, *after)
    decayed = param - _scalar(rate, param) * _single(decay, param) * param
    writes = adam(decayed, grad, rate, *before, *after)
    writes[param] = writes.pop(decayed)
    return writes


@_updates("_C_ops.adamax_")
def adamax(
    param: Node, grad: Node, rate: Node, moment: Node, norm: Node, power: Node, master: Any,
    beta1: Number, beta2: Number, epsilon: Number, is_mixed: bool,
) -> Writes:  # fmt: skip
    _require_plain(master, is_mixed)
    new_moment = _average(moment, grad, _single(beta1, param))
    new_norm = call("maximum", abs(grad), _single(beta2, param) * norm + _single(epsilon, param))
    size = _scalar(rate, param) / (1 - _scalar(power, param))
    return {param: param - size * (new_moment / new_norm), moment: new_moment, norm: new_norm}


@_updates("_C_ops.adagrad_")
def adagrad(
    param: Node, grad: Node, moment: Node, rate: Node, master: Any, epsilon: Number, is_mixed: bool
) -> Writes:
    _require_plain(master, is_mixed)
    total = moment + grad * grad
    step = _scalar(rate, param) * grad / (call("sqrt", total) + _single(epsilon, param))
    return {param: param - step, moment: total}


@_updates("_C_ops.adadelta_")
def adadelta(
    param: Node, grad: Node, gradients: Node, steps: Node, rate: Node, master: Any, rho: Number,
    epsilon: Number, is_mixed: bool,
) -> Writes:  # fmt: skip
    _require_plain(master, is_mixed)
    beta, least = _single(rho, param), _single(epsilon, param)
    new_gradients = _average(gradients, grad * grad, beta)
    step = call("sqrt", steps + least) / call("sqrt", new_gradients + least) * grad
    return {
        param: param - _scalar(rate, param) * step,
        gradients: new_gradients,
        steps: _average(steps, step * step, beta),
    }


@_updates("_C_ops.rmsprop_")
def rmsprop(
    param: Node, squares: Node, grad: Node, velocity: Node, rate: Node, mean: Node, master: Any,
    epsilon: Number, rho: Number, mu: Number, is_centered: bool, is_mixed: bool,
) -> Writes:  # fmt: skip
    _require_plain(master, is_mixed)
    writes = {squares: _average(squares, grad * grad, _single(rho, param))}
    variance = writes[squares]
    if is_centered:
        writes[mean] = _average(mean, grad, _single(rho, param))
        variance = variance - writes[mean] * writes[mean]
    step = _scalar(rate, param) * grad / call("sqrt", variance + _single(epsilon, param))
    writes[velocity] = _single(mu, param) * velocity + step
    return writes | {param: param - writes[velocity]}


@_updates("_C_ops.lamb_")
def lamb(
    param: Node, grad: Node, rate: Node, first: Node, second: Node, power1: Node, power2: Node,
    master: Any, skip: Any, decay: Number, beta1: Number, beta2: Number, epsilon: Number,
    always_adapts: bool, is_mixed: bool,
) -> Writes:  # fmt: skip
    _require_plain(master, skip, is_mixed)
    b1, b2 = _single(beta1, param), _single(beta2, param)
    writes = {first: _average(first, grad, b1), second: _average(second, grad * grad, b2)}
    mean = writes[first] / (1 - _scalar(power1, param))
    deviation = call("sqrt", writes[second] / (1 - _scalar(power2, param)))
    step = mean / (deviation + _single(epsilon, param)) + _single(decay, param) * param
    size = _scalar(rate, param)
    if always_adapts or decay > 0:
        ours, steps = call("sqrt", _squares(param)), call("sqrt", _squares(step))
        size = where((ours > 0) & (steps > 0), size * (ours / steps), size)
    return writes | {param: param - size * step, power1: power1 * b1, power2: power2 * b2}


def accumulate(gradient: Any, term: Any) -> None:
    gradient.add_(term)


def fill(tensor: Any, number: float) -> None:
    tensor.fill_(number)


UPDATES[f"{__name__}.accumulate"] = lambda gradient, term: {gradient: gradient + term}
UPDATES[f"{__name__}.fill"] = lambda x, number: {x: ir.constant(number, x.dtype, x.shape)}


def _dot(x: Node, y: Node) -> Node:
    return ir.reduce("sum", x * y, [0], keepdim=False)


@lowers_own(curvature.backward_loop)
def backward_loop(vector: Node, *history: Node) -> list[Node]:
    def once(state: list[Node], pair: list[Node]) -> tuple[list[Node], list[Node]]:
        step, change, weight = pair
        share = _dot(step, state[0]) * weight
        return [state[0] - change * share], [share]

    scanned = ir.scan(once, [vector], history, reverse=True)
    return [*scanned.states, *scanned.outputs]


@lowers_own(curvature.forward_loop)
def forward_loop(vector: Node, *history: Node) -> list[Node]:
    def once(state: list[Node], pair: list[Node]) -> tuple[list[Node], list[Node]]:
        step, change, weight, share = pair
        return [state[0] + step * (share - _dot(change, state[0]) * weight)], []

    return ir.scan(once, [vector], history).states
