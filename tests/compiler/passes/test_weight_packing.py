"""Frozen weights are packed, folded, merged and rounded, and the results stay eager's."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot_core
from sot_compiler import ir
from sot_compiler.options import Options
from sot_compiler.passes import packing
from sot_compiler.passes.pipeline import optimize
from sot_compiler.rounding import rounded
from sot_core import events

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("fresh_translator")]


def frozen(*shape):
    return ir.placeholder(shape, "float32", frozen=True, learned=True)


def function(*outputs):
    inputs = (node for node in ir.topological(outputs) if node.op == "input")
    return ir.Function(tuple(inputs), outputs)


def calls(op, *outputs, **options):
    roots = optimize(function(*outputs), [], Options(**options)).forward.roots
    return [node for node in ir.topological(roots) if node.op == op]


def test_products_that_share_an_input_become_one():
    x, other = (ir.placeholder((3, 32), "float32") for _ in range(2))
    outputs = [x @ frozen(32, n) + frozen(n) for n in (16, 24, 8)]
    products = calls("matmul", *outputs, other @ frozen(32, 16), x @ ir.swap_last(other))
    found = [(node.shape[1], node.attrs.get("packed_for")) for node in products]
    assert found == [(48, "packed_matmul"), (16, "packed_matmul"), (3, None)]


def test_a_frozen_scale_moves_into_the_filters():
    x, window = ir.placeholder((1, 8, 5, 5), "float32"), ir.Window((1, 1), (1, 1), (0, 0))
    y = ir.conv(x, frozen(16, 8, 1, 1), window, 1, (5, 5)) + frozen(16, 1, 1)
    (folded,) = calls("conv", y * frozen(16, 1, 1) + frozen(16, 1, 1))
    (kept,) = calls("conv", y * ir.placeholder((16, 1, 1), "float32"))
    assert (folded.attrs["epilogue"], kept.attrs["epilogue"]) == (("shift",), ("bias", "scale"))


def test_a_tied_embedding_is_packed_once():
    table, tokens = frozen(100, 64), ir.placeholder((5,), "int64")
    logits = ir.gather(table, [tokens]) @ ir.swap_last(table)
    assert len(calls("pack", logits, weights="int4")) == 1


def test_only_large_matrices_with_one_kind_of_use_are_rounded():
    x = ir.placeholder((3, 64), "float32")
    plain, turned, small, added, both = (frozen(64, n) for n in (64, 64, 63, 64, 64))
    outputs = x @ plain, x @ ir.swap_last(turned), x @ small, x @ added, added + 1
    whole = function(*outputs, x @ both @ ir.swap_last(both))
    found = packing.rounded_inputs(whole, Options(weights="int8"))
    hows = {whole.inputs[place]: how for place, how in found.items()}
    assert hows == {plain: ["int8", 0], turned: ["int8", 1]}


def compiled_source(model, reference, inputs, **options):
    seen = []
    fast = sot_core.symbolic_translate(model, freeze=True, wait=True, dynamic=True, **options)
    with paddle.no_grad(), events.listen(seen.append):
        for x in inputs:
            want = reference(x).numpy()
            np.testing.assert_allclose(fast(x).numpy(), want, 0, 3e-4 * np.abs(want).max())
    assert not sot_core.stats().demotions
    return "".join(event.source for event in seen if isinstance(event, events.Compiled))


def test_a_frozen_network_of_convolutions_matches_eager_at_any_size():
    def block(*sizes, **options):
        norm = nn.BatchNorm2D(sizes[1])
        for each in norm.state_dict().values():
            each.set_value(paddle.rand(each.shape) + 0.5)
        return nn.Conv2D(*sizes, **options), norm

    model = nn.Sequential(
        *(*block(3, 16, 3, stride=2, padding=1), nn.Hardswish()),
        *(*block(16, 32, 3, padding=1, bias_attr=False), nn.ReLU()),
        *(*block(32, 32, 3, padding=1, groups=32), nn.ReLU6()),
        *block(32, 21, 1),
    )
    model.eval()
    inputs = [paddle.randn(shape) for shape in ([2, 3, 30, 41], [3, 3, 4, 6])]
    source = compiled_source(model, model, inputs)
    for routine in ("packed_conv", "packed_winograd", "sliding", "packed_float32"):
        assert f"sot_{routine}" in source


class Language(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(90, 72)
        self.gate, self.up, self.down = nn.Linear(72, 60), nn.Linear(72, 60), nn.Linear(60, 72)

    def forward(self, tokens):
        x = self.words(tokens)
        x = x + self.down(F.silu(self.gate(x)) * self.up(x))
        return paddle.matmul(x, self.words.weight, transpose_y=True)


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "int4"])
def test_narrow_weights_give_what_eager_gives_with_the_rounded_ones(weights):
    model = Language()
    twin = copy.deepcopy(model)
    for layer, axis in ((twin.words, 1), (twin.gate, 0), (twin.up, 0), (twin.down, 0)):
        layer.weight.set_value(rounded(layer.weight.numpy(), weights, axis))
    inputs = [paddle.randint(0, 90, shape) for shape in ([2, 9], [1, 1])]
    assert f"sot_unpack_{weights}" in compiled_source(model, twin, inputs, weights=weights)
    with paddle.no_grad(), pytest.raises(ValueError, match="90"):
        sot_core.symbolic_translate(model, freeze=True, weights=weights)(inputs[0] * 0 + 90)


def test_a_loops_weights_are_packed_before_it_but_not_a_state_that_starts_frozen():
    state, weight = ir.placeholder((32, 32), "float32"), ir.placeholder((32, 32), "float32")
    after = (ir.swap_last(weight) @ state) @ weight
    body = ir.Function((state, weight), (ir.reduce("sum", after, [0, 1]) > 0, after))
    flag = ir.placeholder((), "bool")
    (loop,) = calls("while", *ir.while_loop(flag, body, [frozen(32, 32), frozen(32, 32)]))
    inner = ir.topological(loop.attrs["body"].roots)
    products = [node.attrs.get("packed_for") for node in inner if node.op == "matmul"]
    assert products == [None, "packed_matmul"] and "pack" not in [node.op for node in inner]
    assert loop.inputs[-1].op == "pack"
