"""Constants as Python source that gives them back exactly."""

from __future__ import annotations

import builtins
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base import core

_MODULES = {"paddle": ("paddle", paddle), "numpy": ("np", np), "math": ("math", math)}
_PLACES = {"cpu": "paddle.CPUPlace()", "gpu_pinned": "paddle.CUDAPinnedPlace()"}


class Unwritable(Exception):
    """Its argument is the value that has no source."""


def literal(item: Any, other: Callable[[Any], str]) -> str:
    """Source for ``item``. ``other`` is asked for every part that is no plain constant."""

    def listed(items: Any) -> str:
        return ", ".join(literal(each, other) for each in items)

    kind = type(item)
    if item is Ellipsis:
        return "..."
    if item is None or kind in (bool, int, str, bytes, range):
        return repr(item)
    if kind is float:
        sign = "-" if math.copysign(1, item) < 0 else ""
        return repr(item) if math.isfinite(item) else f'float("{sign}{abs(item)}")'
    if kind is complex:
        return f"complex({listed([item.real, item.imag])})"
    if kind is slice:
        return f"slice({listed([item.start, item.stop, item.step])})"
    if isinstance(item, list):
        return f"[{listed(item)}]"
    if isinstance(item, tuple):
        return f"({listed(item)}{',' * (len(item) == 1)})"
    if isinstance(item, dict):
        return f"{{{', '.join(f'{listed([k])}: {listed([v])}' for k, v in item.items())}}}"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{listed(sorted(item, key=repr))}])"
    return _numpy_literal(item, listed) or _paddle_literal(item) or other(item)


def _numpy_literal(item: Any, listed: Callable[[Any], str]) -> str | None:
    if isinstance(item, np.dtype) and item.kind in "biufc":
        return f"np.dtype({(item.name if item.isnative else item.str)!r})"
    if isinstance(item, np.longdouble):
        return f"np.longdouble({str(item)!r})"
    if isinstance(item, np.generic) and type(plain := item.item()).__module__ == "builtins":
        return f"{dotted_name(type(item))}({listed([plain])})" if item.dtype.kind != "V" else None
    return None


def _paddle_literal(item: Any) -> str | None:
    if isinstance(item, (core.DataType, core.VarDesc.VarType)):
        # By its public name, which is the right kind of object in PIR and legacy mode alike.
        name = item.name.lower().replace("fp", "float").replace("bf16", "bfloat16")
        return f"paddle.{name}" if hasattr(paddle, name) else None
    if isinstance(item, (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace)):
        device = re.sub(r"Place\((.*)\)", r"\1", str(item))
        kind, _, index = device.partition(":")
        return f"paddle.CUDAPlace({int(index)})" if kind == "gpu" else _PLACES.get(kind)
    return None


def dotted_name(item: Any) -> str:
    """The shortest name under which an exported file finds a function or class."""
    if item is np.bool_:
        # NumPy 2 calls it np.bool, which NumPy 1 lacks.
        return "np.bool_"
    name = getattr(item, "__name__", "")
    if getattr(builtins, name, None) is item:
        return name
    package, *path = (getattr(item, "__module__", None) or "numpy").split(".")
    if package in _MODULES:
        alias, module = _MODULES[package]
        for depth in range(len(path) + 1):
            if getattr(module, name, None) is item:
                return ".".join([alias, *path[:depth], name])
            module = getattr(module, "".join(path[depth : depth + 1]), None)
    raise Unwritable(item)


def printable(text: str) -> str:
    """Text that cannot end the comment that it is in, nor disguise what follows."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
