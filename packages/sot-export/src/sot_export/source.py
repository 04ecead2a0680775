"""A graph as the text of a Python file, and the arrays that go with it."""

from __future__ import annotations

import builtins
import dataclasses
import itertools
import keyword
import linecache
import os
import re
import string
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from sot_core import Expr, Graph, Symbol, Value, leaves
from sot_export.errors import error_at, summary
from sot_export.literals import printable
from sot_export.statements import StatementWriter

FORMAT_VERSION = 1
"""Of the Python file and its ``.npz``. Both carry it."""

_SEED = 0
_OWN_NAMES = ("self", "math", "np", "paddle", "constants", "default_dtype")
_RESERVED = frozenset([*_OWN_NAMES, *keyword.kwlist, *dir(builtins), *dir(paddle.nn.Layer())])
_DEFAULT_DTYPE = """

class default_dtype:
    def __init__(self, dtype):
        self.dtype = dtype

    def __enter__(self):
        self.previous = paddle.get_default_dtype()
        paddle.set_default_dtype(self.dtype)

    def __exit__(self, *error):
        paddle.set_default_dtype(self.previous)
"""


class Module(NamedTuple):
    name: str
    source: str
    arrays: dict[str, Any]


def module_of(graph: Graph, inputs: Sequence[Any]) -> Module:
    """Call it before the graph runs, while the inputs still hold what it is given."""
    if graph.autocast:
        raise error_at(graph.statements[0], "a graph under paddle.amp.auto_cast cannot be written")
    writer = _ModuleWriter(graph, inputs)
    return Module(identifier(graph.name, "graph"), writer.text(), writer.arrays)


def identifier(text: str, default: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))[-60:].lstrip("_")
    return name if name[:1].isalpha() else f"{default}_{name}".rstrip("_")


class _ModuleWriter:
    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._graph, self._reals = graph, inputs
        self.arrays: dict[str, Any] = {"format_version": np.array(FORMAT_VERSION)}
        self._constants: dict[str, Any] = {}
        self._names = dict(self._name_inputs())
        self._weights = [value for value in self._names if value.is_weight]
        self._arguments = [
            each for each in graph.inputs if not (isinstance(each, Value) and each.is_weight)
        ]
        self._written = {value.storage for each in graph.statements for value in each.mutates}
        spelled = {v: "self." * v.is_weight + name for v, name in self._names.items()}
        self._writer = StatementWriter(spelled, self._store_constant)

    def text(self) -> str:
        body, extras = list(self._forward()), ""
        if (dtype := paddle.get_default_dtype()) != "float32":
            body, extras = [f"with default_dtype({dtype!r}):", *_indented(body)], _DEFAULT_DTYPE
        reals = dict(zip(map(id, self._graph.inputs), self._reals))
        attributes = [self._attribute(value, reals[id(value)]) for value in self._weights]
        if self._constants:
            self.arrays |= self._constants
            entries = _block("{", (f'"{key}": data["{key}"]' for key in self._constants), "}")
            attributes.append(f"self.constants = {entries}")
        examples = [self._example(each, reals[id(each)]) for each in self._arguments]
        template = resources.files("sot_export").joinpath("template.py.in").read_text("utf-8")
        return string.Template(template).substitute(
            version=FORMAT_VERSION,
            seed=_SEED,
            extras=extras,
            attributes=textwrap.indent("\n".join(attributes or ["del data"]), " " * 8),
            parameters=", ".join(["self", *map(self._writer.source, self._arguments)]),
            body=textwrap.indent("\n".join(body), " " * 8),
            inputs=_block("(", examples, ")").replace("\n", "\n    "),
            results=_block("{", self._record_results(), "}").replace("\n", "\n    "),
        )

    def _name_inputs(self) -> Iterator[tuple[Value, str]]:
        """The user's own names, as far as they are identifiers that are free."""
        graph = self._graph
        taken = {*_RESERVED, *(value.name for each in graph.statements for value in each.outputs)}
        taken |= {*graph.size_symbols(), *(s.name for s in graph.inputs if isinstance(s, Symbol))}
        taken |= {symbol.name for each in graph.statements for symbol in each.measures}
        for value in graph.inputs:
            if isinstance(value, Value):
                stem = identifier(_shortened(value.origin), "x")
                numbered = (f"{stem}_{number}" for number in itertools.count(1))
                name = next(each for each in itertools.chain([stem], numbered) if each not in taken)
                taken.add(name)
                yield value, name

    def _store_constant(self, array: Any) -> str:
        self._constants[(key := f"constant.{len(self._constants)}")] = array.copy()
        return f'self.constants["{key}"]'

    def _store(self, key: str, real: Any) -> str:
        self.arrays[key] = np.array(real.numpy() if isinstance(real, paddle.Tensor) else real)
        return f'data["{key}"]'

    def _attribute(self, value: Value, real: Any) -> str:
        name, is_frozen = self._names[value], value.meta.stop_gradient
        array = self._store(f"weight.{name}", real)
        if isinstance(real, EagerParamBase):
            option = ", trainable=False" if is_frozen else ""
            return f"self.{name} = parameter({array}{option})"
        return f'self.register_buffer("{name}", {self._tensor(value, array)})'

    def _example(self, value: Value | Symbol, real: Any) -> str:
        if isinstance(value, Symbol):
            return self._writer.source(real)
        array = self._store(f"input.{self._names[value]}", real)
        return array if value.meta.place == "numpy" else self._tensor(value, array)

    def _tensor(self, value: Value, array: str) -> str:
        if value.meta.stop_gradient:
            return f"paddle.to_tensor({array})"
        # A leaf that needs a gradient cannot be written.
        leaf = f"paddle.to_tensor({array}, stop_gradient=False)"
        return f"{leaf}.clone()" if value in self._written else leaf

    def _forward(self) -> Iterator[str]:
        graph, source = self._graph, self._writer.source
        for value in self._arguments:
            if isinstance(value, Value):
                yield f"# {source(value)}: {value.meta}"
        yield from self._symbols()
        place = None
        for grad_enabled, group in itertools.groupby(graph.statements, lambda s: s.grad_enabled):
            lines = []
            for statement in group:
                if place != (place := (statement.filename, statement.lineno)):
                    lines += ["", _comment(*place)]
                lines += self._writer.lines(statement)
                for count in statement.measures:
                    holder, axis = statement.holder_of(count)
                    lines.append(f"{count} = {source(holder)}.shape[{axis}]")
            if not (grad_enabled and graph.grad_enabled):
                mode = "enable_grad" if grad_enabled else "no_grad"
                lines = [f"with paddle.{mode}():", *_indented(lines[not lines[0] :])]
            yield from lines
        yield f"return {source(graph.outputs)}"

    def _symbols(self) -> Iterator[str]:
        """Reads the sizes that are symbols, and checks what the graph takes for granted."""
        graph = self._graph
        known = {*graph.size_symbols(), *(s.name for s in graph.inputs if isinstance(s, Symbol))}
        for name, (index, axis) in graph.size_symbols().items():
            yield f"{name} = {self._writer.source(graph.inputs[index])}.shape[{axis}]"
        for condition in graph.assumptions:
            if condition.op != "isinstance" and known.issuperset(symbol_names(condition)):
                yield f'assert {condition.text}, "the graph was captured under this condition"'

    def _record_results(self) -> Iterator[str]:
        """Replays the graph for its outputs, and for the inputs that it changes in place."""
        graph = self._graph
        # What only looks at its arguments, such as a print, must not happen once more.
        kept = tuple(each for each in graph.statements if each.outputs or not each.is_opaque)
        with graph.rehearsal(self._reals) as inputs:
            paddle.seed(_SEED)
            try:
                outputs = dataclasses.replace(graph, statements=kept).replay(*inputs)
            except Exception as error:
                problem = f"the graph that begins here fails on its inputs: {summary(error)}"
                raise error_at(graph.statements[0], problem) from error
        undefined = {v for s in graph.statements if s.facts.is_uninitialised for v in s.outputs}
        results = {
            f"output.{index}": (f"outputs[{index}]", real)
            for index, (value, real) in enumerate(zip(graph.outputs, outputs))
            if value.storage not in undefined - self._written
        }
        positions = {id(value): index for index, value in enumerate(self._arguments)}
        for value, real in zip(graph.inputs, inputs):
            if isinstance(value, Value) and value in self._written:
                name = self._names[value]
                found = f"model.{name}" if value.is_weight else f"inputs[{positions[id(value)]}]"
                results[f"changed.{name}"] = found, real
        for key, (found, real) in results.items():
            self._store(key, real)
            yield f'"{key}": {found}'


def symbol_names(number: Any) -> set[str]:
    if isinstance(number, Symbol):
        return {number.name}
    parts = leaves(number.args) if isinstance(number, Expr) else ()
    return {name for part in parts for name in symbol_names(part)}


def _shortened(origin: str) -> str:
    """``self._sub_layers['fc'].weight`` says no more than ``fc.weight``."""
    return re.sub(r"^self\b|\b(_sub_layers|_parameters|_buffers|__dict__)\b", "", origin)


def _comment(filename: str, lineno: int) -> str:
    line = linecache.getline(filename, lineno).strip()
    where = f"# {os.path.basename(filename)}:{lineno}"
    return printable((f"{where}: {line}" if line else where)[:92])


def _indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


def _block(opening: str, items: Iterable[str], closing: str) -> str:
    lines = "".join(f"\n    {item}," for item in items)
    return f"{opening}{lines}\n{closing}" if lines else opening + closing
