"""For code that is traced now, and runs later or not at all: a backward pass, or a branch."""

from __future__ import annotations

from collections.abc import Iterator

from sot_core.tracer.containers import Table
from sot_core.tracer.values import Object, Variable


def reachable(*roots: Variable) -> Iterator[Variable]:
    """Through the objects that this trace has made."""
    seen, stack = set(), [*roots]
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            yield value
            if isinstance(value, Object) and not value.source:
                contents = value.contents
                if isinstance(contents, Table):
                    stack += [item for _, item in contents.items()]
                stack += [*value.fields.values(), *(contents if isinstance(contents, list) else ())]
