"""The fusing CPU compiler. docs/native.md follows a graph through it."""

from sot_core.backends.native.graphs import NativeGraph, forget_pending, wait_until_compiled

__all__ = ["NativeGraph", "forget_pending", "wait_until_compiled"]
