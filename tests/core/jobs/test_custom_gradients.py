"""``PyLayer`` and ``recompute`` in translated code, against eager."""

import types

import paddle
import pytest
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute
from step_harness import compare, network, noise, state_of

once = pytest.mark.once
SETTINGS = types.SimpleNamespace(scale=1.0)
LOG = []


class Clipped(PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensor()
        gradient = gradient.clone()
        gradient[x.abs() > 0.5] = 0
        return gradient


class Reversed(PyLayer):
    @staticmethod
    def forward(context, x, *, by=0.3):
        context.by = by
        return x.reshape(x.shape)

    @staticmethod
    def backward(context, gradient):
        return gradient * -context.by


class InPlace(PyLayer):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient.sin()


class Tanh(PyLayer):
    @staticmethod
    def forward(context, x):
        y = x.tanh()
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context, gradient):
        (y,) = context.saved_tensor()
        return gradient * (1 - y * y)


class Several(PyLayer):
    @staticmethod
    def forward(context, x, constant, y):
        mask, sums = x > 0, y.sum(0)
        context.mark_non_differentiable(mask)
        context.save_for_backward(x)
        return x * y + constant, mask, "text", sums, x.exp()

    @staticmethod
    def backward(context, first, mask, sums, unused):
        (x,) = context.saved_tensor()
        return first.tanh() * x.shape[0] + unused, None, (first + sums) * x


def several(h):
    first, mask, _, sums, _ = Several.apply(h, paddle.ones_like(h), h.cos())
    return paddle.where(mask, first, first * sums)


CAPTURED = {
    "clipped": Clipped.apply,
    "reversed": lambda h: Reversed.apply(h, by=0.5),
    "in place": lambda h: InPlace.apply(h) + h,
    "saves its result": Tanh.apply,
    "several": several,
}


def fitting(layer, *, is_whole=True, before_backward=lambda: None):
    def job(jit):
        first, second, seen = nn.Linear(3, 4), nn.Linear(4, 1), []

        def loss_of(x):
            return second(layer(first(x))).square().mean()

        def step(x):
            loss = loss_of(x)
            before_backward()
            loss.backward()
            return loss

        step, loss_of = (jit(step), loss_of) if is_whole else (step, jit(loss_of))
        for rows in (5, 6, 7):
            seen.append([step(noise(rows, 3)), state_of(first), state_of(second)])
        with paddle.no_grad():
            return seen, loss_of(noise(2, 3))

    return job


@pytest.mark.parametrize("is_whole", [True, pytest.param(False, marks=once)])
@pytest.mark.parametrize(
    "name", [*(pytest.param(n, marks=once) for n in [*CAPTURED][:-1]), "several"]
)
def test_a_pylayer_is_compiled_with_its_own_backward_pass(name, is_whole):
    # The caller could differentiate that one to any order, so it keeps a node of its own.
    replayed = ["attach"] if (name, is_whole) == ("saves its result", False) else []
    compare(fitting(CAPTURED[name], is_whole=is_whole)).assert_whole(*replayed)


@once
@pytest.mark.parametrize("backend", ["replay", "paddle"])
def test_other_backends_replay_a_pylayer(backend):
    assert not compare(fitting(several), backend=backend).breaks


@once
def test_a_pylayer_is_differentiated_twice():
    def job(jit):
        @jit
        def differentiate(x):
            (slope,) = paddle.grad(Tanh.apply(x * x), x, create_graph=True)
            slope.square().sum().backward()
            return x.grad

        return [differentiate(noise(5, trainable=True)) for _ in range(2)]

    compare(job).assert_whole()


class Late(InPlace):
    @staticmethod
    def backward(context, gradient):
        return gradient * SETTINGS.scale


class Logging(InPlace):
    @staticmethod
    def backward(context, gradient):
        LOG.append("backward")
        return gradient


class Noisy(InPlace):
    @staticmethod
    def backward(context, gradient):
        return gradient + paddle.rand(gradient.shape)


class Branching(InPlace):
    @staticmethod
    def backward(context, gradient):
        return gradient if gradient.sum() > 0 else gradient * 2


@once
@pytest.mark.parametrize("layer", [Late, Logging, Noisy, Branching])
def test_a_backward_pass_that_depends_on_its_moment_runs_in_paddle(layer):
    def before_backward():
        SETTINGS.scale += 1
        LOG.append("forward")
        paddle.rand([1])

    def job(jit):
        SETTINGS.scale, LOG[:] = 1.0, []
        return fitting(layer.apply, is_whole=False, before_backward=before_backward)(jit), LOG[:]

    outcome = compare(job)
    assert outcome.breaks and outcome.stats.native_ops


@pytest.mark.parametrize("as_function", [False, pytest.param(True, marks=once)])
def test_both_passes_of_recompute_are_compiled(as_function):
    def job(jit):
        blocks = nn.LayerList(nn.Sequential(network(3, 6, 3), nn.Dropout(0.3)) for _ in range(3))

        @jit
        def loss_of(x):
            for block in blocks:
                function = (lambda x, by, block=block: block(x) * by) if as_function else block
                x = x + recompute(function, x, *[2] * as_function)
            return x.square().mean()

        for _ in range(2):
            loss_of(noise(4, 3, trainable=True)).backward()
        with paddle.no_grad():
            return state_of(blocks), loss_of(noise(4, 3))

    outcome = compare(job)
    assert all("recompute" in reason for reason in outcome.breaks) and not outcome.replayed
    linears = [s for graph in outcome.graphs for s in graph.statements if "linear" in s.name]
    assert {statement.grad_enabled for statement in linears} == {True, False}
