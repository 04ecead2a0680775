"""Layers from ``paddle.jit.load``, translated, against Paddle's own run of their programs."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from saved_harness import assert_same, noise, save

import sot_core
from sot_core import events
from sot_core.saved import files, layers, reader

pytestmark = pytest.mark.filterwarnings("ignore")


class Reader(nn.Layer):
    """Much of what a text recogniser does, with sizes that come from its input."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = (
            nn.Conv2D(3, 4, 3, 1, 1),
            nn.BatchNorm2D(4),
            nn.Linear(2, 5),
        )
        self.register_buffer("gain", paddle.to_tensor([1.5]))

    def forward(self, x):
        y = F.max_pool2d(F.hardswish(self.norm(self.conv(x))), 2) * self.gain
        y = F.dropout(F.interpolate(y, paddle.shape(x)[2:]), 0.3, training=self.training)
        left, right = y.split(2, 1)
        before = left.reshape([0, 2, -1])
        left[:, 0] = 2.0  # In a program, this does not reach `before`.
        columns = (left + right).mean(2).transpose([0, 2, 1])
        scores = F.softmax(self.head(F.layer_norm(columns, [2], epsilon=1e-3) + columns))
        return scores, scores.argmax(2), before.sum(2) + paddle.to_tensor([1.0, 2.0])


class Doubler(nn.Layer):
    def forward(self, x, limit):
        y = x.abs() * 2 + 1
        if x.sum() > 0:
            y = y * 3 + x.abs()
        while y.sum() < limit:
            y = y * 2 + 1
        return y


@pytest.fixture
def saved(tmp_path):
    def save_and_load(layer, *specs):
        return paddle.jit.load(save(layer, tmp_path / "net", *specs))

    sot_core.reset()
    with sot_core.min_graph_size_guard(0):
        yield save_and_load


def reasons_while(run):
    seen = []
    with events.listen(lambda event: isinstance(event, events.Broke) and seen.append(event)):
        run()
    return " ".join(str(event.reason) for event in seen)


def test_a_saved_model_is_compiled_with_its_free_axes_as_symbols(saved):
    loaded = saved(Reader(), [None, 3, 4, None])
    fast = sot_core.symbolic_translate(loaded, wait=True)
    for batch, width in [(2, 6), (3, 10), (5, 14), (4, 8)]:
        x = paddle.randn([batch, 3, 4, width])
        assert_same(fast(x), loaded(x))
    stats = sot_core.stats()
    assert (stats.translations, stats.breaks, stats.fallbacks, stats.demotions) == (2, 0, 0, 0)
    assert stats.native_ops > 0.85 * stats.ops > 40


@pytest.mark.once
def test_it_takes_arrays_reads_new_weights_and_joins_a_callers_graph(saved):
    loaded = saved(nn.Sequential(nn.Linear(3, 2), nn.Tanh()), [None, 3])
    fast = sot_core.symbolic_translate(lambda x: loaded(x) * 2, wait=True)
    array = np.ones([2, 3], "float32")
    for _ in range(3):
        loaded.set_state_dict({key: each + 0.25 for key, each in loaded.state_dict().items()})
        assert_same(fast(array), loaded(array) * 2)
    stats = sot_core.stats()
    assert (stats.graphs, stats.breaks) == (1, 0) and stats.native_ops >= 4


def test_branches_and_loops_follow_the_values(saved):
    loaded = saved(Doubler(), [None], [1])
    fast = sot_core.symbolic_translate(loaded, wait=True)
    for first, limit in [(1.0, 0.0), (-9.0, 100.0), (1.0, 500.0)]:
        inputs = paddle.to_tensor([first, 2.0]), paddle.to_tensor([limit])
        assert_same(fast(*inputs), loaded(*inputs))
    assert sot_core.stats().native_ops > 10


@pytest.mark.once
def test_an_operator_without_an_eager_form_leaves_the_program_to_paddle(saved, monkeypatch):
    monkeypatch.delitem(reader._SPECIAL, "while")
    loaded = saved(Doubler(), [None], [1])
    fast, inputs = sot_core.symbolic_translate(loaded), (paddle.ones([2]), paddle.full([1], 50.0))
    assert "while has no" in reasons_while(lambda: assert_same(fast(*inputs), loaded(*inputs)))


@pytest.mark.once
@pytest.mark.parametrize("inputs", [[paddle.ones([2, 4])], ["text"]], ids=["size", "type"])
def test_a_bad_input_raises_paddles_own_error(saved, inputs):
    loaded = saved(nn.Sequential(nn.Linear(3, 2), nn.Tanh()), [None, 3])
    with pytest.raises((ValueError, TypeError)) as eagers:
        loaded(*inputs)
    with pytest.raises(eagers.type) as ours:
        sot_core.symbolic_translate(loaded)(*inputs)
    assert str(ours.value) == str(eagers.value)


@pytest.mark.once
def test_a_saved_model_can_be_frozen(saved):
    loaded = saved(Reader(), [None, 3, 4, None])
    fast, x = (
        sot_core.symbolic_translate(loaded, wait=True, freeze=True),
        paddle.randn([2, 3, 4, 6]),
    )
    for _ in range(2):
        assert_same(fast(x), loaded(x))
    fast.set_state_dict({key: each * 1.5 for key, each in loaded.state_dict().items()})
    assert_same(fast(x), loaded(x))
    assert sot_core.stats().native_ops > 20 and not sot_core.stats().demotions


@pytest.mark.once
def test_its_weights_can_be_narrow(saved):
    loaded, x = (
        saved(nn.Sequential(nn.Linear(128, 64), nn.Tanh()), [None, 128]),
        paddle.randn([2, 128]),
    )
    error = sot_core.symbolic_translate(loaded, freeze=True, weights="int8")(x) - loaded(x)
    assert 1e-5 < error.abs().max() < 0.1


class Writer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.calls = self.create_parameter([1], default_initializer=nn.initializer.Constant(0))
        self.calls.stop_gradient = True

    def forward(self, x):
        y = x * 2
        features = [y]
        y[0] = 1.0
        y[1] = 2.0
        paddle.assign(self.calls + 1, self.calls)
        return paddle.concat([*features, y * 3 + self.calls])


def test_writes_in_place_reach_older_names_and_the_weights(saved, tmp_path):
    theirs, x = saved(Writer(), [3]), paddle.full([3], 7.0)
    ours = sot_core.symbolic_translate(paddle.jit.load(str(tmp_path / "net")), wait=True)
    for _ in range(3):
        assert_same(ours(x), theirs(x))
    assert_same(ours.parameters(), theirs.parameters())
    assert sot_core.stats().native_ops > 4 and not sot_core.stats().breaks


@pytest.mark.once
def test_an_input_of_another_dtype_is_left_to_paddle(saved):
    loaded, x = saved(Doubler(), [None], [1]), paddle.ones([2], "float64")
    fast = sot_core.symbolic_translate(loaded, full_graph=True)
    with pytest.raises(sot_core.BreakGraphError, match="is float64, and not float32"):
        fast(x, paddle.ones([1]))


class Tower(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop = nn.Linear(3, 4), nn.Linear(4, 1), nn.Dropout(0.5)
        self.norm = nn.BatchNorm1D(4)

    def forward(self, x):
        hidden = self.drop(self.norm(self.first(x)).tanh())
        return self.second(hidden + hidden.detach() ** 2)


def test_a_saved_model_is_trained_further_in_one_graph(saved, tmp_path):
    def trained(model, wrap):
        model.train()
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        paddle.seed(0)
        step = wrap(step)
        losses = [step(paddle.to_tensor(noise(5, 3))).numpy() for _ in range(3)]
        return losses, [each.numpy() for each in model.parameters()]

    wanted = trained(saved(Tower(), [None, 3]), lambda step: step)
    # Paddle's legacy Layer stops the gradient at its outputs, and such a backward() breaks.
    translate = sot_core.symbolic_translate(wait=True, full_graph=paddle.framework.use_pir_api())
    assert_same(trained(sot_core.load_model(tmp_path), translate), wanted)
    assert sot_core.stats().native_ops > 10


class Decorated(nn.Layer):
    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        return (x * 2).sin() + 1


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_layer_under_to_static_is_translated_from_its_own_code(saved, is_decorated):
    body = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    layer = Decorated() if is_decorated else paddle.jit.to_static(body, full_graph=True)
    for fast in layer, lambda x: layer(x):
        found = sot_core.symbolic_translate(fast, wait=True, full_graph=True)(noise(2, 3))
        assert_same(found.numpy(), layer(noise(2, 3)).numpy())
    stats = sot_core.stats()
    assert stats.graphs == 2 and stats.native_ops >= 4


@pytest.mark.parametrize("is_on", [True, False])
def test_to_static_makes_tensors_of_arrays_only_while_it_is_on(is_on):
    static = paddle.jit.to_static(_tells_arrays, full_graph=True)
    fast = sot_core.symbolic_translate(lambda x, other: static(x, other) * 2, "replay")
    paddle.jit.enable_to_static(is_on)
    try:
        assert fast(paddle.zeros([1]), np.ones(1, "float32")).item() == (4 if is_on else 2)
    finally:
        paddle.jit.enable_to_static(True)
    assert sot_core.stats().graphs


def _tells_arrays(x, other):
    return x + (1 if isinstance(other, np.ndarray) else 2)


@pytest.mark.once
def test_the_layer_for_the_other_format_trains_and_is_copied_like_paddles(saved, tmp_path):
    theirs, x = saved(Tower(), [None, 3]), paddle.to_tensor(noise(5, 3))
    program = files.File.at(tmp_path / "net.json")
    ours = copy.deepcopy(layers.SavedLayer(program, str(tmp_path / "net.pdiparams")))
    assert_same(ours(x), theirs(x))
    for each in ours, theirs:
        each.train()
        each(x).sum().backward()
    gradients = (
        [p.grad for p in each.parameters() if not p.stop_gradient] for each in (ours, theirs)
    )
    assert_same(*([g.numpy() for g in each] for each in gradients))
    with pytest.raises(TypeError, match="must be a tensor of float32, not float64"):
        ours(x.astype("float64"))
