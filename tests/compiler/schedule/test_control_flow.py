"""Branches, loops and sizes from data, in one executable, and changes that happen in place."""

import numpy as np
import pytest

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner, Declined
from sot_compiler.compiler import Request, compile_with_procedure
from sot_compiler.ir.symbols import Symbol, recording
from sot_compiler.schedule.loops import Loop
from sot_compiler.schedule.printer import show
from sot_compiler.schedule.tree import Allocate, SetSize
from sot_compiler.schedule.verifier import InvalidSchedule, verify

pytestmark = pytest.mark.once

N, U, W = Symbol("n", 5, 0), Symbol("u", 3, 0), Symbol("w", 4, 0)


@pytest.fixture(autouse=True)
def _recording():
    with recording():
        yield


def function_of(body, *kinds):
    inputs = [ir.placeholder(*kind) for kind in kinds]
    return ir.Function(tuple(inputs), tuple(body(*inputs)))


def compiled(function):
    executable, procedure = compile_with_procedure(Request(function, [N]))
    return ArrayRunner(executable), procedure


def total(x):
    return ir.reduce("sum", x, range(x.ndim), keepdim=False)


def large_loops(procedure, size):
    loops = [step for step in procedure.steps if isinstance(step, Loop)]
    return [loop for loop in loops if repr(loop.sizes) == repr([size])]


VECTOR = [N], "float32"


def test_only_the_branch_that_is_taken_runs_and_may_have_a_size_of_its_own():
    looks_up = function_of(lambda x, i: [ir.gather(x, [i]), -x], VECTOR, ([2], "int64"))
    doubles = function_of(lambda x: [ir.concat([x, x], 0), x], VECTOR)

    def choose(x, i):
        branches, operands = (looks_up, doubles), ([x, i], [x])
        first, second = ir.cond(total(x) > 0, branches, operands, [(U,), (N,)], [U])
        return first * 2, second

    run, _ = compiled(function_of(choose, VECTOR, ([2], "int64")))
    x = np.arange(4, dtype="f")
    assert [each.tolist() for each in run(x, np.array([3, 1]), n=4)] == [[6, 2], [0, -1, -2, -3]]
    assert run(-x[:2], np.array([9, 9]), n=2)[0].tolist() == [0, -2, 0, -2]
    assert run(x[:0], np.array([9, 9]), n=0)[0].shape == (0,)
    with pytest.raises(Declined):
        run(x, np.array([9, 9]), n=4)


def halving(only_even):
    """Halves a vector until it is small, and lists what it has been."""
    rows = [W, N], "float32"
    append = function_of(lambda s, x: [ir.concat([s, ir.reshape(x, [1, N])], 0)], rows, VECTOR)

    def one_round(x, seen, count):
        if only_even:
            branches = append, function_of(lambda s: [s], rows)
            is_even = ir.elementwise("rem", count, 2).eq(0)
            (seen,) = ir.cond(is_even, branches, ([seen, x], [seen]), [(U, N)], [U])
        else:
            (seen,) = append(seen, x)
        return total(x) > 2, x * 0.5, seen, count + 1

    def whole(x):
        body = function_of(one_round, VECTOR, rows, ((), "int64"))
        states = x, ir.constant(0, "float32", [0, N]), ir.constant(0, "int64")
        return ir.while_loop(total(x) > 1, body, states, [W])

    return function_of(whole, VECTOR)


@pytest.mark.parametrize("only_even", [False, True])
def test_a_list_grows_in_place(only_even):
    run, procedure = compiled(halving(only_even))
    for x in (np.full(3, 2.0**40, "f"), np.ones(2, "f"), np.zeros(3, "f"), np.ones(0, "f")):
        state, seen = x, []
        while state.sum() > 1:
            seen, state = [*seen, state], state * 0.5
        last, listed, count = run(x, n=len(x))
        assert last.tolist() == state.tolist() and count == len(seen)
        assert listed.tolist() == [each.tolist() for each in seen[:: 1 + only_even]]
    assert "grow" in show(procedure)
    assert len(large_loops(procedure, N * W)) == 1, "only the result is copied"


def test_states_change_places():
    body = function_of(lambda a, b: [total(b) < 50, b, a + b], VECTOR, VECTOR)
    true = ir.constant(True, "bool")
    run, _ = compiled(function_of(lambda x: ir.while_loop(true, body, [x, x]), VECTOR))
    assert [each.tolist() for each in run(np.ones(1, "f"), n=1)] == [[55], [89]]


def test_a_size_for_which_there_is_no_memory_is_refused():
    def zeros(count):
        return [ir.after(ir.constant(1, "float32", [U, 4]), ir.measure(count, U))]

    run, _ = compiled(function_of(zeros, ((), "int64")))
    assert run(np.array(2), n=0)[0].tolist() == [[1] * 4] * 2
    for count, cause in ((2**50, "no memory"), (2**62, "no memory"), (-1, "does not apply")):
        with pytest.raises(Declined, match=cause):
            run(np.array(count), n=0)


class TestScatters:
    KINDS = ([999], "float32"), ([3], "int64")

    def test_a_chain_copies_once(self):
        def chain(x, places):
            for _ in range(3):
                x = ir.scatter(x, [places], ir.gather(x, [places]) * 2)
            return [x]

        run, procedure = compiled(function_of(chain, *self.KINDS))
        x = np.ones(999, "f")
        assert run(x, np.array([5, 5, 7]), n=0)[0][4:8].tolist() == [1, 8, 1, 8]
        assert x.max() == 1 and len(large_loops(procedure, 999)) == 1

    def test_an_old_value_that_is_still_read_is_copied(self):
        def both(x, places):
            first = ir.scatter(x, [places], ir.constant(2, "float32"))
            return [ir.scatter(first, [places], ir.constant(5, "float32")) - first]

        run, _ = compiled(function_of(both, *self.KINDS))
        assert run(np.ones(999, "f"), np.array([0, 1, 2]), n=0)[0].sum() == 9

    def test_an_update_of_some_rows_touches_no_others(self):
        x, places = (ir.placeholder(*kind) for kind in self.KINDS)
        new = ir.scatter(x, [places], ir.gather(x, [places]) + 1)
        run, procedure = compiled(ir.Function((x, places), (), ((x, new),)))
        run(array := np.zeros(999, "f"), np.array([5, 5, 7]), n=0)
        with pytest.raises(Declined):
            run(array, np.array([5, 6, 999]), n=0)
        assert array[4:8].tolist() == [0, 1, 0, 1] and not large_loops(procedure, 999)


@pytest.mark.parametrize(
    ("kind", "cause"), [(SetSize, "before it is set"), (Allocate, "no memory")]
)
def test_the_verifier_misses_a_command(kind, cause):
    _, procedure = compiled(halving(only_even=False))
    commands = [each for each in procedure.commands if not isinstance(each, kind)]
    with pytest.raises(InvalidSchedule, match=cause):
        verify(procedure._replace(commands=commands))
