"""Gives one spelling to sizes that are equal only by assumption.

    assuming h // 4 == 2 * (h // 8):     [n, c, h // 4]    ->    [n, c, 2 * (h // 8)]

A feature pyramid adds maps of such sizes. The scheduler pairs axes only where it sees that they are
equal, and would otherwise copy the maps from one spelling to the other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from sot_compiler.ir import Function, Node, attributed_to, same_shape, topological
from sot_compiler.ir.symbols import Expr, Size, hint, terms_of


def respell(function: Function, assumptions: Iterable[Expr]) -> Function:
    """The assumptions still have to be checked before the function runs."""
    spellings: dict[str, Size] = {}
    for condition in assumptions:
        if condition.op == "eq" and all(type(hint(side)) is int for side in condition.args):
            left, right = (_respelt(side, spellings) for side in condition.args)
            solved = _solved(left - right)
            spellings = {text: _respelt(size, solved) for text, size in spellings.items()} | solved
    return _respelt(function, spellings) if spellings else function


def _solved(zero: Size) -> dict[str, Size]:
    """For a factor that stands alone in a sum which is 0, what it is in terms of the others."""
    terms = terms_of(zero)
    texts = [factor.text for factors, _ in terms for factor in factors]
    for factors, scale in reversed(terms):
        if len(factors) == 1 and abs(scale) == 1 and texts.count(factors[0].text) == 1:
            rest = factors[0] - zero * scale
            return {factors[0].text: rest} if isinstance(rest, Expr) else {}
    return {}


def _respelt(value: Any, spellings: Mapping[str, Size]) -> Any:
    """Only whole factors are replaced: ``h // 8`` may well be written in terms of ``h // 4``."""
    if isinstance(value, Expr) and type(value.hint) is int:
        return sum(
            scale * math.prod(spellings.get(factor.text, factor) for factor in factors)
            for factors, scale in terms_of(value)
        )
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_respelt(each, spellings) for each in value)
    return _function(value, spellings) if isinstance(value, Function) else value


def _function(function: Function, spellings: Mapping[str, Size]) -> Function:
    new: dict[Node, Node] = {}
    shapes: dict[str, tuple[Size, ...]] = {}
    for node in topological([*function.inputs, *function.roots]):
        inputs, text = [new[each] for each in node.inputs], repr(node.shape)
        shape = shapes.get(text) or shapes.setdefault(text, _respelt(node.shape, spellings))
        attrs = {name: _respelt(value, spellings) for name, value in node.attrs.items()}
        if node.op == "reshape" and same_shape(shape, inputs[0].shape):
            new[node] = inputs[0]
        elif not attrs and repr(shape) == text:
            new[node] = node if (*inputs,) == node.inputs else node.with_inputs(inputs)
        else:
            with attributed_to(node.origin):
                new[node] = Node(node.op, inputs, shape, node.dtype, **attrs)
    inputs, outputs, checks = (
        [new[n] for n in part] for part in (function.inputs, function.outputs, function.checks)
    )
    updates = tuple((new[target], new[contents]) for target, contents in function.updates)
    return Function((*inputs,), (*outputs,), updates, (*checks,), function.assumptions)
