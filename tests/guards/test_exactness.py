"""A guard accepts a value only if no program could tell it from the original."""

import copy
import gc
import math
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from sot_guards import (
    Check,
    argument,
    describe,
    distinct,
    equals,
    exists,
    has_type,
    holds,
    is_object,
)

X, Y = argument(0, "x"), argument(1, "y")
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)

# Few values, so that two draws are often equal under == and yet differ.
LOOKALIKES = [0, 1, 0.0, -0.0, 1.0, True, False, None, math.nan, "", "1", b"1", 0j, 1 + 0j]
LOOKALIKES += [np.float32(1), np.float64(1), np.int64(1), np.bool_(True), range(0), range(1, 1)]
small_arrays = arrays.arrays(
    st.sampled_from(["int8", "uint8", "float32"]),
    st.sampled_from([(), (1,), (2,), (1, 2)]),
    elements=st.sampled_from([0, 1]),
)
values = st.recursive(
    st.sampled_from(LOOKALIKES) | small_arrays,
    lambda items: st.lists(items, max_size=2) | st.lists(items, max_size=2).map(tuple),
    max_leaves=3,
)


def accepts(guard, *arguments):
    return Check([guard]).run(arguments) is not None


def fingerprint(value):
    if isinstance(value, (list, tuple)):
        return type(value), [fingerprint(item) for item in value]
    return type(value), repr(value), getattr(value, "dtype", None), np.shape(value)


@quick
@given(values, values)
def test_equals_accepts_exactly_what_looks_the_same(original, other):
    assert accepts(equals(X, original), other) == (fingerprint(original) == fingerprint(other))


@quick
@given(values)
def test_equals_accepts_a_copy(original):
    assert accepts(equals(X, original), pickle.loads(pickle.dumps(copy.deepcopy(original))))


@pytest.mark.parametrize("original", LOOKALIKES, ids=repr)
def test_lookalikes_differ(original):
    accepted = [other for other in LOOKALIKES if accepts(equals(X, original), other)]
    assert len(accepted) == 1
    assert accepted[0] is original


def test_a_change_in_place_is_noticed():
    array, items = np.zeros(3), [[1]]
    guards = equals(X, array), equals(X, items)
    array[1], items[0][0] = 1, 2
    assert not accepts(guards[0], array)
    assert not accepts(guards[1], items)


def test_no_code_of_the_users_runs():
    calls = []

    class Nosy(int):
        __eq__ = __bool__ = __repr__ = __len__ = lambda *args: calls.append(args) or True
        __hash__ = None

    guards = [equals(X, each) for each in (1, 1.0, "a", (1,), np.ones(1))]
    for guard in [*guards, is_object(X, None), has_type(X, int)]:
        for value in (Nosy(1), (Nosy(1),)):
            assert Check([guard]).explain([value])
            assert not accepts(guard, value)
    assert not calls


def test_an_object_is_not_kept_alive_and_its_address_gives_no_hit():
    class Thing:
        pass

    thing = Thing()
    check, watched = Check([is_object(X, thing)]), weakref.ref(thing)
    assert check.run([thing]) == ()
    assert not check.is_dead
    del thing
    gc.collect()
    assert watched() is None
    assert check.is_dead
    assert all(check.run([other]) is None for other in [None, *(Thing() for _ in range(100))])


def test_aliasing():
    one, other = [], []
    assert accepts(distinct(X, Y), one, other)
    assert not accepts(distinct(X, Y), one, one)
    assert not accepts(distinct(X, Y, argument(2, "z")), one, other, one)


def test_a_users_text_never_becomes_code():
    hostile = "'); raise SystemExit('{0}\n"
    check = Check([exists(X.item(hostile)), equals(X.item(hostile), hostile)], [X.item(hostile)])
    assert check.run([{hostile: hostile}]) == (hostile,)
    thing = type("Thing", (), {hostile: 3})()
    assert Check([], [X.attribute(hostile)]).run([thing]) == (3,)


def test_each_source_is_loaded_once():
    loads = []
    source = X.apply(lambda x: loads.append(x) or x)
    check = Check([holds("{} > 0", source), holds("{} < 9", source)], [source])
    assert (check.run([5]), loads) == ((5,), [5])


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match="dict"):
        equals(X, {})


def test_a_description_is_the_same_in_every_process():
    values = np.split, np.random.default_rng(), np.add, np.dtype("int8"), np.arange(2)
    texts = ["split", "<Generator>", "<ufunc 'add'>", "dtype('int8')", "array([0, 1])"]
    assert [describe(each) for each in values] == texts
