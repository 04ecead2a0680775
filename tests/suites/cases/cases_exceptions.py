"""Raising, catching and cleaning up."""

import contextlib
import sys
import traceback
import warnings

import paddle


def vec():
    return paddle.to_tensor([1.0, -2.0, 3.0])


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


def case_try_except_else_finally_order(jit):
    """whole"""

    @jit
    def f(x, divisor, log):
        try:
            x = x + 1
            x = x * (6 // divisor)
        except ZeroDivisionError:
            log.append("except")
        else:
            log.append("else")
        finally:
            log.append("finally")
        return x

    log = []
    return [f(vec(), divisor, log) for divisor in (2, 3, 0, 6)], log


def case_finally_overrides_return_and_exception(jit):
    """whole"""

    @jit
    def f(x):
        for i in range(3):
            try:
                if i == 1:
                    raise ValueError(i)
                return x * 100
            finally:
                x = x + 1
                if i < 2:
                    continue

    return f(vec()), f(vec() * 2)


def case_cause_and_context_are_chained(jit):
    """may-stay-eager"""

    @jit
    def f(x, explicit):
        try:
            x = x + 1
            {}["missing"]
        except KeyError as error:
            if explicit:
                raise ValueError("outer", x) from error
            raise TypeError("outer", x)

    seen = []
    for explicit in (True, False, True):
        try:
            f(vec(), explicit)
        except Exception as error:
            seen.append(
                (error.args, error.__cause__, error.__context__, error.__suppress_context__)
            )
    return seen


def case_bare_raise_reraises_the_callers_exception(jit):
    """may-stay-eager"""

    @jit
    def f(x, log):
        log.append((x + 1, sys.exc_info()[0]))
        raise

    log = []
    for error in (KeyError("k"), OSError("o")):
        try:
            raise error
        except Exception:
            log.append(attempt(f, vec(), log))
    return log, attempt(f, vec(), log)


def case_effects_before_a_raise_happen_once(jit):
    @jit
    def f(x, log, fail):
        log.append(x * 2)
        x.add_(paddle.ones([3]))
        if fail:
            raise RuntimeError("stop")
        log.append("after")

    x, log = vec(), []
    return [attempt(f, x, log, fail) for fail in (True, False, True)], x, log


def case_shape_error_is_caught_inside(jit):
    @jit
    def f(a, b):
        a = a * 2
        try:
            return paddle.matmul(a, b)
        except ValueError:
            return a.sum()

    return [f(paddle.ones([2, 3]), paddle.ones([rows, 2])) for rows in (3, 4, 5, 3)]


def case_data_dependent_error_is_caught_inside(jit):
    @jit
    def f(x, index):
        y = x + 1
        try:
            y = y * 2
            y = paddle.gather(y, index)
        except Exception as error:
            return y, type(error).__name__
        return y, None

    return [f(vec(), paddle.to_tensor([i])) for i in (1, 7, 2)]


def case_failing_operator_splits_the_effects(jit):
    @jit
    def f(x, index, log):
        log.append("before")
        x[0] = x[0] + 1
        picked = paddle.gather(x, index)
        log.append("after")
        x[1] = x[1] + 1
        return picked

    x, log = vec(), []
    for i in (1, 7, 2):
        try:
            log.append(f(x, paddle.to_tensor([i]), log))
        except Exception as error:
            log.append(type(error).__name__)
    return x, log


def case_context_managers_unwind_in_order(jit):
    """whole"""

    class Scope:
        def __init__(self, log, swallow):
            self.log, self.swallow = log, swallow

        def __enter__(self):
            self.log.append(("enter", self.swallow))
            return 2

        def __exit__(self, kind, error, trace):
            self.log.append(("exit", self.swallow, kind, str(error)))
            return self.swallow

    @jit
    def f(x, log):
        with Scope(log, True) as a, Scope(log, False) as b:
            x = x * a + b
            raise KeyError("inner")
        return x

    log = []
    return f(vec(), log), f(vec(), log), log


def case_generator_context_manager_restores_state(jit):
    """whole"""
    settings = {"scale": 1}

    @contextlib.contextmanager
    def scaled(value):
        old, settings["scale"] = settings["scale"], value
        try:
            yield
        finally:
            settings["scale"] = old

    @jit
    def f(x):
        with contextlib.suppress(IndexError), scaled(5):
            x = x * settings["scale"]
            [].pop()
        return x + settings["scale"]

    return f(vec()), f(vec()), settings


def case_stop_iteration_inside_a_generator(jit):
    def leaky(x):
        yield x + 1
        next(iter(()))

    @jit
    def f(x):
        seen = []
        try:
            for item in leaky(x):
                seen.append(item)
        except RuntimeError as error:
            seen.append(str(error))
        return seen

    return f(vec()), f(vec())


def lines_in_this_file(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [(frame.name, frame.lineno) for frame in frames if frame.filename == __file__]


def case_traceback_line_of_a_failing_operator(jit):
    @jit
    def f(x, index):
        y = x * 2
        z = paddle.gather(y, index)
        return z + 1

    f(vec(), paddle.to_tensor([0]))
    try:
        f(vec(), paddle.to_tensor([7]))
    except Exception as error:
        return lines_in_this_file(error)


def case_warning_is_issued_on_every_call(jit):
    @jit
    def f(x):
        y = x + 1
        warnings.warn("careful", FutureWarning)
        return y * 2

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = f(vec()), f(vec())
    return results, [(str(w.message), w.lineno) for w in caught if w.category is FutureWarning]


def case_keyboard_interrupt_passes_through(jit):
    """may-stay-eager"""

    @jit
    def f(x, log):
        try:
            log.append(x + 1)
            raise KeyboardInterrupt
        except Exception:
            log.append("swallowed")
        finally:
            log.append("cleanup")

    log = []
    for _ in range(2):
        try:
            f(vec(), log)
        except KeyboardInterrupt:
            log.append("interrupted")
    return log
