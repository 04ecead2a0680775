"""The rules, by the names of their operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Optional, TypeVar

import paddle

from sot_compiler.ir import Node, require
from sot_core.ops.operators import operator_name
from sot_core.sir.graph import Statement, Value

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)
_RULES: dict[str, Rule] = {}
_OWN_RULES: dict[str, Rule] = {}
Respelling = Callable[[Statement, Value], Optional[Statement]]
_RESPELLINGS: dict[str, Respelling] = {}


class Written(NamedTuple):
    """What a rule returns if it changes arguments: the result, and their new contents."""

    result: Any
    writes: dict[Node, Node]


def lowers(paths: str) -> Callable[[_R], _R]:
    """Registers a rule for operators, given by their paths below ``paddle``, with spaces between.

    "F." stands for "nn.functional.". The in-place twin, such as ``add_``, follows from the rule.
    """

    def register(rule: _R) -> _R:
        for path in paths.split():
            _RULES[_in_full(path)] = rule
        _by_public_name.cache_clear()
        return rule

    return register


def lowers_own(function: Callable[..., Any]) -> Callable[[_R], _R]:
    """Registers a rule for a function of ours that the tracer records as if it were an operator."""

    def register(rule: _R) -> _R:
        _OWN_RULES[own_name(function)] = rule
        return rule

    return register


def own_name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}"


def rule_at(path: str) -> Rule:
    """The rule that was registered under this path."""
    return _RULES[_in_full(path)]


def _in_full(path: str) -> str:
    return "paddle." + path.replace("F.", "nn.functional.")


def respells(paths: str) -> Callable[[Respelling], Respelling]:
    """Registers how an operator's call has to change once numbers have replaced a tensor in it.

    The function gets the new call and the tensor. It gives ``None`` if they cannot replace it.
    """

    def register(respelling: Respelling) -> Respelling:
        _RESPELLINGS.update((_in_full(path), respelling) for path in paths.split())
        return respelling

    return register


def respelled(call: Statement, replaced: Value) -> Statement | None:
    respelling = _RESPELLINGS.get(call.name)
    return respelling(call, replaced) if respelling else call


def rule_for(name: str) -> Rule | None:
    # Where a library has replaced paddle.f, the original is known as paddle.tensor.f.
    rules = _by_public_name()
    found = rules.get(name) or rules.get(name.replace("paddle.tensor.", "paddle."))
    return found or _OWN_RULES.get(name)


@functools.cache
def _by_public_name() -> dict[str, Rule]:
    """Which of an operator's several paths is its name depends on Paddle's release."""
    twins = {f"{path}_": _in_place(rule) for path, rule in _RULES.items() if path[-1] != "_"}
    twins |= {
        path.replace("paddle.", "paddle.Tensor."): rule
        for path, rule in twins.items()
        if path.count(".") == 1
    }
    rules = twins | _RULES
    return {name: rules[path] for path in rules if (name := operator_name(_find(path)))} | rules


def _find(path: str) -> Any:
    return functools.reduce(lambda at, key: getattr(at, key, None), path.split(".")[1:], paddle)


def _in_place(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def twin(*args: Any, **kwargs: Any) -> Written:
        require(args and isinstance(args[0], Node), "what is written is no tensor")
        x, result = args[0], rule(*args, **kwargs)
        is_plain = isinstance(result, Node) and result.dtype == x.dtype
        require(is_plain, "an in-place call changes the dtype")
        return Written(result, {x: result})

    return twin
