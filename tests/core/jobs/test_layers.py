"""A translated Layer is still a Layer, to the user and to the rest of Paddle."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import numpy as np
import paddle
import pytest
from interop_harness import (
    FORMS,
    Net,
    assert_captured,
    assert_close,
    assert_same_state,
    batch,
    calls,
    new_net,
)
from paddle import nn
from paddle.static import InputSpec

import sot_core

translate = functools.partial(sot_core.symbolic_translate, backend="replay")


@pytest.fixture(autouse=True)
def fresh_caches():
    sot_core.reset()


EACH_FORM = [FORMS[0], *(pytest.param(form, marks=pytest.mark.once) for form in FORMS[1:])]


@pytest.fixture(params=EACH_FORM, ids=lambda form: form.__name__)
def model(request):
    return request.param(new_net(), backend="replay")


def pickled(value):
    if isinstance(value, nn.Layer) and value.parameters() and paddle.__version__ < "3.3":
        pytest.skip("this Paddle cannot pickle a parameter")
    return pickle.loads(pickle.dumps(value))


def scale(x, by=2):
    return x * by + 1


@translate
def decorated_scale(x, by=2):
    return x * by + 1


def rebound_scale(x, by=2):
    return x * by + 1


rebound_scale = translate(rebound_scale)


def test_a_checkpoint_moves_between_eager_and_translated_layers(model, tmp_path):
    other, path = Net(), str(tmp_path / "net.pdparams")
    model(batch())
    paddle.save(other.state_dict(), path)
    assert model.set_state_dict(paddle.load(path)) == ([], [])
    assert_close(model(batch()), other(batch()))
    paddle.save(model.state_dict(), path)
    third = Net()
    third.set_state_dict(paddle.load(path))
    assert_same_state(third, other)
    assert_captured()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_translated_and_has_weights_of_its_own(model, duplicate):
    want = model(batch())
    twin = duplicate(model)
    assert_close(twin(batch()), want)
    other = Net()
    twin.set_state_dict(other.state_dict())
    before = calls()
    assert_close(twin(batch()), other(batch()))
    assert calls() > before
    assert_close(model(batch()), want)
    assert_captured()


def test_a_shallow_copy_shares_weights_but_not_attributes(model):
    twin = copy.copy(model)
    twin.note = "mine"
    assert not hasattr(model, "note")
    assert twin.first.weight is model.first.weight
    assert_close(twin(batch()), new_net()(batch()))
    assert_captured()


def test_a_layer_that_refers_to_its_translation_is_copied_once():
    model = translate(nn.ReLU())
    model.owners = [model]
    for twin in (copy.deepcopy(model), pickled(model)):
        assert twin.owners[0] is twin is not model


@pytest.mark.parametrize("function", [translate(scale), decorated_scale, rebound_scale])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_translated_function_is_copied_and_pickled(function, duplicate):
    twin = duplicate(function)
    assert inspect.isfunction(twin)
    assert str(inspect.signature(twin)) == "(x, by=2)"
    assert_close(twin(batch(), by=3), scale(batch(), 3))
    assert_captured()


def test_a_function_translated_after_its_class_was_made_still_binds():
    patched = type("Patched", (Net,), {"forward": translate(Net.forward)})
    model = translate(nn.Sequential(new_net(patched)))
    assert_close(model[0](batch()), new_net()(batch()))
    assert_close(model(batch()), new_net()(batch()))
    assert_captured()


def test_summary_reports_what_it_does_for_the_eager_layer(model, capsys):
    def report(net):
        totals = paddle.summary(net, (6, 4))
        return totals, [line.split()[1:] for line in capsys.readouterr().out.splitlines()[:8]]

    assert report(model) == report(new_net())
    sot_core.reset()
    assert_close(model(batch()), new_net()(batch()))
    assert_captured()


def test_hooks_come_and_go_between_calls(model):
    def run(net):
        seen, results = [], [net(batch())]
        handles = [
            net.register_forward_pre_hook(lambda layer, args: seen.append(layer is net)),
            net.block.register_forward_pre_hook(lambda layer, args: args[0] * 2),
            net.block.linear.register_forward_post_hook(lambda layer, args, y: seen.append(y)),
            net.register_forward_post_hook(lambda layer, args, y: y + 1),
        ]
        for handle in handles:
            results.append(net(batch()))
            handle.remove()
        return seen[0], [*seen[1:], *results, net(batch())]

    (is_given_model, got), (_, want) = run(model), run(new_net())
    assert is_given_model
    assert len(got) == len(want)
    for pair in zip(got, want):
        assert_close(*pair)
    assert_captured()


@pytest.mark.parametrize("method", ["to", "astype"])
def test_a_change_of_dtype_is_seen(model, method):
    reference = getattr(new_net(), method)(dtype="float64")
    # Not every Paddle's astype converts the weights.
    x = batch().astype(reference.first.weight.dtype)
    model(batch())
    assert getattr(model, method)(dtype="float64") is model
    assert_close(model(x), reference(x))
    assert_captured()


@pytest.mark.filterwarnings("ignore")
def test_jit_save_writes_the_same_model_and_leaves_the_layer_usable(model, tmp_path):
    want = model(batch())
    paddle.jit.save(model, str(tmp_path / "net"), [InputSpec([None, 4])])
    loaded = paddle.jit.load(str(tmp_path / "net"))
    assert_close(loaded(batch(rows=2)), new_net()(batch(rows=2)))
    assert_close(model(batch()), want)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: translate(nn.Sequential(Net(), nn.ReLU())),
        lambda: nn.Sequential(translate(Net()), translate(nn.Linear(3, 2))),
        lambda: translate(scale),
        lambda: decorated_scale,
        lambda: translate(CallsFunctions()),
    ],
)
def test_jit_save_looks_through_translations(make, tmp_path):
    subject = make()
    paddle.jit.save(subject, str(tmp_path / "net"), [InputSpec([None, 4])])
    assert sot_core.stats().translations == 0
    assert_close(paddle.jit.load(str(tmp_path / "net"))(batch()), subject(batch()))


class CallsFunctions(Net):
    def forward(self, x):
        return rebound_scale(decorated_scale(super().forward(x)))


@pytest.mark.filterwarnings("ignore")
def test_a_loaded_model_can_be_translated(tmp_path):
    paddle.jit.save(new_net(), str(tmp_path / "net"), [InputSpec([None, 4])])
    loaded = translate(paddle.jit.load(str(tmp_path / "net")))
    assert_close(loaded(batch()), new_net()(batch()))


@pytest.mark.filterwarnings("ignore")
def test_the_high_level_api_fits_evaluates_and_predicts(model):
    labels = paddle.to_tensor(np.arange(20).reshape(20, 1) % 3)
    data = paddle.io.TensorDataset([batch(rows=20), labels])

    def fit(net):
        trainer = paddle.Model(net)
        optimizer = paddle.optimizer.Adam(0.01, parameters=trainer.parameters())
        trainer.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        trainer.fit(data, epochs=2, batch_size=8, shuffle=False, verbose=0)
        scores = trainer.evaluate(data, batch_size=8, verbose=0)
        return scores["acc"], trainer.predict(data, batch_size=20, verbose=0)[0][0]

    reference = new_net()
    (accuracy, got), (eager_accuracy, want) = fit(model), fit(reference)
    assert accuracy == eager_accuracy
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    assert_same_state(model, reference)
    assert_captured()


@pytest.mark.parametrize("form", EACH_FORM)
def test_dropping_a_layer_frees_it(form):
    model = form(new_net(), backend="replay")
    for _ in range(2):
        model(batch()).sum().backward()
    parts = [weakref.ref(each) for each in (model, model.block.linear, model.block.linear.weight)]
    del model
    gc.collect()
    assert [part() for part in parts] == [None] * 3
    assert_captured()


def test_a_wrapper_around_the_translated_forward_runs_once():
    model = translate(new_net())
    forward = model.forward
    model.forward = lambda x: forward(x) + 1
    assert_close(model(batch()), new_net()(batch()) + 1)
    assert_close(translate(lambda x: model(x))(batch()), new_net()(batch()) + 1)
    assert_captured()


def test_the_layers_class_does_not_notice_the_translation():
    events = []

    class Registered(Net):
        def __init_subclass__(cls, *, name):
            events.append(name)

    class Model(Registered, name="model"):
        __slots__ = ("gain",)

        def __del__(self):
            events.append("deleted")

    model = new_net(Model)
    model.gain = 2
    model = translate(model)
    model.gain += 1
    assert model.gain == 3
    assert model.__class__ is type(type(model)()) is Model
    del model
    gc.collect()
    assert events == ["model", "deleted", "deleted"]
