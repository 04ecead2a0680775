import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot_core
from sot_compiler import ir
from sot_compiler.passes.epilogues import fold_epilogues
from sot_core import events

pytestmark = pytest.mark.once


def relu(x):
    return ir.where(x > 0, x, 0)


@pytest.mark.parametrize(
    ("work", "steps", "activation", "is_all"),
    [
        (lambda y, a, b, r: relu((y + a) * b - a + r), "bias scale shift addend", "relu", True),
        (lambda y, a, b, r: (y + a) - a, "bias shift", None, True),
        (lambda y, a, b, r: y * a * b, "scale", None, False),
        (lambda y, a, b, r: (y + r) + a, "addend", None, False),
        (lambda y, a, b, r: (y * a + b) * a, "scale shift", None, False),
        (lambda y, a, b, r: a - y, "", None, False),
        (lambda y, a, b, r: ir.elementwise("maximum", y, 1) + a, "offset", "clamp", True),
        (lambda y, a, b, r: (relu(y) * a + b) * a, "gain offset", "relu", False),
        (lambda y, a, b, r: y * ir.elementwise("sigmoid", y), "", "silu", True),
        (lambda y, a, b, r: relu(z := y + a) + z, "bias", None, False),
    ],
)
def test_steps_are_taken_only_in_the_kernels_order(work, steps, activation, is_all):
    x, w, a, b, r = (ir.placeholder(s, "float32") for s in [(3, 4), (4, 5), (5,), (5,), (3, 5)])
    (result,) = fold_epilogues([work(x @ w, a, b, r)])
    (product,) = (node for node in ir.topological([result]) if node.op == "matmul")
    assert product.attrs.get("epilogue", ()) == tuple(steps.split())
    assert product.attrs.get("activation") == activation
    assert (ir.beneath_views(result) is product) == is_all


def test_a_projected_residual_has_its_own_epilogue_and_is_then_added():
    x, w, v, a, b = (ir.placeholder(s, "float32") for s in [(3, 4), (4, 5), (4, 5), (5,), (5,)])
    (result,) = fold_epilogues([relu((x @ w * a + b) + (x @ v * b + a))])
    assert {node.op for node in ir.topological([result])} <= {"input", "matmul", "reshape"}


@pytest.mark.usefixtures("fresh_translator")
@pytest.mark.parametrize(
    ("activate", "name"), [(F.relu, "RELU"), (F.relu6, "CLAMP"), (F.hardswish, "HARDSWISH")]
)
def test_each_step_rounds_and_overflows_as_in_eager(activate, name):
    def layer(x, weight, bias, scale, shift, residual):
        return activate((x @ weight + bias) * scale + shift + residual)

    random, seen = np.random.default_rng(0), []
    x, residual = random.standard_normal((2, 7, 40), "float32")
    tame = random.standard_normal((3, 40), "float32")
    hostile = tame.copy()
    hostile[:, :4] = [[1e8, 1, 3e38, 0], [1, np.inf, 4, 1 + 2**-20], [-1e8, 0, -3e38, np.nan]]
    hostile[1, 4], hostile[2, 4] = 12345678, -(x[0, 4] + hostile[0, 4]) * np.float32(12345678)
    fast = sot_core.symbolic_translate(layer, backend="native", wait=True)
    with events.listen(seen.append):
        for columns in (tame, hostile):
            tensors = [*map(paddle.to_tensor, (x, np.eye(40, dtype="float32"), *columns, residual))]
            np.testing.assert_allclose(fast(*tensors).numpy(), layer(*tensors).numpy(), 1e-6)
    (source,) = (event.source for event in seen if isinstance(event, events.Compiled))
    assert f"SOT_{name}" in source and ".shift" in source and ".addend" in source
