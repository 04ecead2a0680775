"""Sizes that come from data stay in the graph, unless Python needs them."""

import numpy as np
import paddle
import pytest

import sot_core
from sot_core import reasons

pytestmark = pytest.mark.usefixtures("fresh_translator")


def sample(positives):
    signs = np.where(np.arange(12) < positives, 1, -1)
    return paddle.to_tensor((signs * (1 + np.arange(12) % 5)).reshape(3, 4), "float32", None, False)


def compare(function, counts, **options):
    fast = sot_core.symbolic_translate(function, wait=True, **options)
    for count in counts:
        seen = []
        for run in (fast, function):
            result = run(x := sample(count))
            if not result.stop_gradient:
                result.sum().backward()
            seen.append([result.numpy(), np.array(0 if x.grad is None else x.grad)])
        for found, wanted in zip(*seen):
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
    return sot_core.stats()


def with_one_mask(x):
    mask = x > 0
    return (x[mask] - paddle.masked_select(x * x, mask)).square()


WHOLE = {
    "mask": lambda x: x[x > 0].mean() * 2,
    "one mask twice": with_one_mask,
    "rows": lambda x: x[x[:, 0] != 0].tanh() @ x.T,
    "count": lambda x: x.tanh() * len(paddle.nonzero(x > 0)),
    "indices": lambda x: paddle.gather_nd(x, paddle.nonzero(x > 0)).exp(),
    "unique": lambda x: paddle.unique(x.detach(), return_counts=True)[1] * 2 + 1,
}


@pytest.mark.parametrize("name", WHOLE)
def test_one_compiled_graph_serves_every_count(name):
    stats = compare(WHOLE[name], [5, 2, 12, 7], full_graph=True)
    assert (stats.translations, stats.breaks, stats.demotions) == (1, 0, 0)
    assert stats.native_ops >= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x[x > 0]) > 4 else -x,
        lambda x: paddle.stack([each * 2 for each in x[x > 0]]),
        lambda x: x[x > 0][:4] * 2,
        lambda x: x[x > 0] + x[x > 0],
        lambda x: x * len(str(x[x > 0].shape)),
    ],
)
def test_a_count_that_python_needs_breaks_the_graph(function):
    stats = compare(function, [5, 3, 12])
    assert stats.breaks and not stats.fallbacks
    with pytest.raises(sot_core.BreakGraphError) as caught:
        sot_core.symbolic_translate(function, full_graph=True)(sample(5))
    assert isinstance(caught.value.reason.root, reasons.DataDependencyDynamicShapeBreak)


def test_few_elements_with_a_gradient_are_left_to_python_and_then_to_a_break():
    calls = []

    def function(x):
        calls.append(0)
        return x[x > 0] * 2

    assert not compare(function, [5, 0, 1, 6]).breaks and len(calls) == 8
    assert compare(function, [0, 0, 0, 0, 5]).breaks


def test_a_mask_that_changes_has_another_count():
    def function(x):
        mask = x > 0
        first = x.detach()[mask].sum()
        mask[0] = False
        return x.detach()[mask] * first

    compare(function, [7, 12])


def test_a_whole_step_with_a_masked_loss_follows_eager():
    def losses(jit):
        paddle.seed(0)
        model = paddle.nn.Linear(4, 4)
        optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())

        @jit
        def step(x):
            loss = model(x)[x > 0].square().sum()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        return [float(step(sample(count).detach())) for count in (5, 6, 9, 1, 3, 12)]

    found = losses(lambda f: sot_core.symbolic_translate(f, wait=True))
    np.testing.assert_allclose(found, losses(lambda f: f), rtol=1e-4)
    assert sot_core.stats().native_ops and not sot_core.stats().demotions


def test_another_backend_gets_a_break():
    assert compare(WHOLE["mask"], [5, 3], backend=lambda graph, _: graph.replay).breaks == 1
