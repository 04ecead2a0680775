"""Compiled dropout takes the same numbers from Paddle's generator as eager dropout."""

import queue
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot_core
from sot_compiler import toolchain
from sot_core.backends.native import draws


def noisy(x):
    y = F.dropout(x * 2, 0.1) + F.dropout(x[:, :1], 0.5)
    return F.dropout(y + paddle.rand([1]), 0.75)


@pytest.mark.once
@pytest.mark.parametrize(("skipped", "threads"), [(0, 1), (1, 3), (311, 1), (312, 7)])
def test_large_masks_and_the_generators_state_equal_eagers(skipped, threads, monkeypatch, request):
    paddle.base.core.set_num_threads(threads)
    request.addfinalizer(lambda: paddle.base.core.set_num_threads(1))
    compiled, x = (
        sot_core.symbolic_translate(noisy, backend="native", wait=True),
        paddle.ones([211, 199]),
    )
    compiled(x)
    toolchain.wait_all()
    compiled(x)
    calls, masks = [], draws._masks
    monkeypatch.setattr(draws, "_masks", lambda *args: calls.append(args) or masks(*args))

    def observe(function):
        paddle.seed(5)
        paddle.rand([skipped + 1])
        return function(x).numpy(), paddle.rand([700]).numpy()

    for ours, eagers in zip(observe(compiled), observe(noisy)):
        np.testing.assert_allclose(ours, eagers, rtol=1e-6)
    assert len(calls) == 2


def test_masks_are_left_to_paddle_while_another_thread_is_inside_it(monkeypatch):
    compiled = sot_core.symbolic_translate(noisy, backend="native", wait=True)
    x = paddle.ones([211, 199])
    compiled(x)
    toolchain.wait_all()
    compiled(x)
    made, masks = [], draws._masks
    monkeypatch.setattr(draws, "_masks", lambda *args: made.append(masks(*args)) or made[-1])
    entered, go = queue.SimpleQueue(), queue.SimpleQueue()
    namespace = {"__name__": "paddle.tensor.random", "entered": entered, "go": go}
    thread = threading.Thread(target=exec, args=("entered.put(1); go.get()", namespace))
    thread.start()
    entered.get()
    compiled(x)
    go.put(1)
    thread.join()
    compiled(x)
    assert [bool(each) for each in made] == [False, False, True, True]
