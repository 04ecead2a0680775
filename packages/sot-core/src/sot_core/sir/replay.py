"""Calls a graph's operators in order: statement by statement, or from generated Python."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import keyword
import math
from collections.abc import Callable, Sequence
from typing import Any

from paddle.base import core

from sot_compiler.ir.symbols import Expr, evaluate, symbols_in
from sot_core.sir.graph import Graph, Value, leaves, map_leaves
from sot_core.sir.selections import expect

_SHORT = 32
_INTERPRETED_CALLS = 12
"""Generating Python costs as much as interpreting so often, and most graphs are compiled sooner."""


def replay_of(graph: Graph) -> Callable[..., tuple[Any, ...]]:
    if len(graph.statements) <= _SHORT:
        return _generate(graph)
    # A copy, since a cycle would keep the graph's constants until the next collection.
    graph, dead, calls = dataclasses.replace(graph), _last_uses(graph), itertools.count()
    generated = functools.cache(lambda: _generate(graph))

    def replay(*inputs: Any) -> tuple[Any, ...]:
        if next(calls) < _INTERPRETED_CALLS:
            return _interpret(graph, dead, inputs)
        return generated()(*inputs)

    return replay


def _interpret(graph: Graph, dead: list[list[str]], inputs: Sequence[Any]) -> tuple[Any, ...]:
    held = dict(zip(map(repr, graph.inputs), inputs))
    for name, (index, axis) in graph.size_symbols().items():
        held[name] = inputs[index].shape[axis]

    def real(item: Any) -> Any:
        kind = type(item)
        if kind is Value:
            return held[item.name]
        if kind is list or kind is tuple:
            return kind(map(real, item))
        if isinstance(item, Expr):
            if item.text not in held:
                held[item.text] = evaluate(item, held)
            return held[item.text]
        is_nested = isinstance(item, (list, tuple, dict, slice))
        return map_leaves(real, item) if is_nested and _has_variables(item) else item

    grad_enabled = graph.grad_enabled
    try:
        for statement, names in zip(graph.statements, dead):
            if statement.grad_enabled != grad_enabled:
                core._set_has_grad(grad_enabled := statement.grad_enabled)
            kwargs = {key: real(item) for key, item in statement.kwargs.items()}
            _assign(
                held, statement.result, statement.function(*map(real, statement.args), **kwargs)
            )
            for old, new in statement.updates:
                held[new.name] = held[old.name]
            for symbol in statement.measures:
                holder, axis = statement.holder_of(symbol)
                held[symbol.name] = held[holder.name].shape[axis]
            for condition in statement.expects:
                expect(real(condition))
            for name in names:
                del held[name]
        return tuple(map(real, graph.outputs))
    finally:
        real = None  # type: ignore[assignment]  # It is in a cycle with itself, and holds tensors.
        if grad_enabled != graph.grad_enabled:
            core._set_has_grad(graph.grad_enabled)


def _assign(held: dict[str, Any], target: Any, result: Any) -> None:
    if type(target) is Value:
        held[target.name] = result
    elif isinstance(target, (list, tuple)):
        if len(results := [*result]) != len(target):
            raise ValueError(f"expected {len(target)} results, not {len(results)}")
        for pair in zip(target, results):
            _assign(held, *pair)


def _has_variables(item: Any) -> bool:
    return any(isinstance(leaf, (Value, Expr)) for leaf in leaves(item))


def _generate(graph: Graph) -> Callable[..., tuple[Any, ...]]:
    namespace: dict[str, Any] = {"math": math, "_set_grad": core._set_has_grad}

    def render(item: Any) -> str:
        if isinstance(item, (Value, Expr)):
            return repr(item)
        if type(item) in (list, tuple):
            items = "".join(f"{render(part)}, " for part in item)
            return f"[{items}]" if type(item) is list else f"({items})"
        if not _has_variables(item):
            namespace[(name := f"_{len(namespace)}")] = item
            return name
        if isinstance(item, slice):
            return f"slice({render(item.start)}, {render(item.stop)}, {render(item.step)})"
        if isinstance(item, dict):
            return f"dict({render(list(item.items()))})"
        return f"{render(getattr(item, '_make', type(item)))}({render(list(item))})"

    arguments = list(leaves([(each.args, each.kwargs, each.expects) for each in graph.statements]))
    needed = {symbol.name for leaf in arguments for symbol in symbols_in(leaf)}
    body = [
        f"{name} = {graph.inputs[index]}.shape[{axis}]"
        for name, (index, axis) in graph.size_symbols().items()
        if name in needed
    ]
    grad_enabled = graph.grad_enabled
    for statement, dead in zip(graph.statements, _last_uses(graph)):
        if statement.grad_enabled != grad_enabled:
            grad_enabled = statement.grad_enabled
            body.append(f"_set_grad({grad_enabled})")
        parts = [*map(render, statement.args)]
        for key, item in statement.kwargs.items():
            plain = key.isidentifier() and not keyword.iskeyword(key)
            parts.append(f"{key}={render(item)}" if plain else f"**{{{key!r}: {render(item)}}}")
        body.append(
            f"{_target(statement.result)} = {render(statement.function)}({', '.join(parts)})"
        )
        body += [f"{new} = {old}" for old, new in statement.updates]
        for symbol in statement.measures:
            holder, axis = statement.holder_of(symbol)
            body.append(f"{symbol} = {holder}.shape[{axis}]")
        body += [f"{render(expect)}({condition})" for condition in statement.expects]
        if dead:
            body.append(f"del {', '.join(dead)}")
    body.append(f"return {render(graph.outputs)}")
    if any(statement.grad_enabled != graph.grad_enabled for statement in graph.statements):
        restore = f"    _set_grad({graph.grad_enabled})"
        body = ["try:", *(f"    {line}" for line in body), "finally:", restore]
    header = f"def replay({', '.join(map(repr, graph.inputs))}):"
    exec(compile("\n    ".join([header, *body]), "<sot replay>", "exec"), namespace)
    replay: Callable[..., tuple[Any, ...]] = namespace.pop("replay")
    return replay


def _target(result: Any) -> str:
    if isinstance(result, (list, tuple)):
        return f"[{', '.join(map(_target, result))}]"
    return result.name if isinstance(result, Value) else "_"


def _last_uses(graph: Graph) -> list[list[str]]:
    """The names to delete after each statement, so that replay needs no more memory than eager."""
    seen: set[Any] = {
        value for value in (*graph.inputs, *graph.outputs) if isinstance(value, Value)
    }
    dead = []
    for statement in reversed(graph.statements):
        last = dict.fromkeys(v for v in (*statement.inputs, *statement.outputs) if v not in seen)
        seen.update(last)
        dead.append([value.name for value in last])
    return dead[::-1]
