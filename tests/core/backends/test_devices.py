"""Device memory never reaches the native backend. The graphs here only claim to be on a device."""

import paddle
import pytest
from interop_harness import assert_close, batch

import sot_core
from sot_core import backends


def function(x, y):
    return (x.exp() + y).sum(axis=1)


@pytest.fixture
def graph():
    graphs = []
    sot_core.reset()
    with sot_core.min_graph_size_guard(0):
        sot_core.symbolic_translate(function, lambda g, _: graphs.append(g) or g.replay)(
            batch(0), batch(1)
        )
        yield graphs[0]


@pytest.mark.parametrize("choice", ["auto", "native"])
def test_a_graph_on_the_cpu_is_compiled_natively(graph, choice):
    assert backends.why_replayed(graph, choice) is None


@pytest.mark.parametrize("choice", ["auto", "native"])
@pytest.mark.parametrize("place", ["gpu:0", "gpu_pinned", "npu:0"])
@pytest.mark.parametrize("which", ["an input", "an intermediate", "the output"])
def test_one_tensor_on_a_device_keeps_the_graph_from_the_native_backend(
    graph, choice, place, which
):
    value = {
        "an input": graph.inputs[1],
        "an intermediate": graph.statements[0].outputs[0],
        "the output": graph.outputs[0],
    }[which]
    value.meta = value.meta._replace(place=place)
    assert "only for the CPU" in backends.why_replayed(graph, choice)
    inputs = batch(0), batch(1)
    (result,) = sot_core.get_backend(choice)(graph, inputs)(*inputs)
    assert_close(result, function(*inputs))
    assert sot_core.stats().native_ops == 0


def test_the_paddle_backend_takes_any_device(graph):
    graph.inputs[0].meta = graph.inputs[0].meta._replace(place="gpu:0")
    assert backends.why_replayed(graph, "paddle") is None


def test_a_graph_records_where_its_tensors_are(graph):
    assert {value.meta.place for value in (*graph.inputs, *graph.outputs)} == {paddle.get_device()}
