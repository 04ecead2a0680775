import copy
import inspect
import pickle
import traceback
from pathlib import Path

import numpy as np
import paddle
import pytest

from sot_core import backends, stats, symbolic_translate
from sot_core.api import refresh
from sot_core.options import Options

pytestmark = pytest.mark.usefixtures("fresh_translator")


def close(got, want):
    np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-5)


def network():
    return paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.GELU(), paddle.nn.Linear(16, 2))


def test_a_second_call_hits_the_cache_through_any_wrapper():
    def double(x):
        return x * 2

    x = paddle.ones([3])
    close(symbolic_translate(double)(x), x * 2)
    close(symbolic_translate(double)(x + 1), x * 4)
    assert (stats().translations, stats().graphs, stats().cache_hits) == (1, 1, 1)


def test_decorated_functions_and_methods_keep_their_looks():
    class Scale:
        @symbolic_translate(backend="replay")
        def apply(self, x, by=2):
            """Scales x."""
            return x * by

    assert Scale.apply.__doc__ == "Scales x."
    assert list(inspect.signature(Scale().apply).parameters) == ["x", "by"]
    assert Scale().apply(paddle.ones([1]), by=3).item() == 3


@pytest.mark.parametrize("backend", ["auto", "replay", "paddle", "native"])
def test_training_follows_eager(backend):
    reference = network()
    model = symbolic_translate(copy.deepcopy(reference), backend=backend, wait=True)
    assert isinstance(model, paddle.nn.Layer)
    assert list(model.state_dict()) == list(reference.state_dict())
    x = paddle.randn([4, 8])
    for net in (reference, model):
        optimizer = paddle.optimizer.Momentum(0.1, parameters=net.parameters())
        for _ in range(5):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
    close(model(x), reference(x))
    assert stats().graphs >= 1
    assert (stats().breaks, stats().fallbacks, stats().demotions) == (0, 0, 0)
    assert (stats().native_ops > 0) == (backend in ("auto", "native"))


def test_compiled_inference_sees_weights_changed_in_place():
    reference = network()
    model = symbolic_translate(copy.deepcopy(reference), backend="native", wait=True)
    x = paddle.randn([64, 8])
    with paddle.no_grad():
        for _ in range(4):
            close(model(x), reference(x))
        reference.set_state_dict(network().state_dict())
        model.set_state_dict(reference.state_dict())
        close(model(x), reference(x))


def test_a_downstream_framework_brings_its_own_backend():
    seen, calls = [], []

    def backend(graph, example_inputs):
        seen.extend(statement.name for statement in graph.statements)
        return lambda *inputs: calls.append(1) or graph.replay(*inputs)

    def function(x):
        return paddle.nn.functional.relu(paddle.sin(x))

    x = paddle.randn([5])
    close(symbolic_translate(function, backend=backend, wait=True)(x), function(x))
    assert seen == ["paddle.sin", "paddle.nn.functional.relu"]
    assert calls


def test_a_backend_that_fails_costs_speed_and_nothing_else():
    def backend(graph, example_inputs):
        raise RuntimeError("out of ideas")

    x = paddle.randn([5])
    with pytest.warns(UserWarning, match="out of ideas"):
        close(symbolic_translate(lambda x: x.exp(), backend=backend, wait=True)(x), x.exp())
    assert stats().demotions == 1


def test_bad_options_are_refused_with_the_choices():
    with pytest.raises(ValueError, match="native"):
        symbolic_translate(lambda x: x, backend="natve")
    with pytest.raises(TypeError, match="callable"):
        symbolic_translate(3)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": True, "weights": "int7"}, "bfloat16, int8, int4"),
        ({"weights": "int8"}, "needs freeze=True"),
        ({"freeze": 1}, "freeze must be"),
        ({"exact": None}, "exact must be"),
    ],
)
def test_bad_options_for_freezing_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        symbolic_translate(network(), **options)


@pytest.mark.once
@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("positional_options", Options("replay", full_graph=True, dynamic=False, wait=True)),
        ("named_options", Options("replay", wait=True, freeze=True, weights="int8", exact=True)),
    ],
)
def test_stored_pickles_load(sample, options):
    """Each holds a translated Tanh layer and a translated ``paddle.exp``."""
    stored = pickle.loads((Path(__file__).parent / "samples" / f"{sample}.pickle").read_bytes())
    x = paddle.randn([3])
    for layer, function in (stored, pickle.loads(pickle.dumps(stored))):
        close(function(layer(x)), x.tanh().exp())
        assert layer._sot_context.options == function._sot_context.options == options
    assert stats().graphs == 2


@pytest.mark.once
def test_a_translated_layer_loads_states_and_refreshing_thaws_its_weights(monkeypatch):
    thawed = []
    monkeypatch.setattr(backends, "thaw", thawed.append)
    layer, other = paddle.nn.BatchNorm1D(3), paddle.nn.BatchNorm1D(3)
    layer.register_buffer("table", paddle.ones([2]), persistable=False)
    other.bias.set_value(paddle.ones([3]))
    model = symbolic_translate(layer, freeze=True)
    for load in (model.set_state_dict, model.set_dict, model.load_dict):
        assert load(other.state_dict()) == ([], [])
    close(layer.bias, other.bias)
    refresh(model)
    refresh(symbolic_translate(layer.forward, freeze=True))
    tensors = [id(each) for each in (*layer.parameters(), layer.table)]
    assert [each and list(map(id, each)) for each in thawed] == [tensors, None]
    with pytest.raises(TypeError, match="not int"):
        refresh(3)


def test_an_error_points_at_the_users_line():
    def mismatched(x):
        y = x + 1
        return y @ paddle.ones([7, 7])

    with pytest.raises(ValueError) as caught:
        symbolic_translate(mismatched)(paddle.ones([2, 3]))
    places = [(frame.name, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert ("mismatched", mismatched.__code__.co_firstlineno + 2) in places


def test_a_dtype_crosses_a_break():
    def function():
        x = paddle.to_tensor(2)
        kind = x.dtype
        return (paddle.zeros([1], dtype=kind), kind) if x > 1 else None

    made, kind = symbolic_translate(function)()
    assert type(kind) is type(function()[1])
    assert kind == made.dtype == function()[1]


@pytest.mark.once
def test_core_stands_without_paddles_translator_or_the_optional_packages(run_script):
    done = run_script("""
        import sys, paddle, sot_core
        assert sot_core.symbolic_translate(lambda x: x + 1, wait=True)(paddle.ones([1])) == 2
        print(sorted({"paddle.jit.sot", "sot_export", "sot_psdb"} & set(sys.modules)))
    """)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.once
def test_without_a_c_compiler_results_are_right_and_the_user_is_told_once(run_script, tmp_path):
    source = """
        import paddle, sot_core
        for function in (lambda x: x.exp() + x, lambda x: x.sin() * x):
            x = paddle.randn([9])
            assert paddle.allclose(sot_core.symbolic_translate(function, wait=True)(x), function(x))
    """
    done = run_script(source, CC="no-such-cc", SOT_CACHE_DIR=str(tmp_path), MIN_GRAPH_SIZE="0")
    assert done.returncode == 0, done.stderr
    assert sum("no-such-cc" in line for line in done.stderr.splitlines()) == 1
