"""Small networks, the ways of translating them, and comparisons with eager Paddle."""

import numpy as np
import paddle
from paddle import nn

import sot_core
from sot_core import symbolic_translate


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + paddle.tanh(self.linear(x)) * 0.5


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.block = Block()
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.block(nn.functional.relu(self.first(x))))


class DecoratedNet(Net):
    @symbolic_translate(backend="replay")
    def forward(self, x):
        return self.last(self.block(nn.functional.relu(self.first(x))))


def as_layer(net, **options):
    return symbolic_translate(net, **options)


def as_sublayer(net, **options):
    net.block = symbolic_translate(net.block, **options)
    return net


def as_bound_forward(net, **options):
    net.forward = symbolic_translate(net.forward, **options)
    return net


def as_decorated_forward(net, **options):
    net.__class__ = DecoratedNet
    return net


FORMS = [as_layer, as_sublayer, as_bound_forward, as_decorated_forward]


def new_net(cls=Net):
    paddle.seed(7)
    return cls()


def batch(seed=0, rows=6):
    return paddle.to_tensor(np.random.default_rng(seed).normal(size=(rows, 4)).astype("float32"))


def assert_close(got, want, tolerance=1e-5):
    assert got.dtype == want.dtype
    got, want = (each.astype("float64").numpy() for each in (got, want))
    np.testing.assert_allclose(got, want, rtol=10 * tolerance, atol=tolerance)


def assert_same_state(model, reference, tolerance=1e-5):
    got, want = model.state_dict(), reference.state_dict()
    assert list(got) == list(want)
    for name in want:
        assert_close(got[name], want[name], tolerance)


def assert_captured(breaks=0):
    stats = sot_core.stats()
    assert stats.graphs > 0
    assert (stats.fallbacks, stats.demotions) == (0, 0)
    assert breaks is None or stats.breaks == breaks


def calls():
    """How often translated code has been entered."""
    stats = sot_core.stats()
    return stats.cache_hits + stats.cache_misses
