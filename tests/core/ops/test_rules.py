"""Every rule and gradient against eager Paddle, with NumPy evaluating the primitives."""

from pathlib import Path

import numpy as np
import paddle
import primitive_oracle
import pytest
from rule_cases import ELEMENTWISE, GENERAL, SPELLINGS, eager_takes, function_of, tensors_for

from sot_compiler.ir import placeholder
from sot_compiler.ir.symbols import recording
from sot_compiler.passes.autodiff import gradients
from sot_core import symbolic_translate
from sot_core.ops import Unlowerable, lower, quirks
from sot_core.sir.graph import Value

_ROWS = Path(__file__).with_name("uncompared.txt").read_text().splitlines()[1:]
UNCOMPARED = {(sizes, text): cause for sizes, cause, text in (row.split("\t") for row in _ROWS)}


class Capture:
    """A backend that notes each graph with its arguments, and replays it."""

    def __init__(self):
        self.calls = []

    def __call__(self, graph, example_inputs):
        def run(*inputs):
            self.calls.append((graph, inputs))
            return graph.replay(*inputs)

        return run


def lowered(graph):
    """The nodes of the graph's inputs and outputs, and its draws."""
    tensors = [value for value in graph.inputs if isinstance(value, Value)]
    inputs = {value: placeholder(value.meta.shape, value.meta.dtype) for value in tensors}
    nodes, draws = dict(inputs), []
    for statement in graph.statements:
        step = lower(statement, nodes)
        nodes |= step.writes | step.results
        draws += step.draws
    return inputs, [nodes[value] for value in graph.outputs], draws


def assert_agrees(graph, arguments):
    given = {value.name: argument for value, argument in zip(graph.inputs, arguments)}
    symbols = given | {
        name: arguments[i].shape[axis] for name, (i, axis) in graph.size_symbols().items()
    }
    paddle.seed(1)
    expected = graph.replay(*arguments)
    roots = [index for index, tensor in enumerate(expected) if not tensor.stop_gradient]
    roots = [index for index in roots if expected[index].is_floating_point()]
    with recording():
        inputs, outputs, draws = lowered(graph)
        trained = [value for value in inputs if not value.meta.stop_gradient]
        seeds = [placeholder(outputs[index].shape, outputs[index].dtype) for index in roots]
        slopes = gradients(
            [outputs[index] for index in roots],
            seeds,
            [inputs[v] for v in trained],
            quirks.conventions(),
        )

    paddle.seed(1)
    arrays = {node: given[v.name].numpy() for v, node in inputs.items() if v.meta.place == "cpu"}
    arrays |= {draw.node: draw.make(symbols).numpy() for draw in draws}
    for ours, theirs in zip(primitive_oracle.run(outputs, arrays, symbols), expected):
        assert_close(ours, theirs.numpy(), "an output")
    if not roots or any(0 in array.shape for array in arrays.values()):
        return
    random = np.random.default_rng(0)
    for seed, index in zip(seeds, roots):
        arrays[seed] = np.array(random.uniform(0.5, 2, expected[index].shape), seed.dtype)
    wanted = paddle.grad(
        [expected[index] for index in roots],
        [given[value.name] for value in trained],
        [paddle.to_tensor(arrays[seed]) for seed in seeds],
        allow_unused=True,
    )
    # Where an output is not finite, what its gradient becomes is an accident of the formula.
    is_tame = all(np.isfinite(array).all() for array in arrays.values())
    for slope, theirs in zip(slopes, wanted):
        assert (slope is None) == (theirs is None)
        if slope is not None:
            ours, theirs = primitive_oracle.run([slope], arrays, symbols)[0], theirs.numpy()
            compared = is_tame or np.isfinite(theirs) & _finite_operands(arrays, theirs.shape)
            assert_close(np.where(compared, ours, 0), np.where(compared, theirs, 0), "a gradient")


def _finite_operands(arrays, shape):
    return np.all([np.isfinite(array) for array in arrays.values() if array.shape == shape], 0)


def assert_close(ours, theirs, what):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    tolerance = {"float32": 2e-4, "float64": 1e-7}.get(ours.dtype.name, 0)
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 4, err_msg=what)


def check(expression, *calls, dynamic=False):
    capture = Capture()
    function = function_of(expression)[0]
    translated = symbolic_translate(function, backend=capture, full_graph=True, dynamic=dynamic)
    for tensors in calls:
        capture.calls.clear()
        translated(*tensors)
        ((graph, arguments),) = capture.calls
        assert_agrees(graph, arguments)


@pytest.mark.parametrize("expression", ELEMENTWISE + GENERAL)
def test_rule_agrees_with_eager(expression):
    check(expression, tensors_for(expression, 3, 5))


@pytest.mark.once
@pytest.mark.skipif(paddle.__version__ < "3.3", reason="this Paddle lacks many of the spellings")
@pytest.mark.parametrize("expression", SPELLINGS)
def test_rule_takes_other_spellings(expression):
    check(expression, tensors_for(expression, 3, 5))


@pytest.mark.once
@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_rule_agrees_on_special_values(expression):
    check(expression, tensors_for(expression, 19, 7, special=True))


@pytest.mark.parametrize("function", ["max_pool1d", "adaptive_max_pool1d", "maxout"])
def test_rule_for_a_maximum_of_a_window_treats_nan_as_eager_does(function):
    operand = "a[None, :18, None]" if function == "maxout" else "a[None, :, :6]"
    # Paddle's gradient writes out of bounds for a window that has no maximum.
    with paddle.no_grad():
        check(f"F.{function}({operand}, 2)", tensors_for("a", 19, 7, special=True))


@pytest.mark.parametrize(
    "expression",
    [
        "k + 2**40",
        "assigned(a, (..., None, slice(1)), s)",
        "a.norm(axis=[0, 1])",
        "F.pairwise_distance(a, a, 2.0, 0.0)",
        "F.batch_norm(img, shift.detach(), spread.detach(), gain, shift, use_global_stats=False)",
    ],
)
def test_rule_declines_where_eager_departs_from_the_formula(expression):
    with pytest.raises(Unlowerable):
        check(expression, tensors_for(expression, 3, 5))


@pytest.mark.once
@pytest.mark.parametrize("expression", ELEMENTWISE + GENERAL)
def test_rule_holds_for_other_sizes_than_the_traced_ones(expression):
    sizes = (3, 5), (7, 8), (2, 2)
    check(expression, *(tensors_for(expression, *each) for each in sizes), dynamic=True)


@pytest.mark.once
@pytest.mark.skipif(not paddle.__version__.startswith("3.3."), reason="the list is for Paddle 3.3")
@pytest.mark.parametrize("sizes", [(1, 1), (0, 3)], ids=str)
@pytest.mark.parametrize("expression", ELEMENTWISE + GENERAL)
def test_rule_is_right_on_sizes_zero_and_one_or_declines_as_listed(expression, sizes):
    cause = None if eager_takes(expression, *sizes) else "eager rejects it"
    if cause is None:
        try:
            check(expression, tensors_for(expression, *sizes))
        except Unlowerable:
            cause = "declined"
    assert cause == UNCOMPARED.get((str(sizes), expression))
