"""Corners of Python that are easy to simulate wrongly, and a slice of the program fuzzer."""

import sys

import pytest
from program_harness import assert_as_eager, fuzz

CORNERS = {
    "subscript_of_a_generic_protocol": """
        import typing
        T = typing.TypeVar('T')
        call(lambda: str(typing.Protocol[T]))
    """,
    "enumerate_over_a_real_iterator": """
        call(lambda it: list(enumerate(it, 1)), iter([3, 1, 2, 0]))
    """,
    "popitem_and_insertion_under_an_iterator": """
        def main(d):
            for value in d.values():
                d.popitem()
                d.setdefault('b', 3)
        call(main, {'a': 1, 'b': 2})
    """,
    "super_of_an_unrelated_object": """
        class Thing:
            def method(self):
                super()
        call(lambda: Thing.method(3))
    """,
    "set_combined_with_itself": """
        def main(s):
            s ^= s
        call(main, s := {1, 2})
    """,
    "real_iterator_of_a_dict_that_has_grown": """
        def main(d):
            for w in d:
                d[opaque(w) + 'z'] = 1
        call(main, {'a': 1, 'b': 2})
    """,
    "traceback_through_a_callee_that_fell_back": """
        def helper(x):
            dir()
            return 1 / 0
        def main(x):
            helper(x)
        call(main, vector(3, 1))
    """,
    "iterator_over_a_list_that_is_shorter_at_a_break": """
        def main(xs):
            for n in xs:
                if n == 1:
                    xs.clear()
                    opaque(n)
                    xs.extend([4, 5, 6])
            return n
        call(main, [1, 2, 3])
    """,
    "tee_resumed_after_a_break": """
        call(lambda ys: list(map(list, opaque(itertools.tee(opaque(ys))))), [2, 0])
    """,
    "break_while_an_iterator_is_made": """
        class Source:
            def __iter__(self):
                return iter(opaque([vector(3, 1) + 1]))
        def main(source, x):
            pairs = enumerate(source), zip(source, source), itertools.islice(source, 1)
            return [list(each) for each in opaque(pairs)]
        call(main, Source(), vector(3, 1))
    """,
    "vars_of_an_object_with_slots": """
        call(lambda o: vars(o), Slotted(1, []))
    """,
    "stop_iteration_thrown_into_an_unstarted_generator": """
        def helper():
            yield 1
        call(lambda: helper().throw(StopIteration(3)))
    """,
    "stop_iteration_thrown_into_yield_from": """
        def helper():
            yield from range(2)
        def main():
            next(g := helper())
            g.throw(StopIteration(1))
        call(main)
    """,
    "line_of_an_error_thrown_into_an_unstarted_generator": """
        def helper():
            yield 1
        call(lambda: helper().throw(KeyError(1)))
    """,
    "error_thrown_into_yield_from_ignores_what_the_caller_handles": """
        def helper():
            yield from range(2)
        def main():
            next(g := helper())
            g.throw(KeyError(1))
        try:
            1 / 0
        except ZeroDivisionError:
            call(main)
    """,
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner_does_what_eager_does(name):
    assert_as_eager(CORNERS[name])


def test_random_programs_do_what_eager_does():
    failures = []
    first = 100 * sys.version_info.minor
    tally = fuzz(range(first, first + 40), on_failure=lambda *found: failures.append(found))
    assert not failures
    assert tally["no_fallback"] >= 25
    assert tally["with_graph"] >= 20
