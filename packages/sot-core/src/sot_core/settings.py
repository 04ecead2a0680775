"""Settings: environment variables, which a ``with`` block can override for its own thread."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_SWITCH = {"1": True, "true": True, "on": True, "yes": True}
_SWITCH |= {"0": False, "false": False, "off": False, "no": False}
_SUMMARIES = ("subgraph_info", "breakgraph_reason")


class Setting(Generic[T]):
    def __init__(self, variable: str, parse: Callable[[str], T], choices: str, default: T) -> None:
        self.variable, self._parse, self._choices, self._default = variable, parse, choices, default
        self.override: contextvars.ContextVar[T | None] = contextvars.ContextVar(
            variable, default=None
        )

    def get(self) -> T:
        if (value := self.override.get()) is not None:
            return value
        text = os.environ.get(self.variable, "").strip()
        return self._checked(text) if text else self._default

    @contextlib.contextmanager
    def guard(self, value: T) -> Iterator[None]:
        token = self.override.set(self._checked(str(value)))
        try:
            yield
        finally:
            self.override.reset(token)

    def _checked(self, text: str) -> T:
        try:
            return self._parse(text)
        except (KeyError, ValueError):
            raise ValueError(f"{self.variable} must be {self._choices}, not {text!r}") from None


def _switch(variable: str, default: bool) -> Setting[bool]:
    choices = "one of 1/0, true/false, on/off and yes/no"
    return Setting(variable, lambda text: _SWITCH[text.lower()], choices, default)


def _count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def _summaries(text: str) -> tuple[str, ...]:
    names = tuple(re.sub(r"\[[^\]]*\]|,", " ", text).split())
    if not set(names) <= set(_SUMMARIES):
        raise ValueError(text)
    return names


LOG_LEVEL = Setting("SOT_LOG_LEVEL", _count, "0, 1, 2 or 3", 0)
MIN_GRAPH_SIZE = Setting("MIN_GRAPH_SIZE", _count, "a whole number, 0 or more", 2)
STRICT_MODE = _switch("STRICT_MODE", False)
ALLOW_DYNAMIC_SHAPE = _switch("SOT_ALLOW_DYNAMIC_SHAPE", True)
COLLECT_INFO: Setting[tuple[str, ...]] = Setting(
    "SOT_COLLECT_INFO", _summaries, f"a list of {' and '.join(_SUMMARIES)}", ()
)
EXPORT = Setting("SOT_EXPORT", str, "a folder", "")


def check_all() -> None:
    """Raises ``ValueError`` for a variable that is set wrongly."""
    for setting in (LOG_LEVEL, MIN_GRAPH_SIZE, STRICT_MODE, ALLOW_DYNAMIC_SHAPE, COLLECT_INFO):
        setting.get()


def strict_mode_guard(value: bool) -> contextlib._GeneratorContextManager[None]:
    """Overrides ``STRICT_MODE``, as a context manager or a decorator."""
    return STRICT_MODE.guard(value)


def min_graph_size_guard(value: int) -> contextlib._GeneratorContextManager[None]:
    """Overrides ``MIN_GRAPH_SIZE``, as a context manager or a decorator."""
    return MIN_GRAPH_SIZE.guard(value)


def allow_dynamic_shape_guard(value: bool) -> contextlib._GeneratorContextManager[None]:
    """Overrides ``SOT_ALLOW_DYNAMIC_SHAPE``, as a context manager or a decorator."""
    return ALLOW_DYNAMIC_SHAPE.guard(value)
