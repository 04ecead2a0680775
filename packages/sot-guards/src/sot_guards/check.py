"""Compiles guards into one function that loads each source once."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Optional

from sot_guards.guards import Guard
from sot_guards.sources import Source, describe, is_literal

Run = Callable[[Sequence[Any]], Optional[tuple[Any, ...]]]
Compiler = Callable[[Sequence[Source], Sequence[Source]], Run]


class Check:
    """``run(arguments)`` gives the values of ``outputs`` if every guard holds, else ``None``.

    Guards are tried in order, so each may rely on those before it. A JIT with a faster way to
    evaluate sources passes ``compiler(conditions, outputs)``, which returns ``run``.
    """

    def __init__(
        self,
        guards: Iterable[Guard],
        outputs: Sequence[Source] = (),
        compiler: Compiler | None = None,
    ) -> None:
        self.guards = tuple({guard.condition: guard for guard in guards}.values())
        self.outputs = tuple(outputs)
        conditions = [guard.condition for guard in self.guards]
        self.run = compiler(conditions, outputs) if compiler else self._writer.function()

    @property
    def code(self) -> str:
        """The check as Python."""
        return self._writer.code

    @functools.cached_property
    def _writer(self) -> _Writer:
        return _Writer([guard.condition for guard in self.guards], self.outputs)

    @functools.cached_property
    def _pins(self) -> list[weakref.ref[Any]]:
        pending = [*(guard.condition for guard in self.guards), *self.outputs]
        seen, pins = set(), []
        while pending:
            for each in pending.pop().operands:
                if id(each) not in seen:
                    seen.add(id(each))
                    if type(each) is Source:
                        pending.append(each)
                    elif type(each) is weakref.ref:
                        pins.append(each)
        return pins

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


def _count_uses(roots: Iterable[Source]) -> collections.Counter[Source]:
    uses: collections.Counter[Source] = collections.Counter()
    pending = list(roots)
    while pending:
        source = pending.pop()
        uses[source] += 1
        if uses[source] == 1:
            # A template may mention an operand twice, as "{0} ... {0}".
            times = 1 + (source.template.count("{0}") > 1)
            pending += [operand for operand in source.operands if type(operand) is Source] * times
    return uses


class _Writer:
    def __init__(self, conditions: Sequence[Source], outputs: Sequence[Source]) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._names: dict[Source | int, str] = {}
        self._uses = _count_uses([*conditions, *outputs])
        for condition in conditions:
            self.lines.append(f"if not {self.expression(condition)}: return None")
        results = "".join([f"{self.expression(source)}, " for source in outputs])
        self.code = "\n    ".join(["def check(arguments):", *self.lines, f"return ({results})"])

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

    def function(self) -> Run:
        exec(compile(self.code, "<guards>", "exec"), self.namespace)
        check: Run = self.namespace.pop("check")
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
