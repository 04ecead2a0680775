"""Recognises a loop that feeds a model's results back to it, as decoding a text does."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from sot_core.launcher.outlining import lines_of, names_bound_by


def statements_after_model(loop: Any, line: int) -> list[ast.stmt]:
    """What follows the call on that line in each round, if that leads to its next arguments."""
    body = loop.body
    places = [place for place, each in enumerate(body) if line in lines_of([each])]
    if not places:
        return []
    before, call, after = body[: places[0]], body[places[0]], body[places[0] + 1 :]
    derived = names_bound_by([call])
    for statement in (*after, *before):
        if not derived.isdisjoint(_names_in(statement)):
            derived |= {*names_bound_by([statement]), *_changed_objects(statement)}
    calls = [node for node in ast.walk(call) if isinstance(node, ast.Call)]
    given = {name for each in calls for name in _names_in(*each.args, *each.keywords)}
    return after if given & (derived - {"self"}) else []


def _names_in(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _changed_objects(statement: ast.stmt) -> Iterator[str]:
    """As in ``tokens.append(token)`` and ``tokens[place] = token``."""
    for node in ast.walk(statement):
        if (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and node.attr in ("append", "extend")
        ):
            yield from _names_in(node.value)
