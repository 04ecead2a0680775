"""Optimizers, as far as eager mode needs them, in plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.amp import AmpScaler, GradScaler
from paddle.base import framework
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from sot_core.tracer.polyfills import for_real
from sot_core.tracer.registry import stands_for

_whole_pass = Optimizer._create_optimization_pass
_set_lr, _scaled_step = Optimizer.set_lr, GradScaler.step
_scaled_minimizers = AmpScaler.minimize, GradScaler.minimize


def indivisibly(function: Callable[..., Any], *args: Any) -> Any:
    """Captures all of the call, or else has it made for real."""
    return function(*args)


def after_graph(function: Callable[..., Any], *args: Any) -> None:
    """Has the call made for real once the graph has run. The next segment sees what it did."""
    errors: list[Exception] = []
    attempt(errors, function, *args)
    if errors:
        raise errors.pop()


def attempt(errors: list[Exception], function: Callable[..., Any], *args: Any) -> None:
    """A side effect. An error that it raised at once would pass the program's handlers by."""
    try:
        function(*args)
    except Exception as error:
        errors.append(error)


def as_break(function: Callable[..., Any], *args: Any) -> Any:
    """Has this call made for real, and not the one that it stands for."""
    begin_break()
    return for_real(function, *args)


def begin_break() -> None:
    """Counts as work, so that the break is not moved out to the caller."""


def set_rate(tensor: Any, rate: float) -> None:
    tensor.fill_(float(rate))


@stands_for(_set_lr)
def _new_rate(self: Any, value: Any) -> Any:
    if not isinstance(value, (int, float)) or isinstance(self._learning_rate, LRScheduler):
        return for_real(_set_lr, self, value)
    if (rate := self._global_learning_rate()) is not None:
        set_rate(rate, value)
    self._learning_rate = float(value)
    return None


@stands_for(_scaled_step)
def _step_of_scaler(self: Any, optimizer: Any) -> Any:
    return for_real(_scaled_step, self, optimizer) if self._enable else optimizer.step()


@stands_for(*_scaled_minimizers)
def _minimize_of_scaler(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if self._enable:
        return for_real(lambda: _scaled_minimizers[0](self, optimizer, *args, **kwargs))
    return optimizer.minimize(*args, **kwargs)


def step(original: Callable[..., Any], optimizer: Any) -> Any:
    if _lacks_state(optimizer, optimizer._param_groups):
        return after_graph(original, optimizer)
    return indivisibly(original, optimizer)


def minimize(original: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
    if not _lacks_state(optimizer, optimizer._param_groups):
        return indivisibly(original, optimizer, loss)
    after_graph(original, optimizer, loss)
    return [], [(p, p.grad) for p in optimizer._parameter_list if p.grad is not None]


def _lacks_state(optimizer: Any, groups: list[Any]) -> bool:
    """Whether the step creates tensors that last. It does so once, so Paddle can do that step."""
    if optimizer._global_learning_rate() is None:
        return True
    # It stays empty in an optimizer that has no accumulators.
    known = optimizer._already_create_accumulator
    if known:
        for group in groups:
            for param in group["params"] if isinstance(group, dict) else [group]:
                if not param.stop_gradient and param.name not in known and param.grad is not None:
                    return True
    return False


@stands_for(_whole_pass)
def _optimization_pass(self: Any, pairs: Any, param_group_idx: int = 0) -> Any:
    rate = self._global_learning_rate()
    is_scaled = self._get_auxiliary_var("found_inf") is not None
    if rate is None or is_scaled or getattr(self, "_use_fusion_storage", False):
        return for_real(_whole_pass, self, pairs, param_group_idx)
    if isinstance(self._learning_rate, LRScheduler):
        set_rate(rate, self._learning_rate())
    block = framework.default_main_program().global_block()
    is_group = not isinstance(pairs, list)
    trained = [
        pair for pair in (pairs["params"] if is_group else pairs) if not pair[0].stop_gradient
    ]
    params = [param for param, _ in trained]
    self._create_accumulators(block, {**pairs, "params": params} if is_group else params)
    for pair in trained:
        if pair[1] is not None:
            self._append_optimize_op(block, {**pairs, "params": pair} if is_group else pair)
    self._finish_update(block, pairs)
    return []


@stands_for(Optimizer._create_param_lr)
def _rate_of(self: Any, param_and_grad: Any) -> Any:
    own = (getattr(param_and_grad[0], "optimize_attr", None) or {}).get("learning_rate", 1.0)
    if isinstance(own, paddle.Tensor):
        return own
    return self._global_learning_rate() if own == 1.0 else self._global_learning_rate() * own


def all_gradients(tensors: list[Any]) -> list[Any]:
    return [None if tensor.stop_gradient else tensor.grad for tensor in tensors]
