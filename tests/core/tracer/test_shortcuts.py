"""A shortcut gives what simulating the function would, and leaves the guards to notice a change."""

import paddle
import pytest
from paddle import nn

from sot_core import stats, symbolic_translate
from sot_core.tracer.registry import SHORTCUTS

pytestmark = pytest.mark.usefixtures("fresh_translator")


def test_this_paddle_is_one_that_the_shortcuts_know():
    functions = (nn.Layer.__call__, nn.Layer.__getattr__, nn.Layer.__setattr__, paddle.get_flags)
    assert [each for each in functions if id(each.__code__) not in SHORTCUTS] == []


class Outer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
        self.register_buffer("shift", paddle.ones([2]))
        self.calls = 0

    def forward(self, x):
        self.calls = self.calls + 1
        return self.inner(x) + self.shift * self.calls


CHANGES = {
    "hook before": lambda net: net.inner.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "hook after": lambda net: net.inner.register_forward_post_hook(lambda _, args, y: -y),
    "own forward": lambda net: setattr(net.inner, "forward", paddle.exp),
    "sublayer": lambda net: setattr(net, "inner", nn.Tanh()),
    "parameter over buffer": lambda net: net._parameters.update(shift=net.inner.bias),
    "attribute over buffer": lambda net: vars(net).update(shift=5.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_layer_is_noticed(change):
    results, x = [], paddle.randn([3, 2])
    for wrap in (lambda net: net, symbolic_translate(backend="replay")):
        paddle.seed(0)
        net = Outer()
        model = wrap(net)
        model(x), model(x)
        change(net)
        results.append((model(x).tolist(), net.calls))
    assert results[0] == results[1]
    assert (stats().graphs, stats().breaks, stats().fallbacks) == (3, 0, 0)


def test_a_number_is_refused_in_place_of_a_parameter():
    def replace(layer, x):
        layer.weight = 1
        return x + 1

    with pytest.raises(TypeError, match="parameter 'weight'"):
        symbolic_translate(replace)(nn.Linear(2, 2), paddle.ones([1]))
