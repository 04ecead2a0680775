"""Recurrent layers compile once for every length, and their steps can be profiled."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import sot_core
from sot_core import events, leaves

pytestmark = pytest.mark.usefixtures("fresh_translator")
once = pytest.mark.once


@pytest.mark.parametrize(
    ("kind", "direction", "has_lengths"),
    [
        (nn.GRU, "forward", False),
        pytest.param(nn.LSTM, "bidirect", True, marks=once),
        pytest.param(nn.SimpleRNN, "bidirect", False, marks=once),
    ],
)
def test_one_translation_serves_all_lengths_forward_and_backward(kind, direction, has_lengths):
    layer = kind(5, 20, 2, direction)
    fast = sot_core.symbolic_translate(layer, wait=True, dynamic=True)

    def observe(model, steps):
        paddle.seed(steps)
        x = paddle.randn([3, steps, 5])
        x.stop_gradient = False
        lengths = paddle.to_tensor([steps, 1, steps - 1]) if has_lengths else None
        results = list(leaves(model(x, sequence_length=lengths)))
        sum((each * paddle.randn(each.shape)).sum() for each in results).backward()
        found = [each.numpy() for each in (*results, x.grad, *(p.grad for p in layer.parameters()))]
        layer.clear_gradients()
        return found

    for steps in (7, 4, 150):
        for ours, eagers in zip(observe(fast, steps), observe(layer, steps)):
            np.testing.assert_allclose(ours, eagers, rtol=2e-3, atol=2e-4)
    stats = sot_core.stats()
    assert (stats.translations, stats.demotions, stats.breaks) == (1, 0, 0)
    assert stats.native_ops >= stats.ops - 2


def test_a_copied_layer_is_translated():
    layer, x = copy.deepcopy(nn.SimpleRNN(5, 20)), paddle.randn([3, 4, 5])
    found, _ = sot_core.symbolic_translate(layer, backend="replay")(x)
    np.testing.assert_array_equal(found.numpy(), layer(x)[0].numpy())
    assert sot_core.stats().graphs and not sot_core.stats().fallbacks


@once
def test_a_profile_ties_each_step_to_its_statements():
    def function(x, weight):
        hidden = x @ weight
        return hidden.sin().sum(0)

    heard, inputs = [], (paddle.rand([30, 40]), paddle.rand([40, 50]))
    with events.listen(heard.append):
        sot_core.symbolic_translate(function, wait=True)(*inputs)
    (compiled,) = (each for each in heard if isinstance(each, events.Compiled))
    product, loop = compiled.profile(*inputs)
    assert (product.name, product.flops, loop.peak_share) == ("matmul", 2 * 30 * 40 * 50, None)
    assert [each.name for each in loop.statements] == ["paddle.sin", "paddle.sum"]
    assert product.statements[0].lineno == function.__code__.co_firstlineno + 1
    assert product.seconds > 0 and product.peak_share > 0
