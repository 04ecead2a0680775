"""Arithmetic in bfloat16 and int8."""

import numpy as np
import paddle
import pytest
from paddle import nn

import sot_core
from sot_compiler.compiler import own_digest
from sot_compiler.kernels.gemm.packed import Packed
from sot_core import events, symbolic_translate
from sot_core.backends import rounding

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


@pytest.fixture(autouse=True)
def as_with_bfloat16(monkeypatch):
    """Without the instructions, the same kernels still round the weights."""
    real = rounding.narrowing

    def narrowing(chosen):
        return real(chosen) | {"precision": chosen.precision, "has_bfloat16": True}

    monkeypatch.setattr("sot_core.backends.native.requests.narrowing", narrowing)


@pytest.fixture
def sources():
    found = []
    with events.listen(lambda e: isinstance(e, events.Compiled) and found.append(e.source)):
        yield found


def convolutions():
    paddle.seed(0)
    layers = nn.Conv2D(64, 128, 3, padding=1), nn.BatchNorm2D(128), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2D(128, 128, 1))
    model.eval()
    return model


def error(got, want):
    return float((got - want).norm() / want.norm())


@pytest.fixture
def x():
    with paddle.no_grad():
        yield paddle.randn([3, 64, 20, 20])


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"precision": "bfloat16"}, 1e-4, 0.006),
        ({"precision": "int8"}, 2e-3, 0.025),
        ({"weights": "int8"}, 2e-3, 0.015),
        ({"weights": "int4", "precision": "int8"}, 0.03, 0.15),
    ],
    ids=str,
)
def test_results_are_near_and_steady_and_the_model_is_left_alone(x, options, least, most):
    model = convolutions()
    want, fast = model(x), symbolic_translate(model, freeze=True, **options)
    first = fast(x)
    assert first.dtype == want.dtype and least < error(first, want) < most
    assert error(fast(x), first) == 0 and error(model(x), want) == 0
    assert all(error(fast(x * scale), model(x * scale)) < most for scale in (1e-3, 1e3))
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


@pytest.mark.parametrize("side", [6, 40])
def test_one_request_of_a_batch_does_not_change_another(side):
    fast = symbolic_translate(convolutions(), freeze=True, precision="int8")
    with paddle.no_grad():
        x = paddle.randn([3, 64, side, side])
        before = fast(x)
        for neighbour in (1e6, float("inf"), float("nan")):
            x[0, 5, 2, 2] = neighbour
            assert error(fast(x)[1:], before[1:]) == 0
            assert bool(fast(x)[0].isnan().any()) == (neighbour != 1e6)


def test_a_first_request_with_nan_does_not_cost_the_compiled_code(x):
    fast = symbolic_translate(convolutions(), freeze=True, precision="int8")
    assert fast(x * float("nan")).isnan().all() and fast(x).isfinite().all()
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


def test_a_channel_whose_weights_make_up_for_its_size_costs_little(x):
    model = convolutions()
    x[:, 7] *= 100
    model[0].weight[:, 7] /= 100
    assert error(symbolic_translate(model, freeze=True, precision="int8")(x), model(x)) < 0.03


def test_a_transformer_rounds_its_products_and_its_attention(sources):
    model = nn.TransformerEncoderLayer(64, 2, 128, activation="gelu")
    model.eval()
    fast = symbolic_translate(model, freeze=True, precision="int8", dynamic=True)
    with paddle.no_grad():
        for length in (40, 301, 3):
            x = paddle.randn([2, length, 64])
            assert 1e-4 < error(fast(x), model(x)) < 0.02
    assert "sot_packed_bytes" in sources[0] and "sot_attention_bfloat16" in sources[0]


@pytest.mark.parametrize(("precision", "fault"), [("bfloat16", 1.02), ("int8", 1.09)])
def test_the_check_tells_a_small_fault_from_rounding(precision, fault, monkeypatch):
    layer = nn.Linear(96, 80)
    fast = symbolic_translate(layer, freeze=True, precision=precision)
    digest = f"{own_digest()} with a fault"
    monkeypatch.setattr("sot_compiler.compiler.own_digest", lambda: digest)
    monkeypatch.setattr("sot_compiler.builds.own_digest", lambda: digest)
    real = Packed.fields
    faulty = {"epilogue.scale": f"(float[80]){{[0 ... 79] = {fault}f}}"}
    monkeypatch.setattr(Packed, "fields", lambda self: real(self) | faulty)
    with paddle.no_grad(), pytest.warns(UserWarning, match="differs from replay"):
        x = paddle.randn([50, 96])
        assert error(fast(x), layer(x)) == 0


def test_the_check_allows_for_a_network_that_magnifies_rounding():
    paddle.seed(0)
    wild = nn.initializer.Normal(std=0.4)
    layers = [(nn.Linear(64, 64, weight_attr=wild), nn.Tanh()) for _ in range(10)]
    model = nn.Sequential(*(each for pair in layers for each in pair))
    with paddle.no_grad():
        x = paddle.randn([50, 64])
        assert error(symbolic_translate(model, freeze=True, precision="int8")(x), model(x)) > 0.1
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


def test_training_in_bfloat16_follows_eager_and_keeps_float32_weights(sources):
    def train(wrap):
        paddle.seed(0)
        layers = nn.Conv2D(16, 32, 3, 2), nn.GELU(), nn.Flatten(), nn.Linear(288, 64)
        model = nn.Sequential(*layers)
        optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())

        @wrap
        def step(x):
            loss = (model(x) - x[:, 0].flatten(1)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        losses = [float(step(paddle.randn([32, 16, 8, 8]))) for _ in range(20)]
        assert model[0].weight.dtype == paddle.float32
        return losses

    found = train(symbolic_translate(precision="bfloat16"))
    np.testing.assert_allclose(found, train(lambda step: step), rtol=0.01)
    assert sources[-1].count("sot_narrow_") == 5 and not sot_core.stats().demotions


def test_bfloat16_is_left_out_where_the_processor_gains_nothing(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(rounding.targets, "processor_features", lambda: {"avx2"})
    layer = nn.Linear(96, 80)
    with paddle.no_grad():
        x = paddle.randn([50, 96])
        fast = symbolic_translate(layer, freeze=True, precision="bfloat16")
        assert error(fast(x), layer(x)) < 1e-6 and sot_core.stats().native_ops


def test_bad_options_name_the_choices():
    with pytest.raises(ValueError, match="bfloat16"):
        symbolic_translate(convolutions(), precision="half")
    with pytest.raises(ValueError, match="freeze"):
        symbolic_translate(convolutions(), precision="int8")


def test_a_profile_says_what_each_layer_got_and_lost():
    model = nn.Sequential(nn.Conv2D(3, 32, 3), nn.ReLU(), nn.Conv2D(32, 32, 3), nn.Conv2D(32, 4, 1))
    seen = {}
    with paddle.no_grad(), events.listen(lambda event: seen.update({type(event): event})):
        symbolic_translate(model, freeze=True, precision="int8")(paddle.randn([2, 3, 20, 20]))
        steps = seen[events.Compiled].profile(*seen[events.Translated].example_inputs)
    first, second, third = (step for step in steps if step.flops)
    assert (first.arithmetic, second.arithmetic, third.arithmetic) == ("bfloat16", "int8", None)
    assert 5e-4 < first.error < 4e-3 < second.error < 2e-2 and third.error is None


def test_a_profile_takes_sizes_that_change():
    model, seen = nn.TransformerEncoderLayer(64, 2, 128), {}
    model.eval()
    fast = symbolic_translate(model, freeze=True, precision="int8", dynamic=True)
    with paddle.no_grad(), events.listen(lambda event: seen.update({type(event): event})):
        fast(paddle.randn([3, 21, 64]))
        steps = seen[events.Compiled].profile(*seen[events.Translated].example_inputs)
    assert any(step.arithmetic == "int8" and 0 < step.error < 0.05 for step in steps)


@pytest.mark.parametrize("side", [14, 50])
def test_the_levels_that_a_depthwise_convolution_leaves_cost_no_accuracy(side):
    model = nn.Sequential(nn.Conv2D(48, 48, 3, padding=1, groups=48), nn.Conv2D(48, 90, 1))
    with paddle.no_grad():
        model[0].bias.set_value(3 * paddle.randn([48]))
        x = paddle.randn([3, 48, side, side]) * 2
        fast = symbolic_translate(model, freeze=True, precision="int8")
        got, want = fast(x), model(x)
        levels = want.mean([2, 3], keepdim=True)
        assert 2e-3 < error(got - levels, want - levels) < 0.025
        x[0] *= 1e3
        assert error(fast(x)[1:], got[1:]) == 0


def test_a_gradient_that_cancels_exactly_is_no_fault():
    model = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.1)
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())

    @symbolic_translate(precision="bfloat16")
    def step(x):
        (100 * model(x) * x).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(3):
        step(paddle.randn([4, 32, 64]))
    assert sot_core.stats().native_ops and not sot_core.stats().demotions
