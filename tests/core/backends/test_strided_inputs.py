"""What compiled code gives for inputs that are views, or that hold infinity."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot_core

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def test_a_view_that_was_taken_before_contiguous_keeps_the_old_storage():
    def function(x):
        return x.flatten(1), x.contiguous(), x * 2

    x = paddle.randn([7, 14])[:, ::2]
    before = x.data_ptr()
    view, dense, _ = sot_core.symbolic_translate(function, wait=True)(x)
    assert view.data_ptr() == before != dense.data_ptr() and sot_core.stats().native_ops


def test_a_row_of_infinity_with_no_share_in_a_resized_pixel_spoils_it_as_in_eager():
    def function(x):
        return F.interpolate(x, [5, 7], mode="bilinear")

    fast = sot_core.symbolic_translate(function, wait=True)
    fast(x := paddle.randn([1, 2, 19, 16]))
    x[:, :, 8] = -np.inf
    np.testing.assert_allclose(fast(x), function(x), atol=1e-5)
    assert sot_core.stats().native_ops
