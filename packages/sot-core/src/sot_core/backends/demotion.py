"""What every backend does when its code cannot be used."""

from __future__ import annotations

import warnings

from sot_core import events, settings
from sot_core.errors import InnerError
from sot_core.sir.graph import Graph


def demote(graph: Graph, backend: str, cause: str, *, warn: bool = True) -> None:
    """Reports that the graph is replayed from now on. Call it on the user's thread."""
    message = f"{graph.name} is replayed, because the {backend} backend failed: {cause}"
    events.count(demotions=1)
    events.emit(events.Demoted(graph, backend, cause))
    if settings.STRICT_MODE.get():
        raise InnerError(message)
    if warn:
        warnings.warn(message, stacklevel=2)
