"""The PEP 523 hook: what it offers, that it leaks nothing, and that it lives beside other tools."""

import cProfile
import functools
import gc
import pstats
import sys
import threading
import tracemalloc
import types

import pytest

from sot_core.runtime._hook import call_handling, call_hooked, is_installed, skip_code, type_lookup


def offers_during(function, *args):
    offers = []
    call_hooked(lambda *offer: offers.append(offer), function, *args)
    return offers


def names_offered_during(function, *args):
    return [offered.__name__ for offered, _ in offers_during(function, *args)]


def leaf(x):
    return x + 1


def caller(x):
    return leaf(x) * 2


def replace_leaf(function, arguments):
    return (lambda: -arguments[0]) if function.__code__ is leaf.__code__ else None


def test_the_callback_gets_the_function_and_its_bound_parameters():
    outer = 10

    def function(a, /, b=2, *rest, key=3, **others):
        return lambda: a + key + outer

    ((offered, arguments),) = offers_during(lambda: function(1, 2, 5, extra=6))[1:]
    assert arguments == (1, 2, 3, (5,), {"extra": 6})
    assert offered.__code__ is function.__code__
    assert offered.__globals__ is globals()
    assert offered.__closure__[0] is function.__closure__[0]


def test_a_replacement_gives_the_frames_result():
    assert call_hooked(replace_leaf, caller, 3) == -6
    assert caller(3) == 8


def test_the_callback_and_the_replacement_are_not_hooked():
    def callback(function, arguments):
        seen.append(leaf(0))
        return lambda: function(*arguments)

    seen = []
    assert call_hooked(callback, caller, 3) == 8
    assert seen == [1]


def test_only_plain_functions_are_offered():
    def generator():
        yield leaf(1)

    async def coroutine():
        pass

    def function():
        class Body:
            exec("pass")

        list(generator())
        with pytest.raises(StopIteration):
            coroutine().send(None)

    names = names_offered_during(function)
    assert names[:2] == ["function", "leaf"]
    assert not {"generator", "coroutine", "Body", "<module>"} & set(names)


def test_skipped_code_is_not_offered_but_its_callees_are():
    def skipped():
        return leaf(1)

    skip_code(skipped.__code__)
    assert names_offered_during(skipped) == ["leaf"]


def test_callbacks_nest():
    def function():
        call_hooked(None, caller, 1)
        assert call_hooked(replace_leaf, leaf, 1) == -1
        leaf(1)

    assert names_offered_during(function) == ["function", "leaf"]


@pytest.mark.parametrize("callback", [lambda *_: 1 / 0, lambda *_: lambda: 1 / 0])
def test_an_error_leaves_the_hook_uninstalled(callback):
    with pytest.raises(ZeroDivisionError):
        call_hooked(callback, caller, 1)
    assert not is_installed()


def test_threads_have_callbacks_of_their_own():
    def other():
        results.extend([caller(1), call_hooked(lambda *_: None, caller, 1)])

    def function():
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return caller(1), is_installed()

    results = []
    assert call_hooked(replace_leaf, function) == (-2, True)
    assert results == [4, 4]
    assert not is_installed()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: call_hooked(None),
        lambda: call_hooked(1, leaf, 1),
        lambda: call_handling(KeyError, leaf, 1),
        lambda: skip_code(leaf),
        lambda: type_lookup(1, "real", None),
    ],
)
def test_wrong_arguments_name_the_signature(mistake):
    with pytest.raises(TypeError, match=r"expected \w+\("):
        mistake()


def test_type_lookup_neither_binds_nor_asks_the_metaclass():
    class Base:
        method = classmethod(leaf)

    class Child(Base):
        pass

    assert type_lookup(Child, "method", None) is vars(Base)["method"]
    assert type_lookup(Child, "mro", "missing") == "missing"


def test_call_handling_acts_as_an_except_clause():
    def reraise():
        raise

    outer, inner = KeyError(), OSError()
    with pytest.raises(ZeroDivisionError) as caught:
        call_handling(outer, lambda: 1 / 0)
    assert caught.value.__context__ is outer
    with pytest.raises(OSError):
        call_handling(outer, call_handling, inner, reraise)
    assert call_handling(outer, call_handling, None, sys.exc_info)[1] is outer
    assert sys.exc_info() == (None, None, None)


@pytest.mark.parametrize("calls", [3000, pytest.param(1_000_000, marks=pytest.mark.once)])
def test_calls_leak_nothing(calls):
    value, error = object(), KeyError()

    def function(way, argument, *rest, **others):
        return argument if way < 3 else lambda: (argument, value)

    def callback(_, arguments):
        return (None, list, dict.fromkeys)[arguments[0]]

    def run(count):
        for number in range(count):
            try:
                call_handling(error, call_hooked, callback, function, number % 3, value, value)
            except TypeError:
                assert number % 3 == 2

    def counts():
        gc.collect()
        watched = value, error, KeyError, function, function.__code__, function.__closure__[0]
        return [*map(sys.getrefcount, (*watched, callback))]

    run(30)
    before = counts()
    tracemalloc.start()
    try:
        run(calls)
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert counts() == before
    assert grown < 10_000


def descend(depth):
    return leaf(depth) and depth and descend(depth - 1) + 1


def test_frames_are_replaced_at_every_depth():
    # From 3.11 frames lie in chunks, and some of these are the first in theirs.
    def callback(function, arguments):
        return (lambda: 1) if function.__code__ is leaf.__code__ else None

    assert call_hooked(callback, descend, 800) == 800


def test_endless_recursion_raises():
    def endless():
        endless()

    def replace(function, arguments):
        return functools.partial(call_hooked, lambda *_: None, function, *arguments)

    for callback in (lambda *_: None, replace):
        with pytest.raises(RecursionError):
            call_hooked(callback, endless)
    assert not is_installed()


LOAD_HOOK = f"""
    import importlib.util, sys
    # By its path, which saves importing Paddle.
    path = {sys.modules[call_hooked.__module__].__file__!r}
    hook = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_hook", path))

    def leaf(x):
        return x + 1

    def caller(x):
        y = leaf(x)
        return y * 2

    def watch(function, arguments):
        offered.append(function.__name__)

    offered = []
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="every Python call takes C stack")
def test_a_raised_recursion_limit_cannot_overflow_the_c_stack(run_script):
    source = """
    import threading

    def descend(depth):
        return depth and descend(depth - 1) + 1

    def deep():
        try:
            print(hook.call_hooked(lambda *_: None, descend, 200_000))
        except RecursionError:
            print("RecursionError")

    def beside_a_hooked_thread():
        thread = threading.Thread(target=deep)
        thread.start()
        thread.join()

    sys.setrecursionlimit(1_000_000)
    threading.stack_size(1 << 21)
    deep()
    hook.call_hooked(watch, beside_a_hooked_thread)
    """
    done = run_script(LOAD_HOOK + source)
    assert done.stdout.split() == ["200000", "RecursionError"], done.stderr


def test_pdb_steps_through_hooked_frames(run_script):
    source = """
    import pdb
    pdb.Pdb(nosigint=True, readrc=False).runcall(lambda: hook.call_hooked(watch, caller, 20))
    print("offered", offered)
    """
    done = run_script(LOAD_HOOK + source, input="break leaf\ncontinue\np x * 100\ncontinue\n")
    assert "2000" in done.stdout, done.stdout + done.stderr
    assert "offered ['caller', 'leaf']" in done.stdout


def test_coverage_sees_hooked_frames(run_script):
    source = """
    import coverage
    measurement = coverage.Coverage(data_file=None, include=[__file__])
    measurement.start()
    hook.call_hooked(watch, caller, 1)
    measurement.stop()
    lines = measurement.get_data().lines(__file__)
    print(offered, leaf.__code__.co_firstlineno + 1 in lines)
    """
    done = run_script(LOAD_HOOK + source)
    assert done.stdout.strip() == "['caller', 'leaf'] True", done.stderr


def test_cprofile_counts_the_frames_that_ran():
    profile = cProfile.Profile()
    assert profile.runcall(call_hooked, replace_leaf, caller, 3) == -6
    counts = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    assert (counts["caller"], counts.get("leaf")) == (1, None)


def test_it_lives_beside_paddles_own_hook():
    from paddle.base.core import set_eval_frame

    def paddles_callback(frame, **_):
        seen_by_paddle.append(frame.f_code.co_name)
        return types.SimpleNamespace(code=None, disable_eval_frame=False)

    def with_paddles_hook(function, *args):
        previous = set_eval_frame(paddles_callback)
        try:
            return function(*args)
        finally:
            set_eval_frame(previous)

    seen_by_paddle = []
    assert with_paddles_hook(call_hooked, replace_leaf, caller, 3) == -6
    assert "caller" in seen_by_paddle
    # Paddle's hook does not chain, so ours is off from there until it is next asked for.
    assert call_hooked(replace_leaf, with_paddles_hook, caller, 3) == 8
    assert call_hooked(replace_leaf, caller, 3) == -6
    seen_by_paddle.clear()
    assert (caller(3), seen_by_paddle, is_installed()) == (8, [], False)
