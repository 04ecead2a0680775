"""Binds a call's arguments to its rule's parameters, or finds that it does not fit them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sot_compiler.ir import Node, Unlowerable, require
from sot_compiler.ir.symbols import Expr
from sot_core.ops.rules.arguments import integer, number
from sot_core.ops.rules.table import Rule, rule_for
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Statement, Value, leaves, map_leaves

_ALIASES = {
    "input": "x", "tensors": "x", "tensor": "x", "other": "y", "exponent": "y", "mat2": "y",
    "dim": "axis", "dims": "axis", "keepdims": "keepdim", "eps": "epsilon", "size": "shape",
    "start_dim": "start_axis", "end_dim": "stop_axis", "target": "label",
}  # fmt: skip
"""Paddle's other spellings of keywords, which apply where a rule has no such parameter."""

_SIZE_NAMES = ("axis", "shape", "keepdim")
_NUMBERS = (int, float, Expr)
_KINDS: dict[str, Any] = {
    "Node": Node, "Sequence[Node]": (list, tuple), "None": type(None), "str": str,
    "bool": (*_NUMBERS, type(None)), "int": _NUMBERS, "float": _NUMBERS,
}  # fmt: skip
"""What each annotation of a rule's parameter admits. Any other admits everything."""


class RuleFault(Exception):
    """A rule failed on a call that fits its signature. If Paddle takes the call, that is a bug."""


def call_rule(call: Statement, nodes: Mapping[Value, Node]) -> Any:
    """The rule's result for the call.

    A rule with the parameter ``trained`` is told there which of its operands need a gradient.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return nodes[leaf]
        return leaf.item() if isinstance(leaf, (np.integer, np.floating, np.bool_)) else leaf

    rule, bound = _bind(call, *map_leaves(convert, (call.args, call.kwargs)))
    if "trained" in bound.signature.parameters:
        bound.arguments["trained"] = {nodes[v] for v in call.inputs if not v.meta.stop_gradient}
    for name, given in bound.arguments.items():
        _check(call, bound.signature.parameters[name], given)
    try:
        return rule(*bound.args, **bound.kwargs)
    except (TypeError, AttributeError) as error:
        if is_from_signal(error):
            raise
        raise RuleFault(f"the rule for {call.name} raised {error!r}") from error
    except (ValueError, LookupError, ArithmeticError) as error:
        if is_from_signal(error):
            raise
        raise Unlowerable(f"{call.name} is not lowered with these arguments: {error}") from error


def data_operands(call: Statement) -> set[Value]:
    """The operands that are known to be taken for tensors only, and never for a size or an axis."""
    found = [call.args[:1]] if _parameters(call.function)[:1] in (("x",), ("input",)) else []
    with contextlib.suppress(Unlowerable):
        bound = _bind(call, call.args, call.kwargs)[1]
        for name, given in bound.arguments.items():
            if "Node" in str(bound.signature.parameters[name].annotation) or name in ("x", "y"):
                found.append(given)
    return {leaf for leaf in leaves(found) if isinstance(leaf, Value)}


def integer_options(call: Statement) -> set[Value]:
    """The tensors that are given where Paddle's own signature has a size, an axis or a flag."""
    if call.name.endswith("__"):  # Operators and subscripts take tensors for what they are.
        return set()
    try:
        signature = _signature(call.function)
    except (TypeError, ValueError) as error:
        if is_from_signal(error):
            raise
        # A compiled function has no signature, but its rule may have one.
        signature = _signature(rule_for(call.name) or (lambda: None))
    parameters = signature.parameters
    positional = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = [(each.name, arg) for each, arg in zip(positional, call.args)]
    found = []
    for key, item in (*given, *call.kwargs.items()):
        name = key if key in parameters else _ALIASES.get(key, key)
        if name in _SIZE_NAMES or (name in parameters and _is_integer(parameters[name])):
            found += leaves(item)
    return {leaf for leaf in found if isinstance(leaf, Value)}


def _is_integer(parameter: inspect.Parameter) -> bool:
    kinds = {*re.findall(r"\w+", str(parameter.annotation))}
    if parameter.annotation is parameter.empty:
        kinds = {type(parameter.default).__name__}
    is_operand = parameter.name in ("x", "y") or {"float", "Numeric"} & kinds
    return bool({"int", "bool", "ShapeLike"} & kinds) and not is_operand


def _bind(
    call: Statement, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Rule, inspect.BoundArguments]:
    rule = rule_for(call.name)
    if rule is None:
        raise Unlowerable(f"{call.name} has no lowering")
    signature = _signature(rule)
    is_named = _parameters(call.function)[len(args) - 1 : len(args)] == ("name",)
    if is_named and (args[-1] is None or isinstance(args[-1], str)):
        args = args[:-1]
    kwargs = {
        key if key in signature.parameters else _ALIASES.get(key, key): item
        for key, item in kwargs.items()
        if key != "name" and not (key == "out" and item is None)
    }
    if "trained" in signature.parameters:
        kwargs["trained"] = ()
    try:
        return rule, signature.bind(*args, **kwargs)
    except TypeError as error:
        if is_from_signal(error):
            raise
        raise Unlowerable(f"{call.name} is not lowered with these arguments: {error}") from None


def _check(call: Statement, parameter: inspect.Parameter, given: Any) -> None:
    if parameter.kind is parameter.VAR_KEYWORD:
        return
    if not (names := _kinds_in(parameter.annotation)):
        return
    for item in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
        if isinstance(item, Node) and {"int", "float"} & {*names}:
            read = number if "float" in names else integer
            read(item, "an axis" if parameter.name.endswith("axis") else "an option")
        fits = any(isinstance(item, _KINDS[name]) for name in names)
        if "Sequence[Node]" in names and isinstance(item, (list, tuple)):
            fits = all(isinstance(part, Node) for part in item)
        require(fits, f"{call.name} is not lowered with such a {parameter.name}")


@functools.cache
def _kinds_in(annotation: Any) -> list[str]:
    """Empty if it admits everything."""
    names = str(annotation).split(" | ")
    return names if all(name in _KINDS for name in names) else []


_signature = functools.cache(inspect.signature)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError) as error:
        if is_from_signal(error):
            raise
        return ()
