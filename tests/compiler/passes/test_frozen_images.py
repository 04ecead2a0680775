"""Rewrites of convolutions with frozen filters, against eager."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot_core
from sot_core import events, symbolic_translate

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def compiled_source(function, *shapes):
    sources = []
    fast = symbolic_translate(function, freeze=True, wait=True, dynamic=True)
    with events.listen(lambda e: isinstance(e, events.Compiled) and sources.append(e.source)):
        for x in map(paddle.randn, shapes):
            with paddle.no_grad():
                np.testing.assert_allclose(fast(x), function(x), atol=2e-5, rtol=1e-5)
    assert not sot_core.stats().demotions
    return sources[0]


def test_a_transposed_convolution_that_tiles_is_a_product():
    layers = nn.Conv2DTranspose(12, 10, (2, 3), (2, 3)), nn.BatchNorm2D(10), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2DTranspose(10, 1, 2, 2))
    model.eval()
    assert "input_grad" not in compiled_source(model, [2, 12, 9, 7], [3, 12, 4, 11])


def test_scores_are_transposed_before_they_are_enlarged():
    head, steps = nn.Conv2D(16, 19, 3, padding=1), []

    def segment(x):
        return F.interpolate(head(x), scale_factor=8, mode="bilinear")

    compiled_source(segment, [1, 16, 12, 20], [2, 16, 9, 7])
    with paddle.no_grad(), events.listen(steps.append):
        symbolic_translate(segment, wait=True)(paddle.randn([1, 16, 12, 20]))
        last = {type(event): event for event in steps}
        names = [
            step.name
            for step in last[events.Compiled].profile(*last[events.Translated].example_inputs)
        ]
    assert "transpose" in names and names[-1] != "transpose"


def test_a_separable_convolution_is_one_step_with_all_that_follows_each_half():
    depthwise, pointwise = nn.Conv2D(24, 24, 5, 2, 2, groups=24), nn.Conv2D(24, 40, 1)

    gain, offset = (paddle.create_parameter([1], "float32") for _ in range(2))

    def block(x):
        return F.silu(pointwise(F.hardswish(depthwise(x)) * gain + offset)) * gain

    source = compiled_source(block, [2, 24, 90, 80], [3, 24, 17, 33])
    assert "sot_separable" in source and "SOT_SILU" in source and source.count(".gain") == 2
