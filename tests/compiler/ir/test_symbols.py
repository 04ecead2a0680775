"""Symbolic arithmetic equals Python's, wherever the assumptions that it made hold."""

import math
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from sot_compiler.ir import symbols

BINARY = "add sub mul floordiv mod truediv min max lt le eq ne ge pow"
UNARY = "neg abs int float math.floor math.sin"
trees = st.recursive(
    st.sampled_from(["size", "count", "rate", 0, 1, 2, -3, 4, 0.5]),
    lambda parts: (
        st.tuples(st.sampled_from(BINARY.split()), parts, parts)
        | st.tuples(st.sampled_from(UNARY.split()), parts)
    ),
    max_leaves=6,
)
bindings = st.fixed_dictionaries(
    {
        "size": st.integers(2, 5),
        "count": st.integers(-4, 4),
        "rate": st.sampled_from([0.0, -0.0, 0.25, -2.5, math.inf, math.nan]),
    }
)


def compute(tree, leaves, apply):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    args = [compute(part, leaves, apply) for part in tree[1:]]
    if tree[0] == "pow" and not abs(symbols.hint(args[1])) < 6:
        raise OverflowError
    return apply(tree[0], *args)


def plainly(op, *args):
    result = symbols.FUNCTIONS[op](*args)
    if isinstance(result, complex):
        raise ValueError
    return result


def outcome(function):
    try:
        return repr(function())
    except (ArithmeticError, ValueError):
        return None


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(trees, bindings, bindings)
def test_an_expression_has_pythons_value(tree, traced, later):
    expected = outcome(lambda: compute(tree, traced, plainly))
    if expected is None:
        return
    leaves = {name: symbols.Symbol(name, value) for name, value in traced.items()}
    leaves["size"] = symbols.Symbol("size", traced["size"], symbols.MIN_SIZE)
    with symbols.recording() as assumed:
        result = compute(tree, leaves, symbols.apply)
    assert repr(symbols.hint(result)) == expected
    if outcome(lambda: all(symbols.evaluate(each, later) for each in assumed.values())) == "True":
        wanted = outcome(lambda: compute(tree, later, plainly))
        assert wanted is None or repr(symbols.evaluate(result, later)) == wanted


def test_a_branch_assumes_the_condition_and_not_the_value():
    size = symbols.Symbol("size", 9, symbols.MIN_SIZE)
    with symbols.recording() as assumed:
        assert size > 4
        assert size >= 1
    assert list(assumed) == ["(size > 4)"]


def test_equal_sizes_look_equal():
    size = symbols.Symbol("size", 6, symbols.MIN_SIZE)
    assert symbols.same(operator.floordiv((size + 1) * 8, 4), 2 * size + 2)
