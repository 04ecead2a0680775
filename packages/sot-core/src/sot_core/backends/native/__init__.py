"""The fusing CPU compiler. docs/native.md follows a graph through it."""

from sot_core.backends.native.graphs import (
    Keeper,
    NativeGraph,
    forget_pending,
    provisional_runs,
    wait_until_compiled,
)
from sot_core.backends.native.plans import Plan

__all__ = [
    "Keeper",
    "NativeGraph",
    "Plan",
    "forget_pending",
    "provisional_runs",
    "wait_until_compiled",
]
