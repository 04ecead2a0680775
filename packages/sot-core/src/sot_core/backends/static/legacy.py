"""A legacy program has no ``_C_ops``. These stand in for those that Paddle's own layers call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper


def stand_in(name: str) -> Callable[..., Any]:
    """Failing a rule, the public function of that name. A saved model is checked against eager."""
    public = getattr(paddle, name, None) or getattr(paddle.nn.functional, name, None)
    if found := _RULES.get(name) or public:
        return found
    raise NotImplementedError("legacy mode has no such operator; save the model in PIR mode")


def _convolution(kind: str, order: Sequence[str], x: Any, weight: Any, *options: Any) -> Any:
    helper = LayerHelper(kind)
    result = helper.create_variable_for_type_inference(x.dtype)
    attributes = dict(zip(("strides", "paddings", "padding_algorithm", *order), options))
    inputs = {"Input": x, "Filter": weight}
    helper.append_op(type=kind, inputs=inputs, outputs={"Output": result}, attrs=attributes)
    return result


def _batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, *options: Any) -> Any:
    is_test, momentum, epsilon, layout = options[:4]
    normalise = paddle.nn.functional.batch_norm
    return [normalise(x, mean, variance, weight, bias, not is_test, momentum, epsilon, layout)]


def _rnn(x: Any, states: Any, weights: Any, lengths: Any, _: Any, *options: Any) -> Any:
    helper = LayerHelper("rnn")
    new = helper.create_variable_for_type_inference
    result, dropout, last = new(x.dtype), new("uint8"), [new(x.dtype) for _ in states]
    names = "dropout_prob is_bidirec input_size hidden_size num_layers mode seed is_test"
    inputs = {"Input": x, "PreState": [*states], "WeightList": weights, "SequenceLength": lengths}
    helper.append_op(
        type="rnn",
        inputs=inputs,
        outputs={"Out": result, "State": last, "Reserve": new("uint8"), "DropoutState": dropout},
        attrs=dict(zip(names.split(), options)),
    )
    return result, dropout, last


_GROUPS_FIRST = "groups", "dilations", "data_format"
_RULES: dict[str, Callable[..., Any]] = {
    "conv2d": functools.partial(_convolution, "conv2d", ("dilations", "groups", "data_format")),
    "conv3d": functools.partial(_convolution, "conv3d", _GROUPS_FIRST),
    "depthwise_conv2d": functools.partial(_convolution, "depthwise_conv2d", _GROUPS_FIRST),
    "batch_norm": _batch_norm,
    "rnn": _rnn,
}
