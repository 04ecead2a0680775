"""Generated loops give one thread's results, however many threads share them."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot_core
from sot_compiler import compiler
from sot_compiler.codegen import render
from sot_compiler.ir.symbols import hint
from sot_compiler.schedule.loops import Loop

pytestmark = pytest.mark.once


def few_rows_of_heads(x, rows):
    return x.reshape([3, -1, 5, 66]).transpose([0, 2, 1, 3]).contiguous() * 2


def column_sums(x, rows):
    return (x * x).sum(0)


def running_sums(x, rows):
    return x.tanh().cumsum(1) * 2


def padded(x, rows):
    return F.pad(x.exp(), [1, 2, 3, 4], value=7.0)


def scattered_rows(x, rows):
    return paddle.index_add(x[:7].tanh(), rows, 0, x.exp())


@pytest.mark.parametrize(
    ("function", "pieces"),
    [
        (few_rows_of_heads, 64),
        (column_sums, 16),
        (running_sums, 64),
        (padded, 64),
        (scattered_rows, 6),
    ],
)
def test_threads_share_a_loop_and_agree_with_one(function, pieces, monkeypatch, request):
    request.addfinalizer(lambda: paddle.base.core.set_num_threads(1))
    requests, key = [], compiler.Request.key
    monkeypatch.setattr(compiler.Request, "key", lambda self: requests.append(self) or key(self))
    fast = sot_core.symbolic_translate(function, backend="native", full_graph=True, wait=True)
    for length in (141, 153, 3, 303):
        x, rows = paddle.randn([length + 9, 330]), paddle.randint(0, 7, [length + 9])
        results = []
        for threads in (1, 1, 2, 7):
            paddle.base.core.set_num_threads(threads)
            results.append(fast(x, rows).numpy())
        np.testing.assert_allclose(results[1], function(x, rows), rtol=1e-4, atol=1e-4)
        assert all(np.array_equal(each, results[1]) for each in results[2:])

    steps = compiler.compile_with_procedure(requests[0])[1].steps
    calls = [render(step) for step in steps if isinstance(step, Loop)]
    largest = [call for call in calls if call.name != "store" and hint(call.cycles) > 10_000]
    assert min(hint(call.count) for call in largest or calls) >= pieces
