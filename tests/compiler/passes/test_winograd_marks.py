import pytest

from sot_compiler import ir
from sot_compiler.options import Options
from sot_compiler.passes.pipeline import optimize

pytestmark = pytest.mark.once


def marks(make_filter, exact=False, **facts):
    """Of each convolution, in both passes."""
    x = ir.placeholder((1, 32, 8, 8), "float32", trained=not facts.get("frozen"))
    weight = ir.placeholder((32, 32, 3, 3), "float32", **facts)
    y = ir.conv(x, make_filter(weight), ir.Window((3, 3), (1, 1), (1, 1)), 1, (8, 8))
    done = optimize(ir.Function((x, weight), (y,)), [0], Options(exact=exact))
    roots = [*done.forward.roots, *(done.backward.roots if done.backward else ())]
    return [n.attrs.get("winograd", False) for n in ir.topological(roots) if "window" in n.attrs]


def test_a_learned_filter_is_marked_in_every_direction_unless_exact():
    assert marks(lambda w: w, learned=True, trained=True) == [True] * 3
    assert marks(lambda w: w, exact=True, learned=True, trained=True) == [False] * 3


def test_constant_and_computed_filters_are_not():
    assert marks(lambda w: w) == [False] * 2
    assert marks(lambda w: w * w, learned=True, trained=True) == [False] * 3
    assert marks(lambda w: w * w, frozen=True) == [False]


def test_what_freezing_folds_from_a_learned_filter_is():
    assert marks(lambda w: w * w, learned=True, frozen=True) == [True]
