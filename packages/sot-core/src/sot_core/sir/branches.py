"""The statement that runs one of two graphs, as a tensor decides."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from sot_core.sir.graph import Graph

COND = f"{__name__}.cond"


@dataclasses.dataclass(eq=False, repr=False)
class Way:
    graph: Graph
    compiled: Any = None
    """A backend's, whose ``run`` does what the graph does."""

    def __repr__(self) -> str:
        return f"<{self.graph.name}: {', '.join(each.name for each in self.graph.statements)}>"


def cond(condition: Any, ways: Sequence[Way], operands: Sequence[Sequence[Any]]) -> Any:
    """The first way is for a true condition. Each has operands of its own."""
    taken = 0 if condition else 1
    way = ways[taken]
    return tuple((way.compiled.run if way.compiled else way.graph.replay)(*operands[taken]))
