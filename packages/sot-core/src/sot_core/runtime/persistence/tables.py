"""A translation as a table in JSON, whose rows each make one object from those of earlier rows.

A row is a number or a text that stands for itself, or else the name of a maker with its operands'
row numbers. An object that counts by identity is not made but found: by its path, or where the
guard that pins it looks. Either way, it must have the fingerprint that it had.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import struct
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sot_compiler.ir import Node, topological
from sot_compiler.ir.symbols import Expr, Symbol
from sot_core.backends.bridge import _call, probe, tensors
from sot_core.bytecode.instructions import Program
from sot_core.runtime.checks import compile_check
from sot_core.runtime.continuations import Context, Continuation
from sot_core.runtime.persistence.identities import (
    OWN_PACKAGES,
    Unkeepable,
    fingerprint,
    follow,
    path_of,
)
from sot_core.tracer.devices import place_called, place_name
from sot_core.tracer.folding import SIZE
from sot_core.tracer.frames import program_of
from sot_core.tracer.values import DTYPES, PLACES
from sot_guards import Guard, Kind, Source

_ROWS_IN_A_LINE = 2000
"""Lines are parsed one by one, so a table whose first guards fail costs next to nothing."""
_COLLECTIONS = (tuple, list, set, frozenset, SIZE)
_MUTABLE = (list, set, dict, np.ndarray, SIZE)


class Misfit(Exception):
    """A table was written for other arguments, or for other code."""


class TableWriter:
    """``given`` are objects that the reader will have too, in the same order."""

    def __init__(self, given: Sequence[Any]) -> None:
        self._rows: list[Any] = []
        self._objects = {id(each): (number, each) for number, each in enumerate(given)}
        """By address. Holding each object keeps its address from being used again."""
        self._first = len(given)
        self._equal: dict[Any, int] = {}
        self._nodes: set[Node] = set()
        self._parts: dict[int, tuple[Any, int]] = {}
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
        starts = range(0, len(self._rows), _ROWS_IN_A_LINE)
        parts = (self._rows[start : start + _ROWS_IN_A_LINE] for start in starts)
        return "\n".join(json.dumps(part, separators=(",", ":")) for part in parts).encode()

    def _write(self, item: Any) -> int:
        kind = type(item)
        if kind is Source:
            if item.kind is Kind.OBJECT and type(item.operands[0]) in _MUTABLE:
                self._find(item.operands[0])  # Guards would read a copy, which never changes.
            head = self._shared("tuple", item.template, item.shown, item.kind, item.detail)
            return self._shared_row(("source", head, *map(self.add, (item.label, *item.operands))))
        if item is None or kind in (str, int, bool):
            return self._shared_row((kind, item), item)
        if kind is float and math.isfinite(item):
            return self._shared_row((kind, repr(item)), item)
        if kind is tuple:
            return self._shared("tuple", *item)
        if kind is Guard:
            self._find_pinned(item)
        elif kind is Node:
            for node in topological([item], self._nodes)[:-1]:  # Recursion would go too deep.
                self.add(node)
            self._nodes.add(item)
        if (kind in _MUTABLE and path_of(item)) or not (recipe := _recipe(item)):
            return self._find(item)
        maker, *operands = recipe
        return self._row([maker, *map(self.add, operands)])

    def _find_pinned(self, guard: Guard) -> None:
        if guard.condition.kind in (Kind.IS_OBJECT, Kind.HAS_TYPE):
            pin = guard.condition.operands[1]
            target = pin.operands[0]() if pin.kind is Kind.REFERENT else pin.operands[0]
            if target is not None and not _recipe(target):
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
        if key not in self._equal:
            self._equal[key] = self._row(row[0] if row else key)
        return self._equal[key]

    def _row(self, row: Any) -> int:
        self._rows.append(row)
        return self._first + len(self._rows) - 1


def _parts_of(whole: Any) -> Sequence[Any]:
    if type(whole) is types.CodeType:
        return [each for each in whole.co_consts if type(each) is types.CodeType]
    return type(whole), *(whole.__mro__[1:] if issubclass(type(whole), type) else ())


def _recipe(item: Any) -> tuple[Any, ...] | None:
    """A maker's name and its operands, if an equal object will do as well as this one."""
    kind = type(item)
    if kind in _RECIPES:
        return _RECIPES[kind](item)
    if issubclass(kind, np.generic) and kind.__module__ == "numpy":
        return "scalar", np.asarray(item)
    if issubclass(kind, np.dtype) and item == np.dtype(item.str) and not item.hasobject:
        return "dtype", item.str
    if _is_own(kind):
        if issubclass(kind, enum.Enum):
            return "member", kind, item.name
        if issubclass(kind, tuple):
            return "record", kind, *item
        if issubclass(kind, Continuation):
            return "continuation", item.context, item.places, item.arrival
        if dataclasses.is_dataclass(kind):
            return "record", kind, *(getattr(item, each.name) for each in dataclasses.fields(kind))
    return None


def _is_own(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in OWN_PACKAGES


def _referent(reference: weakref.ref[Any]) -> Any:
    if (target := reference()) is None:
        raise Unkeepable("an object that it has pinned is gone")
    return target


_RECIPES: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    **dict.fromkeys(_COLLECTIONS, lambda x: ("collection", type(x), *x)),
    **dict.fromkeys(DTYPES, lambda x: ("member", type(x), x.name)),
    **dict.fromkeys(PLACES, lambda x: ("place", type(x), place_name(x))),
    dict: lambda x: ("dict", *x, *x.values()),
    float: lambda x: ("float", struct.pack("d", x)),
    bytes: lambda x: ("bytes", x.hex()),
    complex: lambda x: ("complex", x.real, x.imag),
    slice: lambda x: ("slice", x.start, x.stop, x.step),
    range: lambda x: ("range", x.start, x.stop, x.step),
    np.ndarray: lambda x: ("array", x.dtype, x.shape, x.tobytes()),
    functools.partial: lambda x: ("partial", x.func, x.args, x.keywords),
    types.MethodType: lambda x: ("method", x.__func__, x.__self__),
    weakref.ref: lambda x: ("weak", _referent(x)),
    Guard: lambda x: ("guard", *x),
    Program: lambda x: ("program", x.code),
    Expr: lambda x: ("expression", x.op, x.args, x.hint),
    Symbol: lambda x: ("symbol", x.name, x.hint, x.minimum),
    Node: lambda x: ("node", x.op, x.shape, x.dtype, tuple(x.attrs.items()), *x.inputs),
    _call.Matcher: lambda x: ("matcher", *tensors.matched_by(x)),
}


def _source(head: tuple[Any, ...], label: str, *operands: Any) -> Source:
    template, shown, kind, detail = head
    return Source(template, *operands, label=label, shown=shown, kind=kind, detail=detail)


def _record(cls: type, *fields: Any) -> Any:
    if not _is_own(cls):
        raise Misfit
    return cls(*fields)


def _matcher(*description: Any) -> Any:
    if (test := probe.matcher(*description)) is None:
        raise Misfit
    return test


def _dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items, items[len(items) // 2 :]))


_MAKERS: dict[str, Callable[..., Any]] = {
    "source": _source,
    "record": _record,
    "matcher": _matcher,
    "dict": _dict,
    "tuple": lambda *items: items,
    "collection": lambda cls, *items: cls(items),
    "member": lambda cls, name: cls.__members__[name],
    "place": lambda cls, name: place_called(name) if cls is PLACES[0] else cls(),
    "float": lambda packed: struct.unpack("d", packed)[0],
    "bytes": bytes.fromhex,
    "complex": complex,
    "slice": slice,
    "range": range,
    "dtype": np.dtype,
    "array": lambda dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
    "scalar": lambda array: array[()],
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "method": types.MethodType,
    "weak": weakref.ref,
    "program": program_of,
    "continuation": Context.continuation,
    "expression": Expr,
    "symbol": Symbol,
    "node": lambda op, shape, dtype, attrs, *inputs: Node(op, inputs, shape, dtype, **dict(attrs)),
}


class TableReader:
    """Guards are tried on ``state`` as they come, since each look-up may rely on those before."""

    def __init__(self, given: Sequence[Any], state: Sequence[Any]) -> None:
        self._given, self._state = given, state
        self._untried: list[Source] = []
        self._found = {id(each) for each in given}

    def read(self, table: bytes) -> Any:
        """The object of the last row. A guard that fails may raise anything, as may ``Misfit``."""
        objects = [*self._given]
        makers = _MAKERS.copy()
        makers.update(guard=self._guard, path=self._at_path, part=self._part, subject=self._subject)
        operand = objects.__getitem__
        for line in table.splitlines():
            for row in json.loads(line):
                if type(row) is list:
                    objects.append(makers[row[0]](*map(operand, row[1:])))
                else:
                    # Guards look names up in dicts, which is quickest for the very same string.
                    objects.append(sys.intern(row) if type(row) is str else row)
        return objects[-1]

    def _guard(self, condition: Source, subject: Source) -> Guard:
        self._untried.append(condition)
        return Guard(condition, subject)

    def _at_path(self, expected: str, *path: str) -> Any:
        return self._recognised(follow(*path), expected, has_path=True)

    def _part(self, expected: str, whole: Any, index: int) -> Any:
        return self._recognised(_parts_of(whole)[index], expected)

    def _subject(self, expected: str, source: Source) -> Any:
        outputs = compile_check(self._untried, [source])(self._state)
        if outputs is None:
            raise Misfit
        self._untried.clear()
        return self._recognised(outputs[0], expected)

    def _recognised(self, target: Any, expected: str, *, has_path: bool = False) -> Any:
        # The trace may have relied on two objects being different.
        if id(target) in self._found or fingerprint(target, has_path=has_path) != expected:
            raise Misfit
        self._found.add(id(target))
        return target
