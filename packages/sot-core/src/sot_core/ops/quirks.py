"""Corners in which Paddle's releases differ. Each is settled by asking the installed one, once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops

from sot_compiler.options import Conventions


def _tensor(*numbers: float, dtype: str = "float32") -> Any:
    return paddle.Tensor(np.array(numbers, dtype), place=paddle.CPUPlace())


def _slope(function: Callable[[Any], Any], *point: float) -> float:
    """The gradient for the first element.

    It may be asked within the user's ``paddle.grad``, whose nodes a nested one would free.
    """
    x = _tensor(*point)
    x.stop_gradient = False
    with paddle.enable_grad():
        paddle.autograd.backward([function(x)])
    return float(x.grad[0])


@functools.cache
def divides_by_reciprocal() -> bool:
    """Whether ``x / 2`` is computed as ``x * 0.5 + 0``."""
    return math.copysign(1, float((_tensor(-0.0) / 2)[0])) > 0


@functools.cache
def rounds_to_even() -> bool:
    return float(paddle.round(_tensor(0.5))[0]) == 0


@functools.cache
def maximum_passes_any_nan() -> bool:
    """Otherwise only the second operand's."""
    return math.isnan(_C_ops.maximum(_tensor(math.nan), _tensor(1))[0])


@functools.cache
def maximum_splits_ties() -> bool:
    """Otherwise the second operand gets the whole gradient."""
    return _slope(lambda x: _C_ops.maximum(x, _tensor(1)), 1) == 0.5


@functools.cache
def max_splits_ties() -> bool:
    """Otherwise each of the tied elements gets the whole gradient."""
    return _slope(paddle.max, 1, 1) == 0.5


@functools.cache
def clip_has_slope_at_bounds() -> bool:
    return _slope(lambda x: _C_ops.clip(x, 0, 1), 1) == 1


@functools.cache
def pow_has_slope_at_zero() -> bool:
    """Whether ``0 ** y`` has a gradient of 0 for ``y``, and ``x ** 0`` for ``x``, and not NaN."""
    return _slope(lambda y: _C_ops.elementwise_pow(_tensor(0), y), 2) == 0


@functools.cache
def hardshrink_keeps_threshold() -> bool:
    return float(F.hardshrink(_tensor(0.5))[0]) == 0.5


@functools.cache
def softmax_evens_masked_rows() -> bool:
    """Whether eight float32 logits of minus infinity get equal shares, and not NaN."""
    return not math.isnan(_C_ops.softmax(_tensor(*[-math.inf] * 8), -1)[0])


@functools.cache
def logit_loss_dips_at_zero() -> bool:
    """Whether the gradient of the binary cross entropy is too low by 1 for a logit of 0."""
    return _slope(lambda x: F.binary_cross_entropy_with_logits(x, _tensor(0)), 0) < 0


@functools.cache
def unmasked_attention_always_trains() -> bool:
    """Whether it applies dropout in spite of ``training=False``. A rate of 1 draws nothing."""
    x = _tensor(1).reshape([1, 1, 1, 1])
    return not F.scaled_dot_product_attention(x, x, x, dropout_p=1.0, training=False).item()


@functools.cache
def resizes_in_float32() -> bool:
    """Whether a size is scaled in float32, in which 100 * 0.29 is 29, and not just short of it."""
    line = _tensor(*[0] * 100).reshape([1, 1, 1, 100])
    return bool(F.interpolate(line, scale_factor=[1.0, 0.29]).shape[3] == 29)


@functools.cache
def search_puts_minus_infinity_last() -> bool:
    return bool(paddle.searchsorted(_tensor(0), _tensor(-math.inf))[0] == 1)


@functools.cache
def meshgrid_heeds_indexing() -> bool:
    """Older releases take any keyword, and ignore it."""
    return list(paddle.meshgrid(_tensor(0), _tensor(0, 0), indexing="xy")[0].shape) == [2, 1]


@functools.cache
def grid_rounds_to_even() -> bool:
    """Whether the nearest of two pixels that are equally near is the one with an even index."""
    line, middle = _tensor(0, 1).reshape([1, 1, 1, 2]), _tensor(0, 0).reshape([1, 1, 1, 2])
    return not F.grid_sample(line, middle, "nearest").item()


@functools.cache
def rounds_float16_to_nearest() -> bool:
    """Otherwise it drops the last bits."""
    return float(_tensor(2049.5).astype("float16").astype("float32")[0]) == 2050


@functools.cache
def sorts_as_gnu_does() -> bool:
    """Whether equal elements are shuffled as by GNU's C++ library, which our kernel follows."""
    return bool(paddle.argsort(_tensor(*[0] * 20))[:3].tolist() == [10, 19, 18])


def conventions() -> Conventions:
    return Conventions(maximum_splits_ties(), pow_has_slope_at_zero())


def takes_empty_tensors() -> bool:
    """Earlier releases raise, or end the process, in many kernels. So it cannot be tried."""
    return (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)
