"""Compiles guards for the evaluator in ``_checks.c``.

The commonest expressions have steps of their own. Any other becomes a call of a small function.
"""

from __future__ import annotations

import enum
import functools
import re
import sys
import weakref
from array import array
from collections.abc import Callable, Container, Sequence
from typing import Any

from sot_core.runtime._checks import Program
from sot_guards import Source, exists, identical


class Step(enum.IntEnum):
    """In the order of the enum in ``_checks.c``."""

    ARGUMENTS, ARGUMENT, ATTRIBUTE, ITEM, LENGTH, REFERENT, CALL = range(7)
    IS_TRUE, IS, IS_NOT, HAS_TYPE, EQUALS, LACKS, IDENTICAL = range(7, 14)


# For each condition, its tests and the operands that they take.
_TESTS: dict[str, list[tuple[int, int, int | None]]] = {
    "{} is {}": [(Step.IS, 0, 1)],
    "{} is not {}": [(Step.IS_NOT, 0, 1)],
    "{} is {} is not None": [(Step.IS, 0, 1), (Step.IS_NOT, 1, None)],
    "type({}) is {}": [(Step.HAS_TYPE, 0, 1)],
    "type({0}) is {1} and {0} == {2}": [(Step.EQUALS, 0, 2)],
    "not {1} in {0}": [(Step.LACKS, 0, 1)],
}
_LOADS = {"{}[{}]": Step.ITEM, "len({})": Step.LENGTH, "arguments": Step.ARGUMENTS}
_NEVER_FOUND = exists(Source("")).condition.operands[1]


def compile_check(
    conditions: Sequence[Source], outputs: Sequence[Source], implied: Container[Source] = ()
) -> Program:
    assembler = _Assembler()
    for condition in conditions:
        if condition not in implied:
            assembler.test(condition)
    results = array("i", map(assembler.operand, outputs))
    steps, operands = assembler.steps.tobytes(), (assembler.operands + results).tobytes()
    return Program(steps, operands, tuple(assembler.constants), assembler.loaded, len(results))


class _Assembler:
    def __init__(self) -> None:
        self.steps, self.operands = array("i"), array("i")
        self.constants: list[Any] = []
        self.loaded = 0
        self._known: dict[Source | int, int] = {}

    def test(self, condition: Source) -> None:
        operands = condition.operands
        if condition.template == "{1}({0}, {2})" and operands[1] is identical:
            value, function, expected = map(self.operand, operands)
            self.steps.extend((Step.IDENTICAL, value, expected, function))
        elif condition.template not in _TESTS:
            holds = self.operand(condition)
            self.steps.extend((Step.IS_TRUE, holds, holds, 0))
        elif operands[1] is _NEVER_FOUND:
            self.operand(operands[0])
        else:
            for kind, left, right in _TESTS[condition.template]:
                other = None if right is None else operands[right]
                self.steps.extend((kind, self.operand(operands[left]), self.operand(other), 0))

    def operand(self, item: Any) -> int:
        """The register or the constant that holds it, which is loaded at its first use."""
        key = item if type(item) is Source else id(item)
        index = self._known.get(key)
        if index is None:
            if type(item) is Source:
                index = self._load(item)
            else:
                index = ~len(self.constants)
                self.constants.append(item)
            self._known[key] = index
        return index

    def _load(self, source: Source) -> int:
        parts = [self.operand(part) for part in source.operands]
        if source.template == "{}":
            return parts[0]
        kind, detail = _parse(source.template, len(parts))
        if kind is Step.CALL and not detail and type(source.operands[0]) is weakref.ref:
            kind = Step.REFERENT
        if kind is Step.ARGUMENT:
            parts = [detail]
        elif kind is Step.ATTRIBUTE:
            parts.append(self.operand(detail))
        elif kind is Step.CALL:
            function = self.operand(detail) if detail else parts.pop(0)
            self.operands.extend(parts)
            parts = [function, len(self.operands) - len(parts), len(parts)]
        self.steps.extend((kind, *parts, 0, 0, 0)[:4])
        self.loaded += 1
        return self.loaded - 1


@functools.lru_cache(maxsize=4096)
def _parse(template: str, count: int) -> tuple[Any, Any]:
    """The step for an expression, with the index, name or function that it needs."""
    if template in _LOADS:
        return _LOADS[template], None
    if found := re.fullmatch(r"arguments\[(\d+)\]", template):
        return Step.ARGUMENT, int(found[1])
    if found := re.fullmatch(r"\{\}\.(\w+)", template):
        return Step.ATTRIBUTE, sys.intern(found[1])
    if re.fullmatch(r"\{\}\((\{\}(, \{\})*)?\)", template):
        return Step.CALL, None
    names = [f"o{index}" for index in range(count)]
    source = f"lambda {', '.join(names)}: {template.format(*names)}"
    function: Callable[..., Any] = eval(compile(source, "<guards>", "eval"), {})
    return Step.CALL, function
