"""The evaluator in C answers as the generated Python does."""

import collections
import gc
import itertools
import sys
import types

import numpy as np
import pytest
from guard_harness import answer

from sot_core.runtime.checks import compile_check
from sot_guards import (
    Check,
    Source,
    argument,
    distinct,
    equals,
    exists,
    has_type,
    holds,
    is_equal,
    is_object,
    is_same,
    lacks,
)

X, Y = argument(0, "x"), argument(1, "y")
THING = types.SimpleNamespace(a=1)
VALUES = [
    0.0,
    -0.0,
    (1.0,),
    None,
    1,
    1.0,
    True,
    "a",
    2**70,
    (1,),
    [1],
    {"a": 1},
    {},
    THING,
    np.ones(1),
    len,
]
VALUES += [collections.OrderedDict(a=1.0)]
GUARDS = [
    *(equals(X, value) for value in (0.0, None, 1, 1.0, "a", 2**70, (1,), np.ones(1))),
    *(is_object(X, THING), is_object(X, len), has_type(X, dict), distinct(X, Y)),
    *(exists(X.item("a")), equals(X.item(0), 1), equals(X.attribute("a"), 1)),
    *(lacks(X, "a"), equals(X.length(), 1), is_same(X, Y), is_equal(X, (1,))),
    *(holds("not {1} in {0}", X, "a"), equals(Source("len({})", X), 1)),
    *(holds("{} == {}", X.apply(repr), "1"), holds("{}", X), holds("{} is {}", X, Y)),
]


@pytest.mark.parametrize("guard", GUARDS, ids=str)
def test_both_evaluators_agree(guard):
    reference, quick = Check([guard], [Y, X]), Check([guard], [Y, X], compile_check)
    pairs = list(itertools.product(VALUES, VALUES[:2]))
    expected = [answer(reference, pair) for pair in pairs]
    assert [answer(quick, pair) for pair in pairs] == expected
    assert any(expected)
    assert not all(expected)


def test_a_long_check_leaks_no_reference_however_it_ends():
    item = object()
    guards = [has_type(X.item(index), object) for index in range(1000)]
    check = Check(guards, [X.item(0)], compile_check)
    arguments = [[item] * 1000], [[item] * 999 + [0]], [[item] * 999]
    gc.collect()
    before = sys.getrefcount(item)
    for _ in range(100):
        assert [bool(answer(check, each)) for each in arguments] == [True, False, False]
    assert sys.getrefcount(item) == before


def test_many_objects_are_told_apart():
    sources = [X.item(index) for index in range(5)]
    check = Check([distinct(*sources)], [], compile_check)
    objects = [object() for _ in sources]
    assert check.run([objects]) == ()
    assert check.run([[*objects[:4], objects[1]]]) is None
