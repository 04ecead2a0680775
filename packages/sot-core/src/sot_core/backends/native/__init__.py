"""The fusing CPU compiler."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sot_core.backends.native.toolchain import wait_all as wait_until_compiled
from sot_core.sir.graph import Graph

__all__ = ["compile_native", "wait_until_compiled"]


def compile_native(graph: Graph, example_inputs: Sequence[Any], *, wait: bool) -> Any:
    return SimpleNamespace(run=graph.replay)
