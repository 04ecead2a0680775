import contextlib

import paddle
import pytest

import sot_core
from sot_core import BreakGraphError, reasons, stats, symbolic_translate

pytestmark = pytest.mark.usefixtures("fresh_translator")

FAMILIES = {
    "BreakGraphReasonBase": "DataDependencyBreak UnsupportedOperationBreak InlineCallBreak "
    "SideEffectBreak DygraphInconsistentWithStaticBreak PsdbBreakReason InferMetaBreak",
    "DataDependencyBreak": "DataDependencyControlFlowBreak DataDependencyDynamicShapeBreak "
    "DataDependencyOperationBreak",
    "UnsupportedOperationBreak": "UnsupportedPaddleAPIBreak BuiltinFunctionBreak",
    "InlineCallBreak": "BreakGraphInlineCallBreak FallbackInlineCallBreak OtherInlineCallBreak",
    "SideEffectBreak": "UnsupportedIteratorBreak",
}


def branch(x):
    return x + 1 if x.sum() > 0 else x - 1


def middle(x):
    return branch(x * 2) * 2


def outer(x):
    return middle(x * 3) * 3


@pytest.mark.parametrize("parent", FAMILIES)
def test_reasons_form_a_hierarchy(parent):
    for child in FAMILIES[parent].split():
        assert issubclass(getattr(reasons, child), getattr(reasons, parent))


def test_a_break_needs_a_reason_object():
    with pytest.raises(TypeError):
        BreakGraphError("because")


def test_full_graph_turns_a_break_into_an_error():
    with pytest.raises(BreakGraphError) as caught:
        symbolic_translate(branch, full_graph=True)(paddle.ones([2]))
    assert isinstance(caught.value.reason, reasons.DataDependencyControlFlowBreak)
    assert caught.value.reason.hint


def test_a_break_in_a_callee_names_the_whole_chain():
    with pytest.raises(BreakGraphError) as caught:
        symbolic_translate(outer, full_graph=True)(paddle.ones([2]))
    reason = caught.value.reason
    assert isinstance(reason, reasons.BreakGraphInlineCallBreak)
    assert isinstance(reason.root, reasons.DataDependencyControlFlowBreak)
    places = [
        str(reason).index(
            f'File "{__file__}", line {f.__code__.co_firstlineno + 1}, in {f.__name__}'
        )
        for f in (outer, middle, branch)
    ]
    assert places == sorted(places)


def test_a_break_at_any_depth_costs_two_graphs():
    def descend(x, depth):
        return descend(x + 1, depth - 1) * 2 if depth else branch(x)

    x = paddle.ones([2])
    assert paddle.allclose(symbolic_translate(descend)(x, 16), descend(x, 16))
    assert (stats().translations, stats().graphs, stats().fallbacks) == (2, 2, 0)


def test_code_around_a_break_in_a_loop_a_try_and_a_with_is_captured():
    def function(x):
        with contextlib.suppress(KeyError):
            for step in range(3000):
                try:
                    x = branch(x.cos() + step % 2)
                finally:
                    x = x * 0.5
        return x

    x = paddle.ones([2])
    assert paddle.allclose(symbolic_translate(function)(x), function(x))
    assert stats().graphs >= 2
    assert stats().translations <= 16
    assert stats().fallbacks == 0


def test_an_argument_that_shape_inference_rejects_runs_eagerly():
    def function(x, axis):
        return paddle.nn.functional.softmax(x + 1, axis=axis) * 2

    x, translated = paddle.randn([2, 3]), symbolic_translate(function)
    for axis in map(paddle.to_tensor, (1, 0)):
        assert paddle.allclose(translated(x, axis), function(x, axis))
    assert stats().fallbacks == 0


def test_a_disabled_function_is_called_as_it_is():
    @sot_core.disable
    def opaque(x):
        return x.sin().cos()

    symbolic_translate(lambda x: opaque(x + 1) + 1)(paddle.ones([1]))
    assert (stats().ops, stats().breaks) == (2, 1)


@pytest.mark.once
def test_collected_information_is_printed_at_exit(run_script):
    source = """
        import paddle, sot_core
        def decide(x):
            return x + 1 if x.sum() > 0 else x
        sot_core.symbolic_translate(decide)(paddle.ones([2]))
    """
    done = run_script(source, SOT_COLLECT_INFO="subgraph_info[], breakgraph_reason")
    assert done.returncode == 0, done.stderr
    for words in ("subgraph_info", "DataDependencyControlFlowBreak", "script.py"):
        assert words in done.stdout + done.stderr
