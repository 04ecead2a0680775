"""Finds what other packages offer through entry points."""

from __future__ import annotations

import importlib.metadata
from typing import Any


def entry_points(group: str) -> dict[str, importlib.metadata.EntryPoint]:
    found: Any = importlib.metadata.entry_points()
    # Before Python 3.10 it is a dict of groups.
    members = found.select(group=group) if hasattr(found, "select") else found.get(group, ())
    return {member.name: member for member in members}


def entry_point(group: str, name: str) -> Any:
    """The object that is offered under that name, or ``None``."""
    member = entry_points(group).get(name)
    return member and member.load()
