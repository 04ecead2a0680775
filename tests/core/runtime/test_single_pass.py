"""The commonest breaks do not have their segment traced a second time."""

import time

import paddle
import pytest

import sot_core
from sot_core.runtime import translation


@pytest.mark.usefixtures("fresh_translator")
def test_a_branch_a_read_and_a_print_are_each_traced_once(monkeypatch, capsys):
    traces, tracer = [], translation.Tracer
    monkeypatch.setattr(translation, "Tracer", lambda *args: traces.append(0) or tracer(*args))

    def function(x):
        y = x + 1 if x.sum() > 0 else x
        print("so far", end="")
        return (y * 2).tolist(), y + 3

    listed, y = sot_core.symbolic_translate(function, "replay")(paddle.ones([1]))
    assert (listed, y.tolist(), capsys.readouterr().out) == ([4], [5], "so far")
    assert len(traces) == sot_core.stats().translations == 4


@pytest.fixture
def steps(monkeypatch, fresh_translator):
    """How far each trace has got."""
    counts, release = [], translation.Tracer.release
    monkeypatch.setattr(
        translation.Tracer, "release", lambda t: counts.append(t.step) or release(t)
    )
    return counts


def test_a_call_of_compiled_code_is_traced_once(steps):
    def function(x):
        y = x + 1
        return y * 2, time.time() > 0

    y, is_late = sot_core.symbolic_translate(function, "replay")(paddle.ones([1]))
    assert (y.tolist(), is_late, sot_core.stats().breaks) == ([4], True, 1)
    assert len(steps) == sot_core.stats().translations == 2


def test_a_trace_begins_again_soon_after_it_has_pinned_a_size(steps):
    def function(x):
        x = x * len(str(bin(x.shape[0])))
        for _ in range(400):
            x = x + 1
        return x

    fast = sot_core.symbolic_translate(function, "replay", dynamic=True)
    for size in 3, 9:
        assert paddle.equal_all(fast(paddle.ones([size])), function(paddle.ones([size])))
    dropped, whole, *later = steps
    assert dropped < whole / 4 and later == [dropped, whole]
    assert (sot_core.stats().graphs, sot_core.stats().breaks) == (2, 0)
