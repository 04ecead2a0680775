"""Writes the Python that turns the tracer's values into real objects."""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Iterable
from typing import Any

import paddle

from sot_core.bytecode.operations import make_function
from sot_core.sir import graph
from sot_core.tracer.containers import MAPPINGS, base_of, table_of
from sot_core.tracer.fields import real_dict, store_field
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.purity import SIZE
from sot_core.tracer.recorder import Unfetched
from sot_core.tracer.values import (
    Constant,
    Generator,
    Iterator,
    Object,
    Symbolic,
    Tensor,
    Variable,
    is_mutable_class,
)
from sot_guards import Source, pinned

_MADE_WITH_FUNCTION = ("__code__", "__globals__", "__closure__")
_READ_THEIR_ARGUMENTS = (StopIteration, SystemExit, ImportError)


class Unbuildable(Exception):
    """An iterator or class cannot be rebuilt, so the real one has to be made at step ``born``."""

    def __init__(self, born: int) -> None:
        self.born = born


class Writer:
    """Gathers ``lines``. They need ``sources`` loaded, ``tensors`` computed and ``namespace``."""

    def __init__(self, t: Tracer) -> None:
        self._t = t
        self.lines: list[str] = []
        self.unrepeatable: set[int] = set()
        """The numbers of the lines that must not run twice."""
        self.namespace: dict[str, Any] = {}
        self.sources: dict[Source, str] = {}
        self.tensors: dict[graph.Value, str] = {}
        self.containers_are_final = False
        """Whether the side effects are done, so that an iterator finds what the trace saw."""
        self._objects: dict[Variable, str] = {}
        self._constants: dict[int, str] = {}
        self._counter = itertools.count()

    def constant(self, real: Any) -> str:
        if issubclass(type(real), type) and is_mutable_class(real):
            # A class may hold a model, which the cache must not keep alive.
            return self.load(pinned(real))
        name = self._constants.setdefault(id(real), f"c{len(self._constants)}")
        self.namespace[name] = real
        return name

    def load(self, source: Source) -> str:
        if self._t.stand_ins:
            self._refuse_stand_ins(source)
        return self.sources.setdefault(source, f"v{len(self.sources)}")

    def call(self, function: Any, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def perform(self, function: Any, *arguments: str) -> None:
        if function is not store_field:
            self.unrepeatable.add(len(self.lines))
        self.lines.append(self.call(function, *arguments))

    def values(self, values: Iterable[Variable]) -> str:
        return f"({''.join([f'{self.value(value)}, ' for value in values])})"

    def is_at_hand(self, value: Variable) -> bool:
        """Whether naming the value costs no further work."""
        if value.source:
            return value.source not in self._t.stand_ins
        return not isinstance(value, Object) or value in self._objects

    def value(self, value: Variable) -> str:
        """The name under which the real object is known."""
        if value.source:
            return self.load(value.source)
        if isinstance(value, Constant):
            return self.constant(value.value)
        if isinstance(value, Symbolic):
            return self.load(self._t.source_of(value.expr))
        assert isinstance(value, Object)
        is_early = isinstance(value, Unfetched) and value.born < self._t.recorder.last_backward
        if isinstance(value, Unfetched) and value.is_float and is_early:
            # Fetched after the graph, since a break there would part the two passes.
            return self.call(paddle.Tensor.item, self.value(value.tensor))
        if value not in self._objects:
            made = self._make(value)
            # If its parts lead back to it, it has been made by now.
            if value not in self._objects:
                self._fill(value, self._assign(value, made))
        return self._objects[value]

    def _refuse_stand_ins(self, source: Source) -> None:
        if source in self._t.stand_ins:
            raise Unbuildable(self._t.stand_ins[source])
        for operand in source.operands:
            if type(operand) is Source:
                self._refuse_stand_ins(operand)

    def _assign(self, value: Variable, expression: str) -> str:
        name = self._objects[value] = expression
        if not expression.isidentifier():
            name = self._objects[value] = f"o{next(self._counter)}"
            self.lines.append(f"{name} = {expression}")
        return name

    def _make(self, value: Object) -> str:
        """The object with its immutable parts."""
        if isinstance(value, (Generator, Unfetched)):
            raise Unbuildable(value.born)
        cls, base = value.cls, base_of(value.cls)
        if isinstance(value, Tensor):
            return self.tensors.setdefault(value.node, f"t{len(self.tensors)}")
        if isinstance(value, Iterator) and not (self.containers_are_final and value.is_intact()):
            raise Unbuildable(value.born)
        if value.recipe:
            made = self.call(value.recipe[0], *map(self.value, value.recipe[1:]))
            if isinstance(value, Iterator) and (value.position or value.is_finished):
                return self.call(_skip, made, repr(None if value.is_finished else value.position))
            return made
        if cls is types.FunctionType:
            return self.call(
                make_function, *(self.value(value.fields[n]) for n in _MADE_WITH_FUNCTION)
            )
        if cls in (list, dict, types.CellType, SIZE):
            return "[]" if cls is list else "{}" if cls is dict else self.call(cls)
        parts = []
        if base is tuple:
            parts = [self.values(value.contents)]
        elif base in (int, float, str):
            parts = [self.value(value.contents)]
        if cls is tuple:
            return parts[0]
        return self.call((value.maker or base or cls).__new__, self.constant(cls), *parts)

    def _fill(self, value: Object, name: str) -> None:
        fields = {} if value.recipe else dict(value.fields)
        if not value.recipe:
            self._fill_contents(value, name, fields)
        for method, *operands in value.steps:
            self.perform(method, name, *map(self.value, operands))
        if issubclass(value.cls, _READ_THEIR_ARGUMENTS):
            initialise = (value.maker or value.cls).__init__
            self.lines.append(self.call(initialise, name, f"*{self.value(fields['args'])}"))
        # Setting an exception's cause also sets __suppress_context__.
        for field in sorted(fields, key="__suppress_context__".__eq__):
            if field not in (*_MADE_WITH_FUNCTION, "__dict__"):
                arguments = self.constant(field), self.value(fields[field])
                self.lines.append(self.call(store_field, name, *arguments))
        if attributes := value.fields.get("__dict__"):
            self._fill_attributes(attributes, name)

    def _fill_contents(self, value: Object, name: str, fields: dict[str, Variable]) -> None:
        base, contents = base_of(value.cls), value.contents
        if base is list and contents:
            self.perform(list.extend, name, self.values(contents))
        elif base is collections.deque:
            fields.pop("maxlen", None)
            limit = repr(contents.maxlen)
            self.lines.append(self.call(base.__init__, name, self.values(contents), limit))
        elif base in MAPPINGS:
            for entry in table_of(self._t, value).items():
                key, item = map(self.value, entry)
                if value.cls is base:
                    self.lines.append(f"{name}[{key}] = {item}")
                else:
                    self.lines.append(self.call(base.__setitem__, name, key, item))

    def _fill_attributes(self, attributes: Variable, owner: str) -> None:
        assert isinstance(attributes, Object)
        if self.is_at_hand(attributes) or attributes.cls is not dict:
            self.lines.append(self.call(_adopt_dict, owner, self.value(attributes)))
        else:
            self._fill(attributes, self._assign(attributes, self.call(real_dict, owner)))


def _skip(iterator: Any, count: int | None) -> Any:
    collections.deque(itertools.islice(iterator, count), maxlen=0)
    return iterator


def _adopt_dict(owner: Any, attributes: dict[str, Any]) -> None:
    try:
        store_field(owner, "__dict__", attributes)
    except AttributeError:
        real_dict(owner).update(attributes)
