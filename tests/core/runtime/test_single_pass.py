"""The commonest breaks do not have their segment traced a second time."""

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
