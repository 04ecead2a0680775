"""Nodes without inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import ir
from sot_compiler.ir.nodes import (
    Kind,
    Node,
    define,
    no_gradient,
)
from sot_compiler.ir.symbols import Number, Size


def placeholder(shape: Sequence[Size], dtype: str, name: str = "", **facts: Any) -> Node:
    """An input. It may be ``learned``, as a trainable parameter is, and ``frozen`` for good."""
    return Node("input", (), shape, dtype, name=name, **facts)


def drawn(shape: Sequence[Size], dtype: str, function: Callable[..., Any], *args: Any) -> Node:
    """An input that is made before each run, as ``function(*args)`` with the symbols' values."""
    return Node("input", (), shape, dtype, name="", recipe=(function, args))


def opaque(shape: Sequence[Size], dtype: str, *, is_fallible: bool = False) -> Node:
    """A result of which only the shape is known, so its statement is replayed."""
    node = Node("opaque", (), shape, dtype)
    return ir.checked(node, constant(True, "bool")) if is_fallible else node


def scratch() -> Node:
    """A result that holds a kernel's working state, which its callers drop."""
    return Node("scratch", (), (), "bool")


def constant(value: Number, dtype: str, shape: Sequence[Size] = ()) -> Node:
    """One number, converted to ``dtype`` as C does, everywhere in ``shape``."""
    return ir.broadcast(Node("constant", (), (), dtype, value=value), shape)


def iota(size: Size, dtype: str = "int64") -> Node:
    """0, 1, ..., size - 1."""
    return ir.cast(Node("iota", (), (size,), "int64"), dtype)


def zeros_like(x: Node) -> Node:
    return constant(0, x.dtype, x.shape)


for _name in ("input", "opaque", "scratch"):
    define(_name, Kind.SOURCE, lambda y: True, no_gradient, is_computed=False)
define("constant", Kind.SOURCE, lambda y: y.ndim == 0, no_gradient)
define("iota", Kind.SOURCE, lambda y: y.ndim == 1, no_gradient)
