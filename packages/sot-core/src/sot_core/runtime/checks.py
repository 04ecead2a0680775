"""Compiles guards for the evaluator in ``_checks.c``.

Each kind of source has a step of its own. A free expression becomes a call of a small function.
"""

from __future__ import annotations

import enum
import functools
import sys
from array import array
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from sot_core.backends.bridge._call import prefetch
from sot_core.runtime._checks import Evaluator
from sot_core.runtime._hook import type_lookup
from sot_core.signals import is_from_signal
from sot_guards import Guard, Kind, Source


class StepKind(enum.IntEnum):
    """In the order of the enum in ``_steps.h``."""

    ARGUMENT, ATTRIBUTE, ITEM, LENGTH, REFERENT, CLASS_ATTRIBUTE, CALL = range(7)
    IS_TRUE, IS, IS_NOT, IS_OBJECT, HAS_TYPE, EQUALS, LACKS, IDENTICAL, DISTINCT = range(7, 16)


# These take the source's operands as they come.
_LOADS = {Kind.ITEM: StepKind.ITEM, Kind.LENGTH: StepKind.LENGTH, Kind.REFERENT: StepKind.REFERENT}
# These compare the source's first operand with its last.
_TESTS = {
    Kind.IS: StepKind.IS,
    Kind.IS_NOT: StepKind.IS_NOT,
    Kind.IS_OBJECT: StepKind.IS_OBJECT,
    Kind.HAS_TYPE: StepKind.HAS_TYPE,
    Kind.EQUALS: StepKind.EQUALS,
    Kind.LACKS: StepKind.LACKS,
}


def compile_check(
    conditions: Sequence[Source], outputs: Sequence[Source], implied: Container[Source] = ()
) -> Evaluator:
    assembler = _Assembler()
    for condition in conditions:
        if condition not in implied:
            assembler.test(condition)
    results = list(map(assembler.operand, outputs))
    steps, operands = array("i", assembler.steps), array("i", assembler.operands + results)
    program = steps.tobytes(), operands.tobytes(), tuple(assembler.constants)
    return Evaluator(*program, assembler.loaded, len(results), prefetch)


def check_of(guards: Iterable[Guard], implied: Container[Source] = ()) -> Callable[..., Any]:
    return compile_check([guard.condition for guard in guards], (), implied)


def holds(check: Callable[..., Any], state: Sequence[Any]) -> bool:
    try:
        return check(state) is not None
    except Exception as error:
        if is_from_signal(error):
            raise
        return False


class _Assembler:
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.operands: list[int] = []
        self.constants: list[Any] = []
        self.loaded = 0
        self._by_address: dict[int, int] = {}
        self._by_expression: dict[Source, int] = {}

    def test(self, condition: Source) -> None:
        kind, operands = condition.kind, condition.operands
        if kind in _TESTS:
            left, right = self.operand(operands[0]), self.operand(operands[-1])
            self.steps += _TESTS[kind], left, right, 0, 0
        elif kind is Kind.EXISTS:
            self.operand(operands[0])
        elif kind is Kind.IDENTICAL:
            value, function, expected = map(self.operand, operands)
            self.steps += StepKind.IDENTICAL, value, expected, function, 0
        elif kind is Kind.DISTINCT:
            objects = list(map(self.operand, operands))
            self.steps += StepKind.DISTINCT, objects[0], len(self.operands), len(objects), 0
            self.operands += objects
        else:
            holds = self.operand(condition)
            self.steps += StepKind.IS_TRUE, holds, holds, 0, 0

    def operand(self, item: Any) -> int:
        """The register or the constant that holds it, which is loaded at its first use."""
        index = self._by_address.get(id(item))
        if index is None:
            if type(item) is not Source:
                index = ~len(self.constants)
                self.constants.append(item)
            elif (index := self._by_expression.get(item)) is None:
                index = self._by_expression[item] = self._load(item)
            self._by_address[id(item)] = index
        return index

    def _load(self, source: Source) -> int:
        kind, parts = source.kind, list(map(self.operand, source.operands))
        if kind in _LOADS:
            step = _LOADS[kind], parts[0], parts[-1], 0
        elif kind is Kind.OBJECT:
            return parts[0]
        elif kind is Kind.ARGUMENT:
            step = StepKind.ARGUMENT, source.detail, 0, 0
        elif kind is Kind.ATTRIBUTE:
            step = StepKind.ATTRIBUTE, parts[0], self.operand(sys.intern(source.detail)), 0
        elif kind is Kind.CALL and source.operands[0] is type_lookup:
            step = StepKind.CLASS_ATTRIBUTE, parts[1], parts[2], parts[3]
        else:
            if kind is not Kind.CALL:
                parts.insert(0, self.operand(_function(source.template, len(parts))))
            step = StepKind.CALL, parts[0], len(self.operands), len(parts) - 1
            self.operands += parts[1:]
        self.steps += *step, self.loaded
        self.loaded += 1
        return self.loaded - 1


def value_of(source: Source, arguments: Sequence[Any], known: dict[int, Any]) -> Any:
    """For a source that is needed once. ``known`` has the values so far, by address."""
    if (key := id(source)) in known:
        return known[key]
    if source.kind is Kind.ARGUMENT:
        return arguments[source.detail]
    operands = [value_of(x, arguments, known) if type(x) is Source else x for x in source.operands]
    if source.kind is Kind.ATTRIBUTE:
        value = known[key] = getattr(operands[0], source.detail)
    else:
        value = known[key] = _function(source.template, len(operands))(*operands)
    return value


@functools.lru_cache(maxsize=4096)
def _function(template: str, count: int) -> Callable[..., Any]:
    names = [f"o{index}" for index in range(count)]
    source = f"lambda {', '.join(names)}: {template.format(*names)}"
    function: Callable[..., Any] = eval(compile(source, "<guards>", "eval"), {})
    return function
