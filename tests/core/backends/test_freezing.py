"""Frozen copies belong to their model, are shared among its graphs, and go when it does."""

import ctypes
import gc

import numpy as np
import paddle
import pytest
from paddle import nn

import sot_core
from sot_core.backends.native import frozen

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator", "compiled")]


@pytest.fixture
def compiled():
    frozen.thaw(None)
    with paddle.no_grad():
        yield
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


def network():
    layers = nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 40)
    model = nn.Sequential(*layers)
    model.eval()
    return model


def freeze(model, **options):
    return sot_core.symbolic_translate(model, freeze=True, wait=True, **options)


def error(fast, model, batch=2):
    x = paddle.randn([batch, 3, 8, 8])
    found, wanted = fast(x).numpy(), model(x).numpy()
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_two_models_share_a_translation_but_no_weights_and_free_their_own():
    first, second = network(), network()
    assert error(freeze(first), first) < 1e-4
    copies = len(frozen._shared)
    assert error(freeze(second), second) < 1e-4
    assert (sot_core.stats().translations, len(frozen._shared)) == (1, 2 * copies) and copies
    del first
    gc.collect()
    assert len(frozen._shared) == copies and error(freeze(second), second) < 1e-4


def test_the_graphs_of_one_model_share_its_copies():
    model = nn.Linear(64, 128)
    freeze(model)(paddle.rand([40, 64]))
    copies = len(frozen._shared)
    freeze(model)(paddle.rand([50, 64]))
    assert (sot_core.stats().translations, len(frozen._shared)) == (2, copies) and copies


def test_a_write_that_goes_round_paddle_is_read_on_request():
    fast = freeze(model := network())
    error(fast, model)
    weight = model[4].weight
    ctypes.memset(weight.data_ptr(), 0, weight.numpy().nbytes // 2)
    assert error(fast, model) > 0.1
    sot_core.refresh(fast)
    assert error(fast, model) < 1e-4
    fast.set_state_dict(network().state_dict())
    assert error(fast, model) < 1e-4


def test_training_and_moving_statistics_drop_the_copies():
    fast = freeze(model := network())
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for with_gradient in (True, False, True):
        assert error(fast, model) < 1e-4
        model.train()
        with paddle.set_grad_enabled(with_gradient):
            loss = fast(paddle.randn([2, 3, 8, 8]) + 3).square().mean()
        if with_gradient:
            loss.backward()
            optimizer.step()
        model.eval()
    assert error(fast, model) < 1e-4


def test_a_step_that_is_not_frozen_itself_drops_the_copies_too():
    fast = freeze(model := network())
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

    def step(x):
        fast(x).square().mean().backward()
        optimizer.step()

    step = sot_core.symbolic_translate(step, wait=True)
    for _ in range(3):
        assert error(fast, model) < 1e-4
        step(paddle.randn([2, 3, 8, 8]) + 3)


@pytest.mark.parametrize(("weights", "limit"), [("bfloat16", 0.01), ("int8", 0.03), ("int4", 0.25)])
def test_narrow_weights_are_near(weights, limit):
    model = network()
    assert 1e-5 < error(freeze(model, weights=weights), model) < limit
