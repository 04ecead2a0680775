"""Gradients of every order, against finite differences of the order before."""

import dataclasses

import numpy as np
import primitive_oracle
import pytest

from sot_compiler import ir
from sot_compiler.passes.autodiff import Conventions, MissingGradient, gradients

pytestmark = pytest.mark.once

WINDOW = ir.Window((3, 3), (2, 1), (1, 1))
IMAGE, HEADS = (1, 2, 5, 4), (1, 2, 3, 4)


def norm(x):
    centred = x - ir.reduce("sum", x, [1]) / 4
    scale = ir.elementwise("rsqrt", ir.reduce("sum", centred * centred, [1]) / 4 + 0.1)
    y = centred * scale

    def backward(g):
        return [(g - ir.reduce("sum", g, [1]) / 4 - y * ir.reduce("sum", g * y, [1]) / 4) * scale]

    return ir.with_gradient(y, [x], backward)


def recurrence(sequence, start, weight):
    def step(states, elements):
        hidden = ir.elementwise("tanh", states[0] @ weight + elements[0] * start)
        return [hidden], [hidden * states[0]]

    (last,), _, (outputs,) = ir.scan(step, [start], [sequence], reverse=True)
    return outputs + last


CASES = {
    "conv": (lambda x, w: ir.conv(x, w, WINDOW, 1, (3, 4)), [IMAGE, (3, 2, 3, 3)]),
    "max pool": (lambda x: ir.pool("max", x, WINDOW, (3, 4)), [IMAGE]),
    "sum pool": (lambda x: ir.pool("sum", x, WINDOW, (3, 4)), [IMAGE]),
    "attention": (lambda q, k, v: ir.attention(q, k, v, None, 0.5, False)[0], [HEADS] * 3),
    "self attention": (lambda x: ir.attention(x, x, x, None, 0.5, True)[0], [HEADS]),
    "norm": (norm, [(3, 4)]),
    "concat": (lambda a, b: ir.concat([a, b], 1) @ ir.concat([b, a], 0), [(2, 2), (2, 2)]),
    "scan": (recurrence, [(3, 2, 2), (2, 2), (2, 2)]),
    "cumsum": (lambda x: ir.cumsum(ir.flip(x, [0]), 0), [(4,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_three_orders(name):
    function, shapes = CASES[name]
    random = np.random.default_rng(0)
    inputs = [ir.placeholder(shape, "float64") for shape in shapes]
    point = {node: random.standard_normal(node.shape) for node in inputs}
    direction = {node: random.standard_normal(node.shape) for node in inputs}

    def scalar(nodes):
        curved = [ir.elementwise("sin", node) for node in nodes]
        return sum(ir.reduce("sum", each, range(each.ndim), keepdim=False) for each in curved)

    def value(node, step):
        moved = {each: point[each] + step * direction[each] for each in inputs}
        return primitive_oracle.run([node], moved, {})[0]

    total = scalar([function(*inputs)])
    for _ in range(3):
        slopes = gradients([total], [ir.constant(1, "float64")], inputs, Conventions())
        ir.verify(ir.Function(tuple(inputs), tuple(slopes)))
        along = sum((value(g, 0) * direction[x]).sum() for g, x in zip(slopes, inputs))
        assert along == pytest.approx((value(total, 1e-8) - value(total, -1e-8)) / 2e-8, rel=1e-3)
        total = scalar(slopes)


def test_inputs_may_depend_on_each_other():
    x = ir.placeholder((), "float64")
    hidden = x * 3
    slopes = gradients([hidden * hidden], [ir.constant(1, "float64")], [hidden, x], Conventions())
    assert primitive_oracle.run(slopes, {x: np.array(2.0)}, {}) == [12, 36]


def test_a_missing_rule_is_an_error_and_a_comparison_is_not(monkeypatch):
    x, seed = ir.placeholder((), "float32"), ir.constant(1, "float32")
    assert gradients([ir.cast(x > 0, "float32")], [seed], [x], Conventions()) == [None]
    monkeypatch.setitem(
        ir.PRIMITIVES, "neg", dataclasses.replace(ir.PRIMITIVES["neg"], gradient=None)
    )
    with pytest.raises(MissingGradient, match="neg"):
        gradients([-x], [seed], [x], Conventions())
