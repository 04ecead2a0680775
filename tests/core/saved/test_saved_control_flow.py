"""Branches, loops, tensor arrays and selections of saved programs, against Paddle's predictor."""

import paddle
import pytest
from paddle import inference, nn
from saved_harness import ask, assert_same, config_of, noise, save

import sot_core

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("fresh_translator")]


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)


class Decoder(Model):
    def forward(self, state):
        states = [state]
        while state.abs().max() > 0.05:
            state = state * 0.5 + 0.01 * paddle.tanh(self.mix(state))
            states.append(state)
        result = paddle.stack(states)
        if result.sum() < 0:
            result = -result
        return result


class Smoother(Model):
    def forward(self, x):
        state, states = x[0], []
        for time in range(paddle.shape(x)[0]):
            state = paddle.tanh(self.mix(state) + x[time])
            states.append(state)
        return paddle.stack(states, 1), paddle.concat(states), states[-1]


class Filler(Model):
    """As a table recogniser does, it fills a tensor until it meets its end token."""

    def forward(self, x):
        steps, state = paddle.stack([x * 0] * 6, 1), x
        for time in range(paddle.full([], 6, "int64")):
            state = paddle.tanh(self.mix(state))
            steps[:, time] = state
            if state.max() < 0.5:
                break
        return steps


class Grower(Model):
    def forward(self, x):
        while x.abs().sum() < 40:
            x = paddle.concat([x, self.mix(x.mean(0, keepdim=True)).abs() + 1])
        return x


class Chooser(Model):
    def forward(self, x):
        y = x * 2
        if x.sum() > 0:
            y[0] = 1.0
            x = paddle.concat([self.mix(x), x])
        return x + 1, y


class Selector(Model):
    def forward(self, x):
        scores = self.mix(x).tanh() + x
        return paddle.masked_select(scores, scores > 2).exp(), paddle.nonzero(scores > 2)


class Recurrent(Model):
    """Its program has a parameter for the state of dropout, which no file holds."""

    def __init__(self):
        super().__init__()
        self.context = nn.LSTM(4, 4, direction="bidirect")

    def forward(self, x):
        return self.context(self.mix(x).unsqueeze(0))[0]


REQUESTS = noise(3, 4) * 3, noise(1, 4), -abs(noise(5, 4)) * 9, noise(2, 4) * 0.001, noise(4, 4) + 3
MODELS = [
    Decoder,
    *(
        pytest.param(x, marks=pytest.mark.once)
        for x in (Smoother, Filler, Grower, Chooser, Selector, Recurrent)
    ),
]


def assert_one_compiled_graph():
    stats = sot_core.stats()
    assert (stats.graphs, stats.breaks, stats.fallbacks, stats.demotions) == (1, 0, 0, 0)
    assert stats.native_ops >= 0.9 * stats.ops


@pytest.mark.parametrize("model", MODELS)
def test_a_predictor_is_one_graph_for_all_sizes_and_values(tmp_path, model):
    prefix = save(model(), tmp_path / "net", [None, 4])
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    for x in REQUESTS:
        assert_same(ask(ours, x), ask(inference.create_predictor(config_of(prefix)), x))
    assert_one_compiled_graph()


@pytest.mark.once
@pytest.mark.parametrize("model", [Decoder, Smoother])
def test_a_loaded_layer_joins_its_callers_graph(tmp_path, model):
    loaded = sot_core.load_model(save(model(), tmp_path / "net", [None, 4]))

    def call(x):
        return loaded(x + 1)

    fast = sot_core.symbolic_translate(call, wait=True, dynamic=True)
    for x in map(paddle.to_tensor, REQUESTS[::2]):
        assert_same(fast(x), call(x))
    assert_one_compiled_graph()


class Ragged(Model):
    def forward(self, x):
        parts = []
        for time in range(paddle.shape(x)[0]):
            parts.append(self.mix(x[: time + 1]).tanh().sum(0) * 2)
        return paddle.concat(parts)


@pytest.mark.once
def test_a_loop_that_no_graph_can_hold_has_its_body_compiled(tmp_path):
    loaded = sot_core.load_model(save(Ragged(), tmp_path / "net", [None, 4]))
    fast = sot_core.symbolic_translate(loaded, wait=True)
    for x in map(paddle.to_tensor, REQUESTS):
        assert_same(fast(x), loaded(x))
    graphs = sot_core.stats().graphs
    assert_same(fast(x := paddle.to_tensor(noise(30, 4))), loaded(x))
    assert sot_core.stats().graphs == graphs and sot_core.stats().native_ops > 10


class Overwriter(Model):
    def forward(self, x):
        items = paddle.tensor.create_array("float32", [x, x * 2])
        step = paddle.zeros([1], "int64")
        while step < 2:
            paddle.tensor.array_write(self.mix(x) + step.astype("float32"), step, items)
            step = step + 1
        return paddle.stack(items)


@pytest.mark.once
def test_a_write_inside_an_array_is_not_taken_for_an_append(tmp_path):
    prefix = save(Overwriter(), tmp_path / "net", [None, 4])
    ours = sot_core.create_predictor(config_of(prefix), wait=True)
    for x in REQUESTS:
        assert_same(ask(ours, x), ask(inference.create_predictor(config_of(prefix)), x))
    assert not sot_core.stats().demotions
