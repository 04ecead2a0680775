"""The rules' expressions as generated code, against eager Paddle. Many share one compilation."""

import re
import sys

import numpy as np
import paddle
import pytest
from rule_cases import ELEMENTWISE, GENERAL, LAYERS, eager_takes, function_of, tensors_for
from test_rules import UNCOMPARED

import sot_core
from sot_core.sir.graph import leaves

pytestmark = pytest.mark.usefixtures("fresh_translator")

_GROUP = 16
_EXPECTED_REPLAYS = {
    "its result shares storage with its argument": r"",  # A view that is returned is no work.
    "its gradient is not a float": r'astype\("(bool|int32)"',
    "the result is a leaf of the gradient": r'a\.to\("float64"\)',
    "it has an empty tensor": r"a\[3:1\]|rows, 1:|\.slice\(",
}
"""The reasons for which a statement may be replayed, each with the expressions that may have it."""


def groups(expressions):
    starts = range(0, len(expressions), _GROUP)
    return [pytest.param(expressions[start : start + _GROUP], id=str(start)) for start in starts]


def run_all(functions, arguments):
    return [function(*tensors) for function, tensors in zip(functions, arguments)]


def observe(run, expressions, sizes, *, special=False, strided=False):
    """For each expression, its outputs and then its gradients."""
    arguments = [
        tensors_for(each, *sizes, special=special, strided=strided) for each in expressions
    ]
    paddle.seed(1)
    results = run([function_of(each)[0] for each in expressions], arguments)
    roots = [t for t in leaves(results) if not t.stop_gradient and t.is_floating_point()]
    if roots and not special:
        random = np.random.default_rng(0)
        seeds = [np.array(random.uniform(0.5, 2, root.shape)) for root in roots]
        paddle.autograd.backward(
            roots, [paddle.to_tensor(s, r.dtype) for s, r in zip(seeds, roots)]
        )
    return [
        [each.numpy() for each in (*leaves(result), *(t.grad for t in tensors)) if each is not None]
        for result, tensors in zip(results, arguments)
    ]


def check(expressions, *size_sets, is_compiled=True, **options):
    sot_core.reset()
    is_dynamic = len(size_sets) > 1
    compiled = sot_core.symbolic_translate(run_all, backend="native", dynamic=is_dynamic, wait=True)
    events = []
    with sot_core.strict_mode_guard(True), sot_core.events.listen(events.append):
        for sizes in (size_sets[0], *size_sets):
            found = observe(compiled, expressions, sizes, **options)
            wanted = observe(run_all, expressions, sizes, **options)
            for expression, ours, eagers in zip(expressions, found, wanted):
                assert [(a.shape, a.dtype) for a in ours] == [(a.shape, a.dtype) for a in eagers]
                for pair in zip(ours, eagers):
                    np.testing.assert_allclose(*pair, rtol=5e-4, atol=2e-4, err_msg=expression)
    assert_compiled(expressions, events, is_compiled=is_compiled)


def assert_compiled(expressions, events, *, is_compiled):
    stats = sot_core.stats()
    assert (stats.breaks, stats.fallbacks, stats.demotions) == (0, 0, 0)
    graphs = [event.graph for event in events if isinstance(event, sot_core.events.Translated)]
    origins = {each.filename for graph in graphs if graph for each in graph.statements}
    for expression in expressions:
        # The statements of a helper or a Layer have its file.
        assert expression in origins or re.search(r"assigned|trained_|LAYERS", expression)
    reports = [event for event in events if isinstance(event, sot_core.events.Compiled)]
    assert len(reports) == len([*filter(None, graphs)])
    for statement, reason in (item for each in reports for item in each.replayed.items()):
        allowed = _EXPECTED_REPLAYS.get(reason, r"(?!)")
        assert re.search(allowed, statement.filename) or not is_compiled, (
            statement.filename,
            reason,
        )


@pytest.mark.once
@pytest.mark.parametrize("expressions", groups(ELEMENTWISE + GENERAL))
def test_compiled_rules_agree_with_eager(expressions):
    check(expressions, (3, 19))


@pytest.mark.once
@pytest.mark.parametrize("expressions", groups(ELEMENTWISE))
def test_compiled_rules_agree_on_special_values(expressions):
    with paddle.no_grad():
        check(expressions, (19, 7), special=True)


@pytest.mark.slow
@pytest.mark.parametrize("expressions", groups(ELEMENTWISE + GENERAL))
def test_compiled_rules_agree_on_strided_inputs_of_changing_sizes(expressions):
    check(expressions, (3, 5), (17, 9), strided=True)


@pytest.mark.slow
@pytest.mark.parametrize("expressions", groups(ELEMENTWISE + GENERAL))
def test_compiled_rules_agree_on_sizes_one_and_zero(expressions):
    check([each for each in expressions if ("(1, 1)", each) not in UNCOMPARED], (1, 1))
    # Over nothing, Paddle leaves an extreme unset, and many of its gradients fail.
    defined = [each for each in expressions if not re.search(r"\.(a|arg)?(max|min)\(", each)]
    taken = [each for each in defined if eager_takes(each, 0, 3)]
    with paddle.no_grad():
        # A statement with an empty tensor is replayed, between the compiled ones.
        check(taken, (0, 3), is_compiled=False, special=True)


@pytest.mark.once
@pytest.mark.parametrize(("layer", "shape"), [("gru", [2, 3, 8]), ("batch_norm", [2, 4, 3, 3])])
def test_kernels_with_empty_or_unset_operands_are_not_replayed(layer, shape):
    compiled, x = sot_core.symbolic_translate(LAYERS[layer], wait=True), paddle.ones(shape)
    called = []
    with sot_core.min_graph_size_guard(0):
        compiled(x)
        previous = sys.getprofile()
        sys.setprofile(lambda frame, event, arg: event == "c_call" and called.append(arg.__name__))
        try:
            compiled(x)
        finally:
            sys.setprofile(previous)
    assert called and not {"rnn", "batch_norm"} & {*called}
