"""Keeps tensors' automatic names as they are in eager mode.

Paddle numbers the results of ``to_tensor`` and ``detach`` with one counter, and an optimizer saves
its state under those names. So our own tensors must not advance the counter, and compiled code must
advance it as the operators that it replaces would.
"""

from __future__ import annotations

import threading
from collections.abc import Container, Sequence
from typing import Any

from paddle.base import core, framework

from sot_core.sir.graph import Statement, Value


class _PrivateNames(threading.local):
    """Inside ``with``, this thread takes its names from a counter of its own."""

    def __init__(self) -> None:
        self._tracer, self._depth = core.Tracer(), 0

    def __enter__(self) -> None:
        if not self._depth and (programs := framework._dygraph_tracer()):
            self._tracer._expected_place = programs._expected_place
            core._switch_tracer(self._tracer)
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            core._switch_tracer(framework._dygraph_tracer())

    def next_number(self) -> int:
        return int(self._tracer._generate_unique_name("")[1:])


private_names = _PrivateNames()


def naming(statements: Sequence[Statement], outputs: Container[Value]) -> list[Statement]:
    """What has to follow the statements' compiled code, whose results are ``outputs``."""
    draws: list[tuple[str, Value | None]] = []
    for statement in statements:
        draws += [("", None)] * statement.drawn_names
        if statement.drawn_names and (prefix := _prefix_of(statement)):
            draws[-1] = prefix, statement.result if statement.result in outputs else None
    return [Statement(f"{__name__}.draw", draw, tuple(draws), {})] if draws else []


def _prefix_of(statement: Statement) -> str:
    if statement.facts.detaches:
        return "eager_in_tmp"
    return "generated_tensor" if statement.name == "paddle.to_tensor" else ""


def draw(*draws: tuple[str, Any]) -> None:
    generate = framework._dygraph_tracer()._generate_unique_name
    for prefix, tensor in draws:
        name = generate(prefix)
        if tensor is not None:
            tensor.name = name
