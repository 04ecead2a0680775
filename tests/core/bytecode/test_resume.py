"""CPython finishes a frame from any lowered instruction, just as if it had run all of it."""

import builtins
import contextlib
import inspect
import itertools
import sys
import textwrap
import traceback
import types
import weakref

import pytest

from sot_core.bytecode.instructions import UNBOUND, Op
from sot_core.bytecode.liveness import live_slots
from sot_core.bytecode.lowering import lower
from sot_core.bytecode.resume import resume
from sot_core.runtime._hook import call_handling, call_hooked


class Machine:
    """Runs the lowered instruction set on real values."""

    def __init__(self, function, *args, program=None):
        self.program, self.namespace = program or lower(function.__code__), function.__globals__
        closure = function.__closure__ or ()
        rest = len(self.program.slots) - len(args) - len(closure)
        self.slots = [*args, *[UNBOUND] * rest, *closure]
        self.index, self.stack, self.handled, self.error = 0, [], None, None

    def run(self, steps):
        """Whether all those steps could be taken before the frame ended."""
        for _ in range(steps):
            if self.error is not None:
                handler = self.program.instructions[self.index - 1].handler
                if not handler:
                    return False
                self.stack[handler.depth :] = [self.error]
                self.index, self.error = handler.target, None
                continue
            op, argument, *_ = self.program.instructions[self.index]
            if op in (Op.RETURN, Op.UNSUPPORTED):
                return False
            self.index += 1
            try:
                call_handling(self.handled, self.execute, op, argument)
            except BaseException as error:
                self.error = error
        return True

    def run_to_call(self):
        while self.program.instructions[self.index].op is not Op.CALL:
            assert self.run(1)
        return self

    def forget_dead_slots(self):
        live = live_slots(self.program)[self.index - (self.error is not None)]
        self.slots = [value if i in live else UNBOUND for i, value in enumerate(self.slots)]

    def resume(self):
        state = self.index, self.slots, self.stack, self.handled, self.error
        return resume(self.program, self.namespace, *state)

    def pop(self, count):
        return [self.stack.pop() for _ in range(count)][::-1]

    def execute(self, op, argument):
        stack, slots = self.stack, self.slots
        if op is Op.CONST:
            stack.append(argument)
        elif op is Op.GLOBALS:
            stack.append(self.namespace)
        elif op is Op.LOAD_LOCAL and slots[argument] is UNBOUND:
            raise UnboundLocalError
        elif op in (Op.LOAD_LOCAL, Op.LOAD_SLOT):
            stack.append(slots[argument])
        elif op is Op.STORE_LOCAL:
            slots[argument] = stack.pop()
        elif op is Op.MAKE_CELL:
            slots[argument] = types.CellType(*[slots[argument]] * (slots[argument] is not UNBOUND))
        elif op is Op.LOAD_CELL:
            if slots[argument] == types.CellType():
                raise UnboundLocalError
            stack.append(slots[argument].cell_contents)
        elif op is Op.STORE_CELL:
            slots[argument].cell_contents = stack.pop()
            if slots[argument].cell_contents is UNBOUND:
                del slots[argument].cell_contents
        elif op is Op.LOAD_GLOBAL:
            stack.append({**vars(builtins), **self.namespace}[argument])
        elif op is Op.SHUFFLE:
            popped = self.pop(argument[0])
            stack += [popped[pick] for pick in argument[1]]
        elif op is Op.SPREAD:
            stack += reversed(stack.pop())
        elif op is Op.APPLY:
            stack.append(argument[0](*self.pop(argument[1]), *argument[2]))
        elif op is Op.CALL:
            kwargs = dict(zip(argument[1], self.pop(len(argument[1]))))
            function, *args = self.pop(argument[0] - len(kwargs) + 1)
            stack.append(function(*args, **kwargs))
        elif op is Op.JUMP:
            self.index = argument
        elif op is Op.BRANCH:
            if (stack.pop() is argument[0]) == argument[1]:
                self.index = argument[2]
        elif op is Op.RAISE:
            raise stack.pop()
        elif op is Op.RERAISE:
            self.error = stack.pop()
        elif op is Op.LOAD_HANDLED:
            stack.append(self.handled)
        else:
            assert op is Op.STORE_HANDLED
            self.handled = stack.pop()


class Manager:
    def __init__(self, log, swallows=False):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, cls, error, trace):
        self.log.append(("exit", cls, describe(error), describe(sys.exc_info()[1])))
        return self.swallows


def describe(error):
    return error and (repr(error), describe(error.__context__), describe(error.__cause__))


def gather(*args, **kwargs):
    return args, kwargs


def expressions(log):
    a, (b, *c), d = 1, "xyz", {"k": 2, **{"m": 3}}
    d["k"] += a
    c[0:1] = [*c, b][1:]
    log.append(f"{a!r:>{a + 2}} {b}" if 0 < a < 2 and b not in c else None)
    del d["m"]
    return gather(a, *c, key=b.upper().lower(), **d), gather(-a, key={a, 2}), a or b, not c


def loops(log):
    for i in range(3):
        for j in "ab":
            if i == 1:
                break
            log.append((i, j))
        else:
            continue
        while i < 3:
            i += 1
    return [x * i for x in range(2)], {y: [z for z in (y, i)] for y in "a"}, i  # noqa: C416


def closures(log):
    count = 0

    def bump(step: int = 1, *, times=2) -> int:
        nonlocal count
        count += step * times
        log.append(count)

    bump()
    late = [lambda: n for n in range(2)]  # noqa: B023
    bump(3)
    total = count
    del count
    try:
        count  # noqa: B018
    except NameError:
        log.append("gone")
    return total, [each() for each in late], bump.__qualname__, bump.__annotations__


def nested_handlers(log):
    for divisor in (0, 1):
        try:
            try:
                log.append(1 / divisor)
            except (KeyError, ZeroDivisionError) as error:
                try:
                    raise ValueError("inner") from error
                except TypeError:
                    log.append("never")
                except ValueError:
                    log.append(describe(sys.exc_info()[1]))
                log.append(describe(sys.exc_info()[1]))
                raise
            finally:
                log.append(describe(sys.exc_info()[1]))
        except ArithmeticError:
            continue
    return describe(sys.exc_info()[1])


def managers(log):
    with Manager(log, swallows=True), Manager(log) as inner:
        inner.log.append("body")
        raise KeyError("swallowed")
    for _ in range(2):
        with Manager(log):
            try:
                [][0]
            except IndexError:
                return gather(log.pop())


def return_in_finally(log):
    for _ in range(2):
        try:
            raise KeyError(1)
        finally:
            return len(log), describe(sys.exc_info()[1])  # noqa: B012


def escaping_error(log):
    with Manager(log):
        try:
            assert not log, "first"
        except AssertionError:
            _, _ = log
        finally:
            log.append("finally")


def failing_comprehension(log):
    x = "outer"
    try:
        [1 / x + y for x in (1, 0) for y in (1,)]
    except ZeroDivisionError:
        log.append(x)
    return x


def names(log):
    global scratch
    from os import path

    scratch = path.sep
    log.append(scratch)
    del scratch, path

    class Local:
        size = len(log)

    return Local.size


def define(source):
    namespace = dict(globals())
    exec(compile(textwrap.dedent(source), "<program>", "exec"), namespace)
    return namespace["program"]


PROGRAMS = [expressions, loops, closures, nested_handlers, managers, return_in_finally]
PROGRAMS += [escaping_error, failing_comprehension, names]
if sys.version_info >= (3, 10):
    MATCHING = """
    def program(log):
        for subject in [1, 2], {"a": 1, "b": 2}, Manager(0), 5:
            match subject:
                case [first, *rest]: log.append((first, rest))
                case {"a": a, **rest}: log.append((a, rest))
                case Manager(log=0) | int(5): log.append("class")
    """
    PROGRAMS.append(define(MATCHING))
if sys.version_info >= (3, 11):
    GROUPS = """
    def program(log):
        try:
            raise ExceptionGroup("both", [KeyError(1), ValueError(2)])
        except* KeyError as group:
            log.append(repr(group))
    """
    PROGRAMS.append(define(GROUPS))


def outcome(run):
    try:
        result = run()
    except Exception as error:
        result = describe(error)
    return result, describe(sys.exc_info()[1])


def check_every_index(function, stride=1):
    expected_log = []
    expected = outcome(lambda: function(expected_log))
    program = lower(function.__code__)
    for steps in itertools.count(0, stride):
        log = []
        machine = Machine(function, log, program=program)
        if not machine.run(steps):
            assert steps > 5
            return
        if steps % 2:
            machine.forget_dead_slots()
        assert (outcome(machine.resume), log) == (expected, expected_log), steps
        assert machine.slots == machine.stack == []


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_frame_resumes_at_every_instruction(function):
    check_every_index(function)


@pytest.mark.parametrize("function", [nested_handlers, return_in_finally])
def test_the_callers_exception_survives(function):
    try:
        raise OSError("the caller's")
    except OSError:
        check_every_index(function)


def test_wide_jumps_and_many_locals():
    assignments = "".join(
        f"            v{i} = i + {i}\n" + "\n" * (i == 9) * 300 for i in range(270)
    )
    source = (
        "def program(log):\n    for i in range(2):\n        try:\n"
        f"{assignments}            1 / i\n        except ZeroDivisionError as error:\n"
        "            log.append(v269)\n    return v0 + v269, sys._getframe().f_lineno\n"
    )
    function = define(source.replace("sys._getframe().f_lineno", "i"))
    check_every_index(function, stride=271)
    function = define(source)
    machine = Machine(function, [])
    machine.run(1500)
    assert machine.resume() == function([])


def test_the_frame_looks_like_the_users():
    def function(a, *rest, key, **others):
        b = lambda: a  # noqa: E731
        frame = sys._getframe()
        where = frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno
        return sorted(locals()), locals()["a"], where, inspect.getargvalues(frame)[:3], b()

    assert Machine(function, 1, 2, (), {}).run_to_call().resume() == function(1, key=2)


def test_super_finds_its_instance():
    class Child(dict):
        def plain(self):
            print(end="")
            return super().__len__()

        def captured(self):
            print(end="")
            return super().__len__(), (lambda: self)()

    for method in (Child.plain, Child.captured):
        assert Machine(method, Child(a=1)).run_to_call().resume() == method(Child(a=1))


def test_tracebacks_show_the_users_line_from_every_instruction():
    def function(items):
        gather(*items)
        raise KeyError(*items)

    def last_entry(run):
        with pytest.raises(KeyError) as caught:
            run()
        return traceback.extract_tb(caught.tb)[-1][:3]

    for steps in itertools.count():
        machine = Machine(function, [1])
        machine.run(steps)
        if machine.error:
            break
        assert last_entry(machine.resume) == last_entry(lambda: function([1]))


def test_a_given_error_keeps_its_context_and_traceback():
    def function():
        try:
            print()
        except KeyError as error:
            return error.__context__, error.__traceback__

    machine = Machine(function).run_to_call()
    machine.index, machine.error = machine.index + 1, KeyError()
    assert call_handling(OSError(), machine.resume) == (None, None)


def test_the_frame_holds_the_only_references():
    def function(value, watcher):
        gather(value, print(end=""))
        del value
        return watcher()

    value = Manager([])
    machine = Machine(function, value, weakref.ref(value)).run_to_call()
    del value
    assert machine.resume() is None


def test_only_the_frames_callees_are_offered_to_the_hook():
    def function(items):
        a, b = items
        return gather(a, *[b])

    for steps in itertools.count():
        offered = []
        machine = Machine(function, [1, 2])
        if not machine.run(steps):
            break
        call_hooked(lambda function, _: offered.append(function.__name__), machine.resume)  # noqa: B023
        assert offered in (["resume"], ["resume", "gather"])
        assert "gather" in offered or machine.program.instructions[machine.index].op is Op.RETURN


def test_a_tracer_sees_the_remaining_lines():
    def function():
        with contextlib.nullcontext():
            a = 1
        return a

    def trace(frame, event, _):
        if frame.f_code.co_name == "function" and event == "line":
            lines.append((frame.f_lineno - function.__code__.co_firstlineno, dict(frame.f_locals)))
        return trace

    lines, previous = [], sys.gettrace()
    machine = Machine(function).run_to_call()
    sys.settrace(trace)
    try:
        assert machine.resume() == 1
    finally:
        sys.settrace(previous)
    assert (2, {}) in lines
    assert lines[-1] == (3, {"a": 1})
