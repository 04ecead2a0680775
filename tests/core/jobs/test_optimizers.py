"""Paddle's optimizers in whole steps and by themselves, against eager over many steps."""

import copy
import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, optimizer, regularizer
from step_harness import compare, network, noise, state_of

import sot_core

once = pytest.mark.once
KINDS = {
    "SGD": optimizer.SGD,
    "Momentum": optimizer.Momentum,
    "Adam": optimizer.Adam,
    "AdamW": optimizer.AdamW,
    "Adamax": optimizer.Adamax,
    "Adagrad": optimizer.Adagrad,
    "Adadelta": optimizer.Adadelta,
    "RMSProp": optimizer.RMSProp,
    "Lamb": optimizer.Lamb,
}
SETTINGS = [
    ("SGD", {"weight_decay": regularizer.L1Decay(0.01)}),
    ("SGD", {"grad_clip": nn.ClipGradByValue(0.05)}),
    ("Momentum", {"use_nesterov": True, "weight_decay": 0.1, "rescale_grad": 0.5}),
    ("Momentum", {"grad_clip": nn.ClipGradByNorm(0.1)}),
    ("Momentum", {"use_multi_tensor": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "beta2": 0.8, "epsilon": 1e-3}),
    ("AdamW", {"weight_decay": 0.5, "apply_decay_param_fun": lambda name: ".w_" in name}),
    ("AdamW", {"grad_clip": nn.ClipGradByGlobalNorm(0.1), "amsgrad": True, "lazy_mode": True}),
    ("Adamax", {"beta1": 0.5, "epsilon": 1e-2}),
    ("Adagrad", {"initial_accumulator_value": 0.1, "epsilon": 1e-2}),
    ("Adadelta", {"rho": 0.5, "epsilon": 1e-2}),
    ("RMSProp", {"centered": True, "momentum": 0.5, "epsilon": 1e-2}),
    ("Lamb", {"exclude_from_weight_decay_fn": lambda param: param.ndim == 1, "epsilon": 1e-2}),
    ("Lamb", {"lamb_weight_decay": 0.0, "always_adapt": True}),
]


def training(make, *, steps=20, dtype="float32", wraps="step", adjust=None):
    def job(jit):
        model = network(3, 5, 2).to(dtype=dtype)
        if adjust:
            adjust(model)
        chosen = make(model)
        chosen = jit(chosen) if wraps == "optimizer" else chosen

        def step(x, y):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            chosen.step()
            chosen.clear_grad()
            if isinstance(chosen._learning_rate, optimizer.lr.LRScheduler):
                chosen._learning_rate.step()
            return loss

        step = jit(step) if wraps == "step" else step
        losses = [step(noise(6, 3, dtype=dtype), noise(6, 2, dtype=dtype)) for _ in range(steps)]
        return losses, state_of(model, chosen)

    return job


def of_kind(kind, rate=0.05, **settings):
    return lambda model: KINDS[kind](copy.deepcopy(rate), parameters=model.parameters(), **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_with_each_optimizer_is_one_compiled_graph(kind):
    outcome = compare(training(of_kind(kind)))
    outcome.assert_whole()
    assert outcome.stats.translations == 3
    assert any(kind.lower() in each.name for each in outcome.graphs[-1].statements)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_float64_keeps_its_precision(kind):
    compare(training(of_kind(kind), dtype="float64"), tolerance=1e-10).assert_whole()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_settings_of_optimizers(kind, settings):
    compare(training(of_kind(kind, **settings))).assert_whole()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_groups_have_settings_of_their_own(kind):
    def make(model):
        own = {"learning_rate": 0.3, "grad_clip": nn.ClipGradByGlobalNorm(0.1), "beta1": 0.6}
        own |= {"weight_decay": 0.2, "momentum": 0.3, "epsilon": 1e-2, "lamb_weight_decay": 0.3}
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), **own}]
        return KINDS[kind](0.05, parameters=groups)

    compare(training(make)).assert_whole()


@once
def test_a_parameter_has_its_own_rate_and_regularizer_and_may_be_frozen():
    def adjust(model):
        model[0].weight.optimize_attr["learning_rate"] = 0.1
        model[0].weight.need_clip = False
        model[0].bias.stop_gradient = True
        model[2].weight.regularizer = regularizer.L2Decay(0.5)
        model[2].bias.regularizer = regularizer.L1Decay(0.5)

    make = of_kind("Momentum", grad_clip=nn.ClipGradByGlobalNorm(0.1))
    compare(training(make, adjust=adjust)).assert_whole()


@once
@pytest.mark.parametrize(
    "schedule",
    [
        optimizer.lr.StepDecay(0.1, step_size=7),
        optimizer.lr.LinearWarmup(optimizer.lr.CosineAnnealingDecay(0.1, 9), 5, 0, 0.1),
        optimizer.lr.LambdaDecay(0.1, lambda epoch: 1 / (1 + epoch)),
    ],
)
def test_a_changing_rate_translates_nothing(schedule):
    outcome = compare(training(of_kind("Adam", schedule)))
    outcome.assert_whole()
    assert len(outcome.graphs) == 3


@once
def test_a_rate_that_is_set_between_steps_is_used():
    def job(jit):
        model = network(3, 2)
        sgd = optimizer.SGD(0.1, parameters=model.parameters())

        @jit
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            sgd.minimize(loss)
            model.clear_gradients()

        for number in range(8):
            step(noise(4, 3))
            sgd.set_lr(0.01 * number)
        return state_of(model, sgd)

    outcome = compare(job)
    outcome.assert_whole()
    assert len(outcome.graphs) == 3


class SignDescent(optimizer.Optimizer):
    def _append_optimize_op(self, block, param_and_grad):
        param, grad = param_and_grad
        param.subtract_(self._create_param_lr(param_and_grad) * grad.sign())


class Shrinking(optimizer.Adam):
    def step(self):
        super().step()
        with paddle.no_grad():
            for param in self._parameter_list:
                param.set_value(param * 0.99)


class ThroughNumpy(optimizer.SGD):
    def _append_optimize_op(self, block, param_and_grad):
        param, grad = param_and_grad
        param.set_value(param.numpy() - 0.1 * np.tanh(grad.numpy()))


@once
@pytest.mark.parametrize("wraps", ["step", "optimizer"])
@pytest.mark.parametrize("cls", [SignDescent, Shrinking, ThroughNumpy])
def test_a_subclass_is_captured_or_else_runs_as_one_call(cls, wraps):
    job = training(lambda model: cls(0.05, parameters=model.parameters()), wraps=wraps, steps=6)
    outcome = compare(job)
    if cls is ThroughNumpy:
        assert len(outcome.breaks) == 1 and outcome.stats.native_ops
    else:
        outcome.assert_whole()


@pytest.mark.parametrize("kind", [pytest.param("Momentum", marks=once), "AdamW"])
def test_a_translated_optimizer_is_compiled_in_an_eager_loop(kind):
    make = of_kind(kind, optimizer.lr.NoamDecay(4, 5), grad_clip=nn.ClipGradByGlobalNorm(0.1))
    outcome = compare(training(make, wraps="optimizer"))
    outcome.assert_whole()
    assert len(outcome.graphs) == 2


@once
def test_a_translated_optimizer_is_one_of_its_class_and_shares_its_state():
    model = network(3, 2)
    eager = optimizer.Adam(0.1, parameters=model.parameters())
    fast = sot_core.symbolic_translate(eager)
    assert isinstance(fast, optimizer.Adam) and type(fast).__name__ == "Adam"
    fast.set_lr(0.5)
    assert eager.get_lr() == 0.5
    assert vars(sot_core.symbolic_translate(fast)) is vars(eager)
    assert type(type(fast)(0.1, parameters=model.parameters())) is optimizer.Adam
    copied = copy.deepcopy(fast)
    assert type(copied) is type(fast) and vars(copied) is not vars(eager)


@once
def test_a_translated_optimizer_serves_model_fit():
    def job(jit):
        net = network(3, 5, 2)
        data = paddle.io.TensorDataset([noise(24, 3), noise(24, 2)])
        adam = optimizer.Adam(optimizer.lr.ExponentialDecay(0.05, 0.9), parameters=net.parameters())
        model = paddle.Model(net)
        model.prepare(jit(adam), nn.MSELoss())
        model.fit(data, batch_size=4, epochs=2, shuffle=False, verbose=0)
        return state_of(net, adam)

    outcome = compare(job)
    outcome.assert_whole()
    assert any(each.name.endswith("adam_") for each in outcome.graphs[-1].statements)


@once
def test_checkpoints_move_between_eager_and_translated_runs(tmp_path):
    def job(jit):
        def run(wrap, is_resumed):
            with paddle.utils.unique_name.guard():
                model = network(3, 5, 2)
                adam = optimizer.Adam(0.05, parameters=model.parameters())
                if is_resumed:
                    model.set_state_dict(paddle.load(str(tmp_path / "model")))
                    adam.set_state_dict(paddle.load(str(tmp_path / "adam")))
                step = wrap(functools.partial(descend, model, adam))
                for _ in range(4):
                    step(noise(4, 3))
            paddle.save(model.state_dict(), str(tmp_path / "model"))
            paddle.save(adam.state_dict(), str(tmp_path / "adam"))
            return state_of(model, adam)

        return run(jit, False), run(lambda step: step, True), run(jit, True)

    compare(job).assert_whole()


def descend(model, chosen, x):
    model(x).square().mean().backward()
    chosen.step()
    chosen.clear_grad()


@once
def test_a_parameter_that_is_trained_from_a_later_step_gets_its_state_then():
    def job(jit):
        model = network(3, 5, 2)
        model[0].weight.stop_gradient = True
        adam = optimizer.Adam(0.05, parameters=model.parameters())
        step = jit(descend)
        for number in range(8):
            model[0].weight.stop_gradient = not 3 <= number < 6
            step(model, adam, noise(4, 3))
        return state_of(model, adam)

    compare(job).assert_whole()


@once
def test_a_schedules_error_reaches_the_handler_in_the_step():
    def job(jit):
        model = network(3, 2)
        schedule = optimizer.lr.OneCycleLR(0.1, total_steps=4)
        adam = optimizer.Adam(schedule, parameters=model.parameters())

        @jit
        def step(x):
            try:
                descend(model, adam, x)
                schedule.step()
            except ValueError:
                return "over"
            return adam.get_lr()

        return [step(noise(4, 3)) for _ in range(6)], state_of(model, adam)

    compare(job).assert_whole()


@once
def test_gradients_are_replaced_before_the_update():
    def job(jit):
        model = network(3, 2)
        sgd = optimizer.SGD(0.1, parameters=model.parameters())

        @jit
        def step(x):
            model(x).square().mean().backward()
            for param in model.parameters():
                param.grad = param.grad.tanh() * 3
            sgd.step()

        for _ in range(4):
            step(noise(4, 3))
        return state_of(model)

    compare(job).assert_whole()
