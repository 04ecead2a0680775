"""Lowering accepts all the code there is, and keeps the stack consistent."""

import inspect
import sysconfig
import types
import warnings
from pathlib import Path

import pytest

from sot_core.bytecode import composites
from sot_core.bytecode.emitter import stack_effect
from sot_core.bytecode.instructions import Op
from sot_core.bytecode.layout import count_visible
from sot_core.bytecode.liveness import live_slots, successors
from sot_core.bytecode.lowering import lower

STDLIB = Path(sysconfig.get_path("stdlib"))
ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# `except*`, and the scopes of type parameters.
LEFT_TO_CPYTHON = {
    "CHECK_EG_MATCH",
    "PREP_RERAISE_STAR",
    "CALL_INTRINSIC_1",
    "CALL_INTRINSIC_2",
    "LOAD_FROM_DICT_OR_DEREF",
    "LOAD_FROM_DICT_OR_GLOBALS",
    "GET_AITER",
}


def functions_in(code):
    if code.co_flags & inspect.CO_OPTIMIZED:
        yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from functions_in(constant)


def check_stack_depths(program):
    depths, pending = {}, [(0, 0)]
    while pending:
        index, depth = pending.pop()
        if index in depths:
            assert depths[index] == depth, (program.code, index)
            continue
        depths[index] = depth
        instruction = program.instructions[index]
        if index in program.entries:
            assert count_visible(program.sites[index].layout) == depth, (program.code, index)
        if instruction.op is Op.UNSUPPORTED and not program.code.co_flags & ASYNC:
            assert instruction.argument in LEFT_TO_CPYTHON, program.code
        after = depth + stack_effect(instruction.op, instruction.argument)
        assert after >= 0, (program.code, index)
        pending += [(successor, after) for successor in successors(instruction, index)]
        if instruction.handler:
            assert instruction.handler.depth <= after, (program.code, index)
            pending.append((instruction.handler.target, instruction.handler.depth + 1))
    assert len(depths) == len(program.instructions)


def check_files(paths):
    count = 0
    for path in paths:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module = compile(path.read_bytes(), str(path), "exec")
        except (SyntaxError, ValueError):
            continue  # CPython's tests include files that are wrong on purpose.
        for code in functions_in(module):
            check_stack_depths(lower(code))
            count += 1
    return count


def test_a_sample_of_the_standard_library_lowers():
    names = ["contextlib.py", "dataclasses.py", "shutil.py", "asyncio/tasks.py", "traceback.py"]
    assert check_files(STDLIB / name for name in names) > 200


@pytest.mark.slow
def test_the_whole_standard_library_lowers():
    paths = (path for path in STDLIB.rglob("*.py") if "site-packages" not in path.parts)
    assert check_files(paths) > 10_000


def test_no_composite_needs_itself():
    def needs(function):
        for op, argument, *_ in lower(function.__code__).instructions:
            if op is Op.APPLY and argument[0] in functions:
                yield argument[0]
            elif op is Op.LOAD_GLOBAL and vars(composites).get(argument, 0) in functions:
                yield vars(composites)[argument]

    def visit(function, path):
        assert function not in path
        # What make_exception itself raises is an instance, for which it returns at once.
        for needed in set(needs(function)) - {composites.make_exception}:
            visit(needed, [*path, function])

    functions = [
        value
        for value in vars(composites).values()
        if inspect.isfunction(value) and value.__module__ == composites.__name__
    ]
    for function in functions:
        visit(function, [])


def live_at_call(function):
    program = lower(function.__code__)
    index = next(i for i, each in enumerate(program.instructions) if each.op is Op.CALL)
    return {program.slots[slot] for slot in live_slots(program)[index]}


def test_overwritten_and_unused_slots_are_dead():
    def function(used, unused, overwritten):
        print()
        overwritten = 1
        return used + overwritten

    assert live_at_call(function) == {"used"}


def test_handlers_and_later_rounds_keep_slots_alive():
    def function(items, earlier, rescue, dead):
        for _ in items:
            abs  # noqa: B018
            earlier += 1
            try:
                print()
            except ValueError:
                return rescue

    assert live_at_call(function) == {"earlier", "rescue"}


def test_locals_keeps_every_slot_alive():
    def function(a, b):
        print()
        return locals()

    assert live_at_call(function) == {"a", "b"}


def test_super_keeps_self_alive():
    class Child:
        def method(self, dead):
            print()
            return super().method

    assert live_at_call(Child.method) == {"self", "__class__"}
