"""Backward passes, ``grad`` and failures inside a translated function, against eager."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from step_harness import compare, network, noise, plain, state_of

once = pytest.mark.once


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


@pytest.mark.parametrize("to_zero", [True, pytest.param(False, marks=once)])
def test_gradients_accumulate_across_eager_and_translated_calls(to_zero):
    def job(jit):
        model = network(3, 4, 1)

        def differentiate(x, clears_first, clears_last):
            if clears_first:
                model.clear_gradients(to_zero)
            model(x).square().mean().backward()
            norm = model[0].weight.grad.detach().abs().sum()
            if clears_last:
                model.clear_gradients(to_zero)
            return norm

        translated, seen = jit(differentiate), []
        for who, *clears in [
            "T00",
            "T00",
            "E00",
            "T01",
            "E00",
            "E01",
            "T00",
            "E00",
            "T10",
            "E00",
            "E01",
            "T01",
            "T01",
            "T00",
        ]:
            function = translated if who == "T" else differentiate
            seen.append([function(noise(4, 3), *(each == "1" for each in clears)), state_of(model)])
        return seen

    compare(job).assert_whole()


@once
def test_a_gradient_that_was_kept_sees_what_it_would_in_eager_mode():
    def job(jit):
        model = network(3, 1)

        @jit
        def differentiate(x, clears):
            if clears:
                model.clear_gradients()
            model(x).square().sum().backward()
            return model[0].weight.grad

        kept = [differentiate(noise(2, 3), clears) for clears in (True, False, False, True, True)]
        # Written after it was cleared, and so replaced by the next backward pass.
        model.clear_gradients()
        model[0].weight.grad.set_value(noise(3, 1))
        return plain(kept), differentiate(noise(2, 3), False)

    compare(job).assert_whole()


@once
def test_two_backward_passes_and_two_updates_are_one_graph():
    def job(jit):
        model = network(3, 4, 1)
        sgd = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        sgd.step()

        @jit
        def step(x):
            for _ in range(2):
                out = model(x)
                out.mean().backward(retain_graph=True)
                paddle.autograd.backward([out.square(), out.sin()], [x[:, :1], None])
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                sgd.step()
                sgd.clear_grad()
            return out.detach()

        return [step(noise(5, 3)) for _ in range(4)], state_of(model)

    outcome = compare(job)
    outcome.assert_whole()
    assert len(outcome.graphs) == 2


@once
def test_an_update_that_is_written_out_is_compiled_and_counts_its_writes():
    def job(jit):
        model, teacher = network(3, 4, 1), network(3, 4, 1)

        @jit
        def step(x):
            with paddle.no_grad():
                target = teacher(x)
            (model(x) - target).square().mean().backward()
            with paddle.no_grad():
                for param, average in zip(model.parameters(), teacher.parameters()):
                    param.subtract_(0.1 * param.grad)
                    average.scale_(0.9).add_(0.1 * param)
            model.clear_gradients(False)

        for _ in range(3):
            step(noise(5, 3))
        pending = model(noise(5, 3)).sum()
        step(noise(5, 3))
        versions = [param.inplace_version > 0 for param in model.parameters()]
        return (
            attempt(pending.backward),
            versions,
            plain([model.parameters(), teacher.parameters()]),
        )

    compare(job).assert_whole()


@once
def test_a_parameter_that_takes_no_part_gets_no_gradient():
    def job(jit):
        model, x = network(3, 3, 3, 3), noise(3, 3, trainable=True)

        @jit
        def differentiate():
            wide = model[0].bias.expand_as(model[2].weight)
            (wide * model[4](x).detach()).sum().backward()

        differentiate()
        return state_of(model), x.grad

    compare(job).assert_whole()


def test_the_history_of_a_returned_loss_is_used_up_unless_it_was_retained():
    def job(jit):
        model = network(3, 4, 1)

        @jit
        def differentiate(x, retains):
            loss = model(x).square().mean()
            loss.backward(retain_graph=retains)
            return loss, loss * 2

        seen = []
        for retains in (False, False, True, True):
            loss, twice = differentiate(noise(4, 3), retains)
            seen.append([loss, loss.is_leaf, attempt(twice.backward), state_of(model)])
            seen.append([attempt(loss.backward) for _ in range(3)])
        return seen

    assert not compare(job).breaks


@once
def test_a_second_backward_pass_in_the_function_raises():
    def job(jit):
        model = network(3, 1)

        @jit
        def twice(x):
            loss = model(x).square().mean()
            loss.backward()
            loss.backward()

        return [attempt(twice, noise(4, 3)) for _ in range(3)], state_of(model)

    assert compare(job).stats.native_ops


def hook_on_weight(model, x, log):
    model[0].weight.register_hook(lambda gradient: gradient * 3)
    return x


def reduce_hook(model, x, log):
    model[0].weight._register_backward_hook(lambda: log.append("ready"))
    return x


def history_from_outside(model, x, log):
    return x * model[2].bias


@pytest.mark.parametrize(
    "change", [hook_on_weight, reduce_hook, pytest.param(history_from_outside, marks=once)]
)
def test_what_lies_outside_the_graph_takes_part_in_the_backward_pass(change):
    def job(jit):
        model, log = network(3, 4, 1), []
        differentiate = jit(lambda x: model(x).square().mean().backward())
        for _ in range(3):
            differentiate(noise(4, 3, trainable=True))
        for _ in range(2):
            differentiate(change(model, noise(4, 3, trainable=True), log))
        return log, state_of(model)

    (reason,) = compare(job).breaks
    assert "hook" in reason or "began before" in reason


@once
def test_a_sparse_gradient_does_not_break_the_step():
    def job(jit):
        table = nn.Embedding(9, 4, sparse=True)
        sgd = paddle.optimizer.SGD(0.1, parameters=table.parameters())

        @jit
        def step(ids):
            table(ids).square().sum().backward()
            sgd.step()
            sgd.clear_grad()

        for _ in range(3):
            step(paddle.randint(0, 9, [5]))
        return table.weight

    assert not compare(job).breaks


@once
@pytest.mark.parametrize("backend", ["auto", "paddle", "replay"])
def test_a_step_with_an_operator_that_is_replayed(backend):
    def job(jit):
        model = network(3, 4, 3)
        adam = paddle.optimizer.Adam(0.05, parameters=model.parameters())

        @jit
        def step(x):
            loss = paddle.linalg.det(model(x)).square() + model(x * 2).mean()
            loss.backward()
            adam.step()
            adam.clear_grad()
            return loss

        return [step(noise(3, 3)) for _ in range(5)], state_of(model, adam)

    outcome = compare(job, backend=backend)
    assert not outcome.breaks
    if backend == "auto":
        outcome.assert_whole("det", "backward")


def classifier():
    model = nn.Sequential(
        nn.Linear(3, 4, bias_attr=False), nn.BatchNorm1D(4), nn.Dropout(0.2), nn.Linear(4, 3)
    )
    return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters())


@once
@pytest.mark.parametrize("backend", ["auto", "replay"])
def test_a_bad_label_leaves_everything_as_eager_does(backend):
    def job(jit):
        model, momentum = classifier()

        @jit
        def step(x, labels):
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            momentum.step()
            momentum.clear_grad()
            return loss

        batches = [paddle.to_tensor([0, 1, 2, last]) for last in (0, 1, 2, 7, 0, 7, 1)]
        return [[attempt(step, noise(4, 3), y), state_of(model, momentum)] for y in batches]

    outcome = compare(job, backend=backend)
    assert not outcome.breaks and outcome.stats.translations == 3


@once
def test_a_failure_after_an_update_does_not_repeat_it():
    def job(jit):
        model, momentum = classifier()

        @jit
        def steps(x, batches):
            for labels in batches:
                F.cross_entropy(model(x), labels).backward()
                momentum.step()
                momentum.clear_grad()

        good, bad = paddle.to_tensor([0, 1, 2, 0]), paddle.to_tensor([0, 1, 2, 7])
        rounds = [[good, second.clone()] for second in (good, good, good, bad, good)]
        return [[attempt(steps, noise(4, 3), y), state_of(model, momentum)] for y in rounds]

    compare(job).assert_whole()


@once
def test_a_step_is_compiled_once_for_all_batch_sizes():
    def job(jit):
        model, momentum = classifier()

        @jit
        def step(x):
            model(x).square().mean().backward()
            momentum.step()
            momentum.clear_grad()

        for rows in range(5, 12):
            step(noise(rows, 3))
        return state_of(model, momentum)

    outcome = compare(job)
    outcome.assert_whole()
    assert len(outcome.graphs) == 3


@once
def test_third_derivatives_train_a_network():
    def job(jit):
        model = network(2, 6, 6, 1)
        adam = paddle.optimizer.Adam(0.01, parameters=model.parameters())

        @jit
        def step():
            x, t = paddle.rand([7, 1]), paddle.rand([7, 1])
            x.stop_gradient = t.stop_gradient = False
            u = model(paddle.concat([x, t], 1))
            u_x, u_t = paddle.grad(u, [x, t], create_graph=True)
            (u_xx,) = paddle.grad(u_x, x, create_graph=True)
            loss = (u_t + u * u_x - 0.1 * u_xx).square().mean()
            loss.backward()
            adam.step()
            adam.clear_grad()
            return loss, x.grad

        return [step() for _ in range(5)], state_of(model, adam)

    compare(job).assert_whole("__setattr__")


@once
def test_grad_with_seeds_unused_inputs_and_intermediate_targets():
    def job(jit):
        @jit
        def slopes(x, unused, seed):
            same = x.clone()
            hidden = same.tanh()
            y = hidden * x + same * hidden.exp()
            found = paddle.grad(
                [y, hidden], [x, same, hidden, unused], [seed, None], allow_unused=True
            )
            return y.detach(), found, x.grad

        return [slopes(noise(4, trainable=True), noise(4, trainable=True), noise(4)) for _ in "ab"]

    compare(job).assert_whole()


@once
def test_grad_raises_for_an_unused_input_and_for_one_tensor_given_twice():
    def job(jit):
        slopes = jit(lambda x, y, z: paddle.grad((x * y).sum(), [x, z]))
        x, y, z = (noise(3, trainable=True) for _ in range(3))
        return [attempt(slopes, *each) for each in [(x, y, y), (x, y, z), (x, x, x), (x, y, y)]]

    assert compare(job).stats.native_ops


@pytest.mark.slow
@pytest.mark.parametrize(
    "block",
    [
        lambda: nn.Conv2D(2, 2, 3, padding=1),
        lambda: nn.Conv2D(2, 2, 3, stride=2, dilation=2),
        lambda: nn.Sequential(nn.Conv2D(2, 2, 1, bias_attr=False), nn.BatchNorm2D(2)),
        lambda: nn.InstanceNorm2D(2),
    ],
)
def test_a_gradient_penalty_through_convolutions_and_norms(block):
    def job(jit):
        critic = nn.Sequential(block(), nn.Tanh())

        @jit
        def penalise(x):
            (slope,) = paddle.grad(critic(x).square().sum(), x, create_graph=True)
            slope.square().mean().backward()

        for _ in range(2):
            penalise(noise(3, 2, 5, 5, trainable=True))
        return state_of(critic)

    compare(job, tolerance=2e-3).assert_whole()


@once
def test_large_gradients_of_tied_weights_are_cleared_after_good_and_bad_steps():
    def job(jit):
        model = nn.LayerList([nn.Embedding(80, 64), nn.Linear(64, 64), nn.Linear(64, 64)])
        clip = nn.ClipGradByGlobalNorm(0.5)
        momentum = paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=clip)

        @jit
        def step(ids, labels):
            hidden = model[2](model[1](model[0](ids)).tanh())
            F.cross_entropy(hidden @ model[0].weight.T, labels).backward()
            momentum.step()
            momentum.clear_grad()

        ids = paddle.to_tensor([3, 3, 70, 9])
        batches = [paddle.to_tensor([0, 1, 2, last]) for last in (0, 1, 2, 99, 0)]
        return [[attempt(step, ids, y), state_of(model, momentum)] for y in batches]

    compare(job).assert_whole()


@once
def test_two_networks_take_turns_in_one_graph():
    def job(jit):
        maker, critic = network(2, 4, 3), network(3, 4, 1)
        makers, critics = (
            paddle.optimizer.SGD(0.1, parameters=m.parameters()) for m in (maker, critic)
        )
        makers.step(), critics.step()

        @jit
        def step(x):
            fake = maker(paddle.randn([4, 2]))
            critic.clear_gradients()
            (F.softplus(-critic(x)) + F.softplus(critic(fake.detach()))).mean().backward()
            critics.step()
            maker.clear_gradients()
            F.softplus(-critic(fake)).mean().backward()
            makers.step()

        for _ in range(4):
            step(noise(4, 3))
        return state_of(maker), state_of(critic)

    compare(job).assert_whole()


@once
def test_a_backward_pass_after_an_update_sees_the_new_weights_as_in_eager_mode():
    def job(jit):
        model = network(3, 4, 1)
        sgd = paddle.optimizer.SGD(0.1, parameters=model.parameters())

        @jit
        def step(x):
            y = model(x)
            y.sum().backward(retain_graph=True)
            sgd.step()
            y.square().sum().backward()

        for _ in range(3):
            step(noise(4, 3))
        return state_of(model), [param.inplace_version for param in model.parameters()]

    assert any("changed between" in reason for reason in compare(job).breaks)
