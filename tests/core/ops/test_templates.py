"""A rule is applied once for each signature, and its nodes are copied for every such call."""

import collections

import paddle
import pytest

import sot_core
from sot_core.ops import lowering, signatures

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def assert_compiled():
    stats = sot_core.stats()
    assert stats.native_ops == stats.ops > 0 and not stats.demotions


def test_one_application_serves_shapes_and_lowering_in_every_layer(monkeypatch):
    counts, call_rule = collections.Counter(), lowering.call_rule
    monkeypatch.setattr(signatures, "_remembered", {})
    monkeypatch.setattr(
        lowering, "call_rule", lambda call, x: counts.update([call.name]) or call_rule(call, x)
    )

    def function(x, y):
        for _ in range(5):
            x = paddle.maximum(x.sin(), y)
        return x

    x, y = paddle.rand([3, 5]), paddle.rand([3, 5])
    assert paddle.allclose(sot_core.symbolic_translate(function, wait=True)(x, y), function(x, y))
    assert [*counts.values()] == [1, 1]
    assert_compiled()


def test_copies_draw_numbers_of_their_own_and_follow_the_operands_order():
    def function(x, y):
        first, second = paddle.rand([4]), paddle.rand([4])
        return (x - y) * first, (y - x) * second, (x - x) + first

    x, y = paddle.rand([4]), paddle.rand([4])
    paddle.seed(1)
    found = sot_core.symbolic_translate(function, wait=True)(x, y)
    paddle.seed(1)
    assert all(map(paddle.equal_all, found, function(x, y)))
    assert_compiled()
