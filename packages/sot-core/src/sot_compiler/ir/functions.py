"""Functions, which are what passes take and give, and the one way to rewrite their nodes."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sot_compiler.ir.nodes import Node, topological
from sot_compiler.ir.symbols import Expr, Symbol, symbols_in


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Node, Node], ...] = ()
    """Its state: inputs, each with the contents that it is left with."""
    checks: tuple[Node, ...] = ()
    """Work that may fail, and so is done even if nothing uses it."""
    assumptions: tuple[Expr, ...] = ()
    """Conditions on sizes, each checked where the function has come to know its symbols."""

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *(new for _, new in self.updates), *self.checks]

    def with_roots(self, roots: Sequence[Node]) -> Function:
        """The function with other nodes in the places of its ``roots``."""
        outputs, results = len(self.outputs), len(self.outputs) + len(self.updates)
        updates = zip((target for target, _ in self.updates), roots[outputs:results])
        return dataclasses.replace(
            self,
            outputs=tuple(roots[:outputs]),
            updates=tuple(updates),
            checks=tuple(roots[results:]),
        )

    def with_measures(self) -> Function:
        """With each node that sets a size among its checks, since no edge leads to one."""
        measures = [node for node in topological(self.roots) if node.measures]
        return dataclasses.replace(self, checks=(*self.checks, *measures)) if measures else self

    def __call__(self, *arguments: Node) -> list[Node]:
        """The outputs, inlined."""
        return substitute(self.outputs, dict(zip(self.inputs, arguments)))

    def __reduce__(self) -> tuple[Any, ...]:
        """As a flat list, since pickle would follow a deep graph by recursion."""
        nodes = topological([*self.inputs, *self.roots])
        place = {node: number for number, node in enumerate(nodes)}
        rows = [
            (node.op, [place[each] for each in node.inputs], node.shape, node.dtype, {**node.attrs})
            for node in nodes
        ]
        parts = self.inputs, self.outputs, [*sum(self.updates, ())], self.checks
        return _from_rows, (
            rows,
            [[place[node] for node in part] for part in parts],
            self.assumptions,
        )


def _from_rows(
    rows: Sequence[Any], parts: Sequence[Sequence[int]], assumptions: tuple[Expr, ...]
) -> Function:
    nodes: list[Node] = []
    for op, operands, shape, dtype, attrs in rows:
        nodes.append(Node(op, [nodes[place] for place in operands], shape, dtype, **attrs))
    inputs, outputs, pairs, checks = (tuple(nodes[place] for place in part) for part in parts)
    return Function(inputs, outputs, tuple(zip(pairs[::2], pairs[1::2])), checks, assumptions)


def closed_over(parameters: Sequence[Node], results: Sequence[Node]) -> tuple[Function, list[Node]]:
    """The work done since these placeholders were made, and the older nodes that it takes too."""
    older = _OlderThan(parameters[0])
    used = [*results, *(part for node in topological(results, older) for part in node.inputs)]
    closure = {node: Node("input", (), node.shape, node.dtype) for node in used if node in older}
    return Function((*parameters, *closure.values()), (*substitute(results, closure),)), [*closure]


def symbols_of(node: Node) -> Iterator[Symbol]:
    """Those in its shape, its attributes and its bodies."""
    yield from symbols_in((node.shape, *node.attrs.values()))
    for body in node.bodies.values():
        yield from symbols_in(body.assumptions)
        for inner in topological([*body.inputs, *body.roots]):
            yield from symbols_of(inner)


class _OlderThan:
    def __init__(self, node: Node) -> None:
        self._serial = node.serial

    def __contains__(self, node: Any) -> bool:
        return bool(node.serial < self._serial)


def substitute(roots: Iterable[Node], given: Mapping[Node, Node]) -> list[Node]:
    """The roots with each given node in the place of its key. The given nodes stay as they are."""
    roots, new = list(roots), dict(given)
    for node in topological(roots, given):
        new[node] = _rebuilt(node, new)
    return [new[root] for root in roots]


def rewrite(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Like ``substitute``, for replacements that are made of nodes which may be replaced too.

    So a pass looks at the graph as it is, says what each node should become, and calls this once.
    """
    roots = list(roots)
    new: dict[Node, Node] = {}
    pending = roots[::-1] if replacements else []
    while pending:
        node = pending[-1]
        parts = [replacements[node]] if node in replacements else node.inputs
        if missing := [part for part in reversed(parts) if part not in new]:
            pending += missing
        elif pending.pop() not in new:
            new[node] = new[parts[0]] if node in replacements else _rebuilt(node, new)
    return [new.get(root, root) for root in roots]


def _rebuilt(node: Node, new: Mapping[Node, Node]) -> Node:
    inputs = tuple(map(new.__getitem__, node.inputs))
    return node if inputs == node.inputs else node.with_inputs(inputs)


class Users:
    """Who reads each node beneath some roots. ``None`` stands for whoever asked for a root."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes = topological(roots)
        self._users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for root in roots:
            self._users[root].append(None)
        for node in self.nodes:
            for each in node.inputs:
                self._users[each].append(node)

    def __getitem__(self, node: Node) -> list[Node | None]:
        return self._users[node]

    def only(self, node: Node) -> Node | None:
        users = self._users[node]
        return users[0] if len(users) == 1 else None
