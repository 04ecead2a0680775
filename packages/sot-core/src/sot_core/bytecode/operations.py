"""What ``APPLY`` calls, where neither ``builtins`` nor ``operator`` has the function.

Each runs for real at a graph break. The tracer gives the ones in this module a handler of its
own; those in ``composites`` are plain Python, which it inlines.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from sot_core.bytecode.instructions import EXHAUSTED, UNBOUND


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def advance(iterator: Iterator[Any]) -> Any:
    return next(iterator, EXHAUSTED)


def call_unpacked(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def find_special(value: Any, name: str) -> Any:
    """A special method, looked up on the type alone and bound to the value; or ``UNBOUND``."""
    for owner in type(value).__mro__:
        if name in vars(owner):
            found = vars(owner)[name]
            bind = getattr(type(found), "__get__", None)
            return found if bind is None else bind(found, value, type(value))
    return UNBOUND


def current_exception() -> BaseException | None:
    """The exception that this frame or any caller is handling."""
    return sys.exc_info()[1]


def make_function(code: types.CodeType, namespace: dict[str, Any], closure: Any) -> Any:
    """Defaults, annotations and the qualified name are set afterwards, with ``setattr``."""
    return types.FunctionType(code, namespace, None, None, closure)
