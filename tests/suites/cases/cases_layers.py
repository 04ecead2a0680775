"""Layers and classes that are walked, switched or made inside translated code."""

import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


def ramp(*shape, dtype="float32"):
    return paddle.to_tensor(np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype))


def case_parameters_are_walked_inside(jit):
    """whole"""
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

    @jit
    def f(x):
        names = [name for name, _ in net.named_parameters()]
        return net(x) + sum(p.square().sum() for p in net.parameters()), names

    return f(ramp(1, 2)), f(ramp(1, 2))


def case_mode_of_a_layer_is_switched_inside(jit):
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5))

    @jit
    def f(x):
        net.eval()
        steady = net(x)
        net.train()
        return steady, net(x)

    return f(ramp(1, 2)), f(ramp(1, 2)), net.training


def case_layer_containers(jit):
    """
    whole
    translations<=2
    """

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = nn.LayerList(nn.Linear(2, 2) for _ in range(3))
            self.heads = nn.LayerDict({"a": nn.ReLU(), "b": nn.Tanh()})
            self.scales = nn.ParameterList([self.create_parameter([2])])
            self.register_buffer("total", paddle.zeros([2]))

        def forward(self, x):
            for block in reversed(self.blocks):
                x = block(x) * self.scales[0]
            self.total += self.blocks[-1](x).sum(0).detach()
            return {name: head(x) for name, head in self.heads.items()}, len(self.blocks)

    net = Net()
    f = jit(net)
    return f(ramp(1, 2)), f(ramp(1, 2)), net.total


def case_weight_norm_and_spectral_norm(jit):
    first = nn.utils.weight_norm(nn.Linear(2, 3))
    second = nn.utils.spectral_norm(nn.Linear(3, 2))
    f = jit(lambda x: second(first(x)))
    results = [f(ramp(1, 2)) for _ in range(3)]
    results[-1].sum().backward()
    return results, first.weight_g.grad


def case_recurrent_layers_with_default_states(jit):
    """
    whole
    translations<=1
    """
    cell, lstm = nn.RNN(nn.GRUCell(2, 3)), nn.LSTM(2, 3)
    f = jit(lambda x: (cell(x)[0] * 2, lstm(x)[0]))
    return [f(ramp(1, 4, 2)) for _ in range(10)]


def case_a_class_made_in_every_call_settles(jit):
    """translations<=12"""

    @jit
    def f(x):
        class Box:
            def __init__(self, item):
                self.item = item + x

        return Box(x + 1).item * 2

    with warnings.catch_warnings(record=True) as caught:
        return [f(ramp(2)) for _ in range(80)][-1], len(caught)


def case_a_helper_class_stays_inside_the_graph(jit):
    """whole"""

    @jit
    def f(x):
        class Box:
            scale = 2

            def __init__(self, item):
                self.item = item * self.scale

        return Box(x + 1).item

    return f(ramp(2)), f(ramp(2))


def case_whatever_leaves_of_a_helper_class_is_new_in_each_call(jit):
    @jit
    def f(x, part):
        class Box:
            count = 0

            def open(self):
                pass

        if part == "count":
            Box.count += 1
            return x * Box.count
        return x + 1, {"class": Box, "instance": Box(), "method": Box.open}[part]

    pairs = [[f(ramp(1), part)[1] for _ in range(2)] for part in ("class", "instance", "method")]
    same = [(one is other, type(one) is type(other)) for one, other in pairs]
    return same, f(ramp(1), "count"), f(ramp(1), "count")


def case_a_distribution_is_sampled(jit):
    @jit
    def f(mean):
        normal = paddle.distribution.Normal(mean, mean * 0 + 1)
        sample = normal.sample([2])
        return sample, normal.log_prob(sample), paddle.multinomial(F.softmax(mean))

    return f(ramp(3)), f(ramp(3))
