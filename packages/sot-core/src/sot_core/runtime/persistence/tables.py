"""A translation as a table in JSON, whose rows each make one object from those of earlier rows.

A row is a number or a text that stands for itself, or else the name of a form (see ``schema.py``)
with its operands' row numbers. An object that counts by identity is not made but found: by its
path, or where the guard that pins it looks. Either way, it must have the fingerprint that it had.
"""

from __future__ import annotations

import json
import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sot_compiler.ir import Node, topological
from sot_compiler.ir.symbols import Expr, Symbol, evaluate, symbols_in
from sot_core.runtime.checks import value_of
from sot_core.runtime.persistence import sealing
from sot_core.runtime.persistence.identities import Misfit, Unkeepable, fingerprint, follow, path_of
from sot_core.runtime.persistence.schema import FORMS, form_of
from sot_core.signals import is_from_signal
from sot_core.tracer.purity import SIZE
from sot_guards import Guard, Kind, Source

_ROWS_IN_A_SECTION = 2000
"""Sections are parsed one by one, so a table whose first guards fail costs next to nothing."""
_MUTABLE = (list, set, dict, np.ndarray, SIZE)


class TableWriter:
    """``given`` are objects that the reader will have too, in the same order.

    ``numbers`` has the sources of the symbols that are no sizes, whose values are not written.
    """

    def __init__(self, given: Sequence[Any], numbers: Mapping[str, Source]) -> None:
        self._numbers = numbers
        self._sections: list[tuple[bytes, bytes]] = []
        self._rows: list[Any] = []
        self._objects = {id(each): (number, each) for number, each in enumerate(given)}
        """By address. Holding each object keeps its address from being used again."""
        self._count = len(given)
        self._equal: dict[Any, int] = {}
        self._heads: dict[tuple[Any, ...], int] = {}
        self._nodes: set[Node] = set()
        self._parts: dict[int, tuple[Any, int]] = {}
        self._compared: set[int] = set()
        for each in given:
            self._note_parts(each)

    def add(self, item: Any) -> int:
        """Gives its row's number. Raises ``Unkeepable``."""
        if known := self._objects.get(id(item)):
            return known[0]
        number = self._write(item)
        self._objects[id(item)] = number, item
        return number

    def to_bytes(self) -> bytes:
        self._end_section()
        return sealing.seal(self._sections)

    def _write(self, item: Any) -> int:
        kind = type(item)
        if kind is Source:
            if item.kind is Kind.OBJECT and type(item.operands[0]) in _MUTABLE:
                self._find(item.operands[0])  # Guards would read a copy, which never changes.
            head = item.template, item.shown, item.kind, item.detail
            if (row := self._heads.get(head)) is None:
                row = self._heads[head] = self._shared("tuple", *head)
            operands = map(self.add, item.operands)
            return self._shared_row(("source", row, self.add(item.label), *operands))
        if item is None or kind in (str, int, bool):
            return self._shared_row((kind, item), item)
        if kind is float and math.isfinite(item):
            return self._shared_row((kind, repr(item)), item)
        if kind is tuple:
            return self._shared("tuple", *item)
        if kind is Guard:
            self._seal_before(item)
            self._find_pinned(item)
            return self._shared("guard", *item)
        if kind is Symbol and item.name in self._numbers:
            return self._shared("number", item.name, item.minimum, self._numbers[item.name])
        if kind is Expr and any(each.name in self._numbers for each in symbols_in(item)):
            return self._shared("formula", item.op, item.args)
        if kind is Node:
            if not self._nodes.issuperset(item.inputs):  # Recursion would go too deep.
                for node in topological([item], self._nodes)[:-1]:
                    self.add(node)
            self._nodes.add(item)
        if (kind in _MUTABLE and path_of(item)) or not (form := form_of(item)):
            return self._find(item)
        return self._row([form, *map(self.add, FORMS[form].parts(item))])

    def _seal_before(self, guard: Guard) -> None:
        value = sealing.compared_by(guard)
        if value is not None and (subject := self.add(guard.subject)) not in self._compared:
            self._compared.add(subject)
            self._rows.append(["key", subject])
            self._count += 1
            self._end_section(value)

    def _end_section(self, value: bytes = b"") -> None:
        self._sections.append((json.dumps(self._rows, separators=(",", ":")).encode(), value))
        self._rows = []

    def _find_pinned(self, guard: Guard) -> None:
        if guard.condition.kind in (Kind.IS_OBJECT, Kind.HAS_TYPE):
            pin = guard.condition.operands[1]
            target = pin.operands[0]() if pin.kind is Kind.REFERENT else pin.operands[0]
            if target is not None and not form_of(target):
                self._find(target, guard.subject)

    def _find(self, target: Any, source: Source | None = None) -> int:
        if known := self._objects.get(id(target)):
            return known[0]
        if path := path_of(target):
            way: list[Any] = ["path", *path]
        elif id(target) in self._parts:
            way = ["part", *self._parts[id(target)]]
        elif source:
            way = ["subject", source]
        else:
            raise Unkeepable(f"no path leads to a {type(target).__name__}")
        operands = fingerprint(target, has_path=bool(path)), *way[1:]
        number = self._row([way[0], *map(self.add, operands)])
        self._objects[id(target)] = number, target
        self._note_parts(target)
        return number

    def _note_parts(self, whole: Any) -> None:
        self._parts.update((id(part), (whole, at)) for at, part in enumerate(_parts_of(whole)))

    def _shared(self, maker: str, *operands: Any) -> int:
        return self._shared_row((maker, *map(self.add, operands)))

    def _shared_row(self, key: Any, *row: Any) -> int:
        if (number := self._equal.get(key)) is None:
            number = self._equal[key] = self._row(row[0] if row else key)
        return number

    def _row(self, row: Any) -> int:
        if len(self._rows) >= _ROWS_IN_A_SECTION:
            self._end_section()
        self._rows.append(row)
        self._count += 1
        return self._count - 1


def _parts_of(whole: Any) -> Sequence[Any]:
    if type(whole) is types.CodeType:
        return [each for each in whole.co_consts if type(each) in (types.CodeType, frozenset)]
    return type(whole), *(whole.__mro__[1:] if issubclass(type(whole), type) else ())


def _source(head: tuple[Any, ...], label: str, *operands: Any) -> Source:
    template, shown, kind, detail = head
    return Source(template, *operands, label=label, shown=shown, kind=kind, detail=detail)


def _formula(op: str, args: tuple[Any, ...]) -> Expr:
    expr = Expr(op, args, None)
    expr.hint = evaluate(expr, {each.name: each.hint for each in symbols_in(expr)})
    return expr


class TableReader:
    """Guards are tried on ``state`` as they come, since each look-up may rely on those before."""

    def __init__(self, given: Sequence[Any], state: Sequence[Any]) -> None:
        self._given, self._state = given, state
        self._values: dict[int, Any] = {}
        self._found = {id(each) for each in given}
        self._key = b""

    def read(self, table: bytes) -> Any:
        """The object of the last row. Raises ``Misfit``."""
        objects = [*self._given]
        makers = {name: form.make for name, form in FORMS.items()}
        makers.update(source=_source, formula=_formula, number=self._number, key=self._note_key)
        makers.update(guard=self._guard, path=self._at_path, part=self._part, subject=self._subject)
        operand, sections = objects.__getitem__, sealing.Unsealer(table)
        while not sections.is_finished:
            self._key = b""
            for row in json.loads(sections.next_section()):
                if type(row) is list:
                    objects.append(makers[row[0]](*map(operand, row[1:])))
                else:
                    # Guards look names up in dicts, which is quickest for the very same string.
                    objects.append(sys.intern(row) if type(row) is str else row)
            sections.supply(self._key)
        return objects[-1]

    def _value(self, source: Source) -> Any:
        try:
            return value_of(source, self._state, self._values)
        except Exception as error:
            if is_from_signal(error):
                raise
            raise Misfit from None

    def _note_key(self, subject: Source) -> None:
        self._key = sealing.spelling(self._value(subject)) or b""

    def _number(self, name: str, minimum: float, source: Source) -> Symbol:
        return Symbol(name, self._value(source), minimum)

    def _guard(self, condition: Source, subject: Source) -> Guard:
        if not self._value(condition):
            raise Misfit
        return Guard(condition, subject)

    def _at_path(self, expected: str, *path: str) -> Any:
        try:
            target = follow(*path)
        except (AttributeError, KeyError, TypeError):
            raise Misfit from None
        return self._recognised(target, expected, has_path=True)

    def _part(self, expected: str, whole: Any, index: int) -> Any:
        return self._recognised(_parts_of(whole)[index], expected)

    def _subject(self, expected: str, source: Source) -> Any:
        return self._recognised(self._value(source), expected)

    def _recognised(self, target: Any, expected: str, *, has_path: bool = False) -> Any:
        try:
            found = fingerprint(target, has_path=has_path)
        except Unkeepable:
            raise Misfit from None
        # The trace may have relied on two objects being different.
        if id(target) in self._found or found != expected:
            raise Misfit
        self._found.add(id(target))
        return target
