"""Tells frozen copies about Paddle's writes that leave a tensor's version and address alone.

Every loader, setter, initializer and optimizer either changes a tensor's ``stamp``, or ends in one
of the functions here. They are wrapped once the program freezes something.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.optimizer import Optimizer

from sot_core.backends.native.frozen import thaw, thaw_storage
from sot_core.tracer.registry import handles


@functools.cache
def watch() -> None:
    for owner, name in (
        (paddle.Tensor, "set_tensor"),
        (paddle.Tensor, "copy_"),
        (_C_ops, "assign_value_"),
        (_C_ops, "full_"),
    ):
        if name in vars(owner):  # Paddle 3.0 has no `set_tensor`.
            _follow(owner, name, _thaw_tensor)
    _follow(core.DenseTensor, "set", _thaw_dense_tensor)
    _follow(Optimizer, "_create_optimization_pass", _thaw_parameters)


def _follow(owner: Any, name: str, notify: Callable[[Any], None]) -> None:
    original = vars(owner)[name]

    @functools.wraps(original)
    def write(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(target, *args, **kwargs)
        finally:
            notify(target)

    # A captured graph thaws what it writes by itself.
    handles(write)(lambda t, /, *args, **kwargs: t.call(t.pin(original), *args, **kwargs))
    setattr(owner, name, write)


def _thaw_tensor(tensor: Any) -> None:
    if isinstance(tensor, paddle.Tensor) and tensor.is_dense() and tensor._is_initialized():
        thaw_storage(tensor.data_ptr())


def _thaw_dense_tensor(tensor: Any) -> None:
    if tensor._is_initialized():
        thaw_storage(tensor._ptr())


def _thaw_parameters(optimizer: Any) -> None:
    for group in optimizer._param_groups or ():
        if isinstance(group, dict):
            thaw(group["params"])
    thaw(optimizer._parameter_list or ())
