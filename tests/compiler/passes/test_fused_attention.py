"""Attention is fused, and is eager's formula also on values that its first call did not see."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot_core
from sot_compiler import ir
from sot_compiler.passes.attention import fuse_attention
from sot_core import events

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]

LOWEST = float(np.finfo("float32").min)
KEYS = 24

SCORES = {
    "filled": lambda s, hidden, bias: s.masked_fill(hidden, -math.inf),
    "filled, then scaled": lambda s, hidden, bias: s.masked_fill(hidden, -1e4) / 3,
    "filled twice": lambda s, hidden, bias: s.masked_fill(hidden, LOWEST).masked_fill(
        bias > 1, LOWEST
    ),
    "added, then filled": lambda s, hidden, bias: paddle.where(~hidden, s * 0.5 + bias, bias - 9),
    "filled, then added": lambda s, hidden, bias: bias + s.masked_fill(hidden, -1e9),
}


def compiled_source(function, *calls):
    """Each call's result and gradients are eager's."""
    seen = []
    fast = sot_core.symbolic_translate(function, backend="native", wait=True)
    with events.listen(seen.append):
        for arrays in calls:
            results = []
            for each in (function, fast):
                tensors = [paddle.to_tensor(x, stop_gradient=i > 2) for i, x in enumerate(arrays)]
                out = each(*tensors)
                (out * paddle.arange(out.shape[-1], dtype="float32")).sum().backward()
                results.append([out.numpy(), *(x.grad.numpy() for x in tensors[:3])])
            for want, got in zip(*results):
                np.testing.assert_allclose(got, want, 1e-3, 1e-3)
    assert not sot_core.stats().demotions
    return "".join(event.source for event in seen if isinstance(event, events.Compiled))


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


@pytest.mark.parametrize("name", SCORES)
def test_a_filling_hides_a_score_and_its_gradient(name):
    scored = SCORES[name]

    def attend(q, k, v, hidden, bias):
        return F.softmax(scored(q @ k.transpose([0, 2, 1]), hidden, bias)) @ v

    q, k, v, bias = noise(2, 5, 4), noise(2, KEYS, 4), noise(2, KEYS, 3), noise(5, KEYS)
    some, spoiled, huge = np.arange(KEYS) >= 17, k.copy(), k.copy()
    spoiled[0, -1, 0], huge[:, 20] = np.nan, 1e20
    calls = [(k, some), (k, np.ones(KEYS, bool)), (spoiled, some), (huge, some)]
    source = compiled_source(attend, *((q, keys, v, hidden, bias) for keys, hidden in calls))
    assert "sot_attention_backward" in source and ".keep" in source


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("how", ["tile", "expand", "repeat_interleave"])
def test_repeated_heads_are_read_where_they_are(how, queries):
    def repeated(x):
        if how == "repeat_interleave":
            return x.repeat_interleave(3, 2)
        x = x.unsqueeze(-2)
        x = x.tile([1, 1, 1, 3, 1]) if how == "tile" else x.expand([2, KEYS, 2, 3, 16])
        return x.reshape([2, KEYS, 6, 16])

    def attend(q, k, v):
        k, v = repeated(k).transpose([0, 2, 3, 1]), repeated(v).transpose([0, 2, 1, 3])
        return F.softmax(q @ k / 4) @ v

    arrays = noise(2, 6, queries, 16), noise(2, KEYS, 2, 16), noise(2, KEYS, 2, 16)[::-1]
    source = compiled_source(attend, arrays)
    assert ".key_heads = 2" in source and ".key_heads = 6" not in source


def test_heads_that_are_repeated_as_a_whole_are_not_taken_for_groups():
    def attend(q, k, v):
        return F.softmax(q @ k.tile([1, 3, 1, 1])) @ v.tile([1, 3, 1, 1])

    arrays = noise(1, 6, 3, 4), noise(1, 2, 4, KEYS), noise(1, 2, KEYS, 5)
    assert ".key_heads = 6" in compiled_source(attend, arrays)


def test_a_factor_is_not_distributed_over_a_mask():
    q, k, v, mask = (ir.placeholder((2, 8, 8), "float32") for _ in range(4))

    def ops(scores):
        weights = ir.with_gradient(scores * 2, [scores], lambda g: [g], softmax=2)
        return {node.op for node in ir.topological(fuse_attention([weights @ v]))}

    assert "attention" in ops(q @ k * 0.5 + mask)
    assert "attention" not in ops((q @ k + mask) * 0.5)
