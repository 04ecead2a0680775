"""A long graph is interpreted at first, and runs as generated Python later. Both do as eager."""

import weakref

import paddle
import pytest

import sot_core
from sot_core.sir import replay

pytestmark = pytest.mark.usefixtures("fresh_translator")


def varied(x, count):
    for _ in range(4):
        left, right = paddle.split(x * 1.5, 2, axis=1)
        x = paddle.concat([right, left.tanh()], axis=-1)
        with paddle.no_grad():
            ramp = paddle.arange(x.shape[0] * 2, dtype="float32")[count : count + x.shape[0]]
        x = x + ramp.unsqueeze_(1)
        x = x + x.detach()[x > -9].mean()
    return x.reshape([x.shape[0] * 2, -1]), ramp


def test_early_and_late_calls_agree_with_eager(monkeypatch):
    generated, generate = [], replay._generate
    monkeypatch.setattr(replay, "_generate", lambda graph: generated.append(0) or generate(graph))
    fast = sot_core.symbolic_translate(varied, backend="replay", dynamic=True)
    for call in range(replay._INTERPRETED_CALLS + 2):
        x = paddle.rand([4 + call, 6])
        x.stop_gradient = False
        for found, wanted in zip(fast(x, 2 + call % 2), varied(x, 2 + call % 2)):
            assert paddle.equal_all(found, wanted)
            assert found.stop_gradient == wanted.stop_gradient
        assert len(generated) == (call >= replay._INTERPRETED_CALLS)
    assert (sot_core.stats().graphs, sot_core.stats().breaks) == (1, 0)


def test_an_interpreted_call_keeps_no_tensor_and_restores_the_mode_after_an_error():
    def function(x, index):
        for _ in range(40):
            x = x + 1
        with paddle.no_grad():
            return paddle.gather(x, index)

    fast = sot_core.symbolic_translate(function, backend="replay")
    fast(paddle.ones([3]), paddle.to_tensor([0]))
    x = paddle.ones([3])
    watchers = weakref.ref(x), weakref.ref(fast(x, paddle.to_tensor([1])))
    del x
    assert [each() for each in watchers] == [None, None]
    with pytest.raises((ValueError, IndexError)):
        fast(paddle.ones([3]), paddle.to_tensor([7]))
    assert paddle.is_grad_enabled()
    assert sot_core.stats().graphs == 1
