"""Branches on tensors under ``paddle.jit.marker.capture_control_flow``."""

import numpy as np
import paddle
import pytest

import sot_core

marked = getattr(getattr(paddle.jit, "marker", None), "capture_control_flow", None)
if marked is None:
    pytest.skip("this Paddle has no such marker", allow_module_level=True)
pytestmark = pytest.mark.usefixtures("fresh_translator")


def compare(function, **options):
    fast = sot_core.symbolic_translate(function, wait=True, **options)
    for value in (3.0, -2.0, 0.25, 5.0):
        seen = []
        for run in (fast, function):
            paddle.seed(0)
            x = paddle.to_tensor([value] * 3, stop_gradient=False)
            try:
                (result := run(x)).sum().backward()
                seen.append([*result.numpy(), *x.grad.numpy()])
            except ValueError:
                seen.append([-1])
        np.testing.assert_allclose(*seen, rtol=1e-5, atol=1e-5)
    return sot_core.stats()


@marked
def root_or_square(x):
    shifted = x + 1
    if shifted.sum() > 0:
        return shifted.sqrt()
    return shifted * shifted


@marked
def three_ways(x):
    if x.sum() > 0 and x.max() < 1:
        y, z = x * 2, x.exp()
    elif not x.sum() > 0:
        y, z = -x, x.tanh()
    else:
        y, z = x.log(), x + paddle.rand([3])
    return y + 1, z, None


@pytest.mark.parametrize(
    "function",
    [root_or_square, lambda x: root_or_square(x * 2) + 1, lambda x: sum(three_ways(x)[:2])],
)
def test_both_sides_are_compiled_in_one_translation(function):
    stats = compare(function, full_graph=True)
    assert (stats.translations, stats.demotions) == (1, 0)
    assert 0.7 * stats.ops < stats.native_ops < stats.ops


def test_a_side_that_returns_its_argument_returns_that_very_tensor():
    @marked
    def halved(x):
        return x / 2 if x.sum() > 0 else x

    assert not compare(lambda x: x * (2 if halved(x) is x else 3)).breaks


def appends(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x * 2)
    return paddle.add_n(parts) * len(parts)


def writes(x):
    y = x * 2
    if x.sum() > 0:
        y[0] = 7
    return y


def raises(x):
    if x.sum() < 0:
        raise ValueError
    return x * 2


def loops(x):
    while x.abs().sum() > 1:
        x = x / 2
    return x * 2


def reshapes(x):
    return x.tile([2]) if x.sum() > 0 else x * 2


def takes_an_item(x):
    scales = iter([2, 3, 4])
    y = x * next(scales) if x.sum() > 0 else x + 1
    return y * next(scales)


@pytest.mark.parametrize("function", [appends, writes, raises, takes_an_item])
def test_a_side_that_does_more_than_compute_breaks_the_graph(function):
    stats = compare(marked(function))
    assert stats.breaks and not stats.fallbacks


@pytest.mark.parametrize("function", [loops, reshapes])
def test_gradients_pass_through_a_loop_and_through_sides_of_different_sizes(function):
    assert not compare(marked(function), full_graph=True).demotions
