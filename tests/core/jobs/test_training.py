"""Training recipes give eager's weights, and stop being translated after the first steps."""

from unittest import mock

import paddle
import pytest
from interop_harness import (
    FORMS,
    Net,
    as_layer,
    assert_captured,
    assert_close,
    assert_same_state,
    batch,
    new_net,
)
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import sot_core
from sot_core import symbolic_translate

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 6


@pytest.fixture(autouse=True)
def fresh_caches():
    sot_core.reset()
    with sot_core.min_graph_size_guard(0):
        yield


@pytest.fixture(
    params=[
        "replay",
        pytest.param("paddle", marks=pytest.mark.once),
        pytest.param("native", marks=pytest.mark.once),
    ]
)
def options(request):
    return {"backend": request.param, "wait": True}


def plain(net):
    optimizer = paddle.optimizer.Momentum(0.1, parameters=net.parameters())

    def step(x):
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step


def clipped_and_scheduled(net):
    schedule = paddle.optimizer.lr.ExponentialDecay(0.05, 0.9)
    clip = nn.ClipGradByGlobalNorm(0.1)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=net.parameters(), grad_clip=clip)

    def step(x):
        loss = net(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.2)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        schedule.step()
        return loss.detach()

    return step


def accumulated(net):
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())

    def step(x):
        for part in (x, x.flip(1), x * 2):
            (net(part).square().mean() / 3).backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        optimizer.clear_grad()
        return norm

    return step


def mixed_precision(net):
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    # On a CPU, Paddle switches both off. The scaler can be made to work, and the casts cannot.
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=128, use_dynamic_loss_scaling=False)

    def step(x):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            loss = net(x).astype("float32").square().mean()
        scaled = scaler.scale(loss)
        scaled.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        assert scaled == 128 * loss
        return scaled

    return step


RECIPES = [
    clipped_and_scheduled,
    mixed_precision,
    pytest.param(plain, marks=pytest.mark.once),
    pytest.param(accumulated, marks=pytest.mark.once),
]


def train_side_by_side(step, eager_step):
    for index in range(STEPS):
        if index == STEPS // 2:
            settled = sot_core.stats().translations
        paddle.seed(index)
        got = step(batch(index))
        paddle.seed(index)
        assert_close(got, eager_step(batch(index)))
    assert sot_core.stats().translations == settled


def assert_ran_on(options):
    assert (sot_core.stats().native_ops > 0) == (options["backend"] == "native")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_translated_layer_trains_as_the_eager_one(recipe, options):
    model, reference = symbolic_translate(new_net(), **options), new_net()
    train_side_by_side(recipe(model), recipe(reference))
    assert_same_state(model, reference)
    assert_captured()
    assert_ran_on(options)


@pytest.mark.once
@pytest.mark.parametrize("form", FORMS[1:])
def test_so_does_a_layer_that_is_translated_in_part(form):
    model, reference = form(new_net(), backend="replay"), new_net()
    train_side_by_side(clipped_and_scheduled(model), clipped_and_scheduled(reference))
    assert_same_state(model, reference)
    assert_captured()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_translated_function_holds_the_whole_step(recipe, options):
    model, reference = new_net(), new_net()
    train_side_by_side(symbolic_translate(recipe(model), **options), recipe(reference))
    assert_same_state(model, reference)
    assert_captured(breaks=None)
    assert_ran_on(options)


class Recomputed(Net):
    use_reentrant = True

    def forward(self, x):
        hidden = nn.functional.relu(self.first(x))
        return self.last(recompute(self.block, hidden, use_reentrant=self.use_reentrant))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("form", FORMS[:2])
def test_recompute_gives_eagers_gradients(form, use_reentrant, options):
    def make():
        net = new_net(Recomputed)
        net.use_reentrant = use_reentrant
        net.block = nn.Sequential(net.block, nn.Dropout(0.25), nn.Linear(8, 8))
        return net

    model, reference = form(make(), **options), make()
    train_side_by_side(plain(model), plain(reference))
    assert_same_state(model, reference)
    assert_captured(breaks=None if form is as_layer else 0)
    if use_reentrant:
        assert_ran_on(options)


def test_saved_tensors_hooks_see_what_eager_operators_save(options):
    def run(net):
        shapes = []
        net(batch()).sum().backward()
        with paddle.autograd.saved_tensors_hooks(
            lambda tensor: shapes.append(tensor.shape) or tensor.numpy().round(1), paddle.to_tensor
        ):
            loss = net(batch()).square().sum()
        loss.backward()
        return shapes, net.first.weight.grad

    got, want = run(symbolic_translate(new_net(), **options)), run(new_net())
    assert got[0] == want[0] != []
    assert_close(got[1], want[1])
    assert_captured()
