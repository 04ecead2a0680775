"""Writes a function as text. Equal texts mean equal functions, so the text also keys the cache."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from sot_compiler.ir.functions import Function
from sot_compiler.ir.nodes import Node, topological


def show(function: Function) -> str:
    names = {node: f"x{place}" for place, node in enumerate(function.inputs)}

    def listed(nodes: Iterable[Node]) -> str:
        return ", ".join(names[node] for node in nodes)

    parameters = [
        " ".join([f"{names[node]}: {_type(node)}", *_facts(node)]) for node in function.inputs
    ]
    lines = [f"assume {condition}" for condition in function.assumptions]
    for number, node in enumerate(topological(function.roots, set(names))):
        names[node] = f"v{number}"
        bodies = {key: value for key, value in node.attrs.items() if isinstance(value, Function)}
        attrs = (f"{key}={value!r}" for key, value in node.attrs.items() if key not in bodies)
        arguments = ", ".join([*(names[each] for each in node.inputs), *attrs])
        lines.append(f"{names[node]}: {_type(node)} = {node.op}({arguments})")
        lines += [textwrap.indent(f"{key} = {show(body)}", "    ") for key, body in bodies.items()]
    lines += [f"check {names[node]}" for node in function.checks]
    lines += [f"{names[target]} <- {names[new]}" for target, new in function.updates]
    lines.append(f"return {listed(function.outputs)}".rstrip())
    return f"function({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ")


def _type(node: Node) -> str:
    return f"{node.dtype}[{', '.join(map(repr, node.shape))}]"


def _facts(node: Node) -> list[str]:
    return sorted(key for key, value in node.attrs.items() if value is True)
