"""Compiles guards into one function that loads each source once."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sot_guards.guards import Guard
from sot_guards.sources import Source, describe, is_literal


class Check:
    """``run(arguments)`` gives the values of ``outputs`` if every guard holds, else ``None``.

    Guards are tried in order, so each may rely on those before it.
    """

    def __init__(self, guards: Iterable[Guard], outputs: Sequence[Source] = ()) -> None:
        self.guards = tuple({guard.condition: guard for guard in guards}.values())
        writer = _Writer([*(guard.condition for guard in self.guards), *outputs])
        for guard in self.guards:
            condition = writer.expression(guard.condition)
            writer.lines.append(f"if not {condition}: return None")
        self.run = writer.function(outputs)
        self.code = writer.code
        """The generated Python."""
        self._pins = [item for item in writer.namespace.values() if type(item) is weakref.ref]

    @property
    def is_dead(self) -> bool:
        """Whether an object that it pinned is gone, so that it can never pass again."""
        return any(pin() is None for pin in self._pins)

    def explain(self, arguments: Sequence[Any]) -> tuple[Guard, str] | None:
        """The first guard that fails, and what was found instead."""
        known: dict[Source, Any] = {}
        for guard in self.guards:
            try:
                if not _evaluate(guard.condition, arguments, known):
                    return guard, f"found {describe(_evaluate(guard.subject, arguments, known))}"
            except Exception as error:
                return guard, f"raised {type(error).__name__}: {describe(error.args)}"
        return None


class _Writer:
    def __init__(self, roots: Iterable[Source]) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._names: dict[Source | int, str] = {}
        self._uses: collections.Counter[Source] = collections.Counter()
        pending = list(roots)
        while pending:
            source = pending.pop()
            self._uses[source] += 1
            if self._uses[source] == 1:
                for operand in source.operands:
                    if type(operand) is Source:
                        # A template may mention an operand twice, as "{0} ... {0}".
                        pending += [operand] * (1 + (source.template.count("{0}") > 1))

    def expression(self, operand: Any) -> str:
        if type(operand) is not Source:
            if is_literal(operand):
                return f"({operand!r})"
            name = self._names.setdefault(id(operand), f"c{len(self._names)}")
            self.namespace[name] = operand
            return name
        if operand in self._names:
            return self._names[operand]
        text = f"({operand.template.format(*map(self.expression, operand.operands))})"
        if self._uses[operand] == 1 or operand.template == "{}":
            return text
        name = self._names[operand] = f"v{len(self._names)}"
        self.lines.append(f"{name} = {text}")
        return name

    def function(self, outputs: Sequence[Source]) -> Callable[[Sequence[Any]], Any]:
        results = "".join([f"{self.expression(source)}, " for source in outputs])
        self.code = "\n    ".join(["def check(arguments):", *self.lines, f"return ({results})"])
        exec(compile(self.code, "<guards>", "exec"), self.namespace)
        check: Callable[[Sequence[Any]], Any] = self.namespace.pop("check")
        return check


def _evaluate(source: Source, arguments: Sequence[Any], known: dict[Source, Any]) -> Any:
    if source not in known:
        scope = {
            f"o{index}": _evaluate(operand, arguments, known)
            if type(operand) is Source
            else operand
            for index, operand in enumerate(source.operands)
        }
        known[source] = eval(
            _compiled(source.template, len(scope)), {"arguments": arguments}, scope
        )
    return known[source]


@functools.lru_cache(maxsize=1024)
def _compiled(template: str, count: int) -> types.CodeType:
    return compile(template.format(*(f"o{index}" for index in range(count))), "<guards>", "eval")
