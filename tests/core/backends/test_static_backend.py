"""The paddle backend runs real static programs, and no program can tell them from eager."""

import concurrent.futures

import numpy as np
import paddle
import pytest

import sot_core
from sot_core.backends.static import building
from sot_core.backends.static.mode import static_program


@pytest.fixture(autouse=True)
def static_calls(monkeypatch):
    """The static programs that ran, one entry for each call."""
    calls, call = [], building.StaticFunction.__call__

    def counted(self, *inputs):
        calls.append(self)
        return call(self, *inputs)

    monkeypatch.setattr(building.StaticFunction, "__call__", counted)
    sot_core.reset()
    with sot_core.min_graph_size_guard(0), sot_core.strict_mode_guard(True):
        yield calls


def translate(function, **options):
    return sot_core.symbolic_translate(function, backend="paddle", full_graph=True, **options)


def leaf(scale=1.0):
    values = np.float32([[0.5, -2.0], [3.0, 0.25]]) * scale
    return paddle.to_tensor(values, stop_gradient=False)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for got, wanted in zip(found, expected):
        if isinstance(wanted, paddle.Tensor):
            assert (got.dtype, got.stop_gradient) == (wanted.dtype, wanted.stop_gradient)
            tolerance = 1e-12 if wanted.dtype == paddle.float64 else 1e-5
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), tolerance, tolerance)
        else:
            assert got == wanted


def training(jit):
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 2))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    step, x = jit(lambda x: model(x).square().mean()), paddle.randn([3, 4])
    for _ in range(3):
        step(x).backward()
        optimizer.step()
        optimizer.clear_grad()
    with paddle.no_grad():
        return step(x), *model.parameters()


def double_backward(jit):
    x, w = leaf(0.3), leaf(0.1)
    loss = jit(lambda x, w: ((x @ w).tanh() * (x > 0).astype("float32")).sum())(x, w * x)
    (slope,) = paddle.grad(loss, x, create_graph=True)
    slope.square().sum().backward()
    return slope, x.grad, w.grad


def retained_graph(jit):
    x = leaf()
    loss = jit(lambda x: (x.exp() * x).sum())(x)
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(SystemError, match="retain_graph"):
        loss.backward()
    return (x.grad,)


def outputs_that_part_ways(jit):
    def function(a, b):
        hidden = a * 2
        return hidden, (hidden * hidden).sum(), b.exp()

    a, b = leaf(), leaf()
    hidden, loss, _ = jit(function)(a, b)
    hidden.register_hook(lambda grad: grad * 10)
    loss.backward()
    return a.grad, b.grad


def inputs_changed_before_backward(jit):
    x, shift, factor = leaf(), paddle.ones([2]), paddle.ones([2])
    function = jit(lambda x, shift, factor: ((x + shift).tanh() * factor).sum())
    loss = function(x, shift, factor)
    shift.scale_(3.0)
    loss.backward()
    loss = function(x, shift, factor)
    factor.scale_(3.0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    return (x.grad,)


def detached_input(jit):
    x, function = leaf(), jit(lambda x, s: (x.detach() * s).sum())
    return function(x, paddle.full([2, 2], 3.0)), function(x, paddle.full([2, 2], 3.0)), x


def views_and_writes(jit):
    def function(x):
        row = x[0]
        before = row * 2
        x.scale_(3.0)
        return before, row + 1, x.transpose([1, 0]), x + 1, x + 1

    x = leaf().detach()
    outputs = jit(function)(x)
    x.zero_()
    outputs[-1].zero_()
    return outputs


def random_draws(jit):
    x, function = leaf(), jit(lambda x: paddle.nn.functional.dropout(x * 2) + paddle.rand([2]))
    outputs = function(x), function(x)
    outputs[1].sum().backward()
    return *outputs, x.grad, paddle.rand([1])


def double_precision(jit):
    x = leaf().astype("float64").detach()
    return (jit(lambda x: (x * 0.1 + 1 / 3).exp() / 3)(x),)


def mixed_dtypes(jit):
    single, function = leaf().detach(), jit(lambda a, b: (a + b, b * a.exp()))
    others = single.astype("float64").sum(), paddle.to_tensor(2)
    return [output for other in others for output in function(single, other)]


def unused_bad_index(jit):
    def function(x, index):
        paddle.gather(x, index)
        return x + 1

    function, x = jit(function), leaf().detach()
    output = function(x, paddle.to_tensor([1]))
    with pytest.raises(Exception, match="index") as caught:
        function(x, paddle.to_tensor([7]))
    return output, caught.type, function(x, paddle.to_tensor([0]))


SCENARIOS = [training, double_backward, retained_graph, outputs_that_part_ways, detached_input]
SCENARIOS += [inputs_changed_before_backward, views_and_writes, random_draws, double_precision]
SCENARIOS += [mixed_dtypes, unused_bad_index]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_it_behaves_as_eager(scenario, static_calls):
    paddle.seed(0)
    expected = scenario(lambda function: function)
    paddle.seed(0)
    assert_same(scenario(translate), expected)
    assert static_calls
    assert sot_core.stats().demotions == 0


def test_a_size_that_comes_again_gets_its_program(static_calls):
    def function(x):
        return (x.reshape([x.shape[0] * 2, -1]).sum(0) / x.shape[0],)

    translated = translate(function, dynamic=True)
    for rows in (2, 3, 4, 3, 2):
        x = paddle.randn([rows, 4])
        assert_same(translated(x), function(x))
    assert (sot_core.stats().translations, len(set(static_calls))) == (1, 2)


def test_a_program_that_disagrees_is_demoted_and_effects_happen_once(monkeypatch):
    def function(x):
        x.scale_(2.0)
        return x.exp() + 1

    monkeypatch.setattr(building.StaticFunction, "__call__", lambda _, x: (x * 0,))
    x = paddle.ones([1])
    with sot_core.strict_mode_guard(False), pytest.warns(UserWarning, match="disagreed"):
        output = translate(function)(x)
    assert_same([output, x], [function(paddle.ones([1])), paddle.full([1], 2.0)])
    assert sot_core.stats().demotions == 1


def test_paddles_flags_are_left_as_they_were():
    before = paddle.get_flags("FLAGS_pir_apply_inplace_pass")
    translate(lambda x: x * x)(leaf()).sum().backward()
    assert paddle.get_flags("FLAGS_pir_apply_inplace_pass") == before


def test_a_thread_that_starts_while_a_program_is_built_stays_eager():
    with static_program(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert not paddle.in_dynamic_mode()
        assert pool.submit(lambda: (paddle.ones([1]) + 1).item()).result() == 2
