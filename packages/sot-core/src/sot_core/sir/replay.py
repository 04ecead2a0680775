"""Turns a graph into a Python function that calls Paddle's operators in order."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable
from typing import Any

from paddle.base import core

from sot_compiler.ir.symbols import Expr, symbols_in
from sot_core.sir.graph import Graph, Value, leaves
from sot_core.sir.selections import expect


def compile_replay(graph: Graph) -> Callable[..., tuple[Any, ...]]:
    namespace: dict[str, Any] = {"math": math, "_set_grad": core._set_has_grad}

    def render(item: Any) -> str:
        if isinstance(item, (Value, Expr)):
            return repr(item)
        if type(item) in (list, tuple):
            items = "".join(f"{render(part)}, " for part in item)
            return f"[{items}]" if type(item) is list else f"({items})"
        if not any(isinstance(leaf, (Value, Expr)) for leaf in leaves(item)):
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
