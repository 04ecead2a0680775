"""Keeps what Paddle's operators were seen to do in the compile cache, for later processes.

A program that has to be traced again, after an edit or for other sizes, then makes no trial calls.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

import paddle

from sot_compiler import builds
from sot_compiler.compiler import digest_of_package
from sot_core import settings
from sot_core.ops.shapes.probe import Observation, Returned
from sot_core.ops.signatures import signature_of
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Meta, Statement

_MOST_KEPT = 1 << 12

_new: dict[str, str] = {}
_is_on = True


def switch_off() -> None:
    global _is_on
    _is_on = False
    _new.clear()


def recalled(call: Statement, observe: Callable[[], Observation]) -> Observation:
    """The signature is written as a digest, since the call may have the user's data in it."""
    if not (signature := _is_on and signature_of(call)):
        return observe()
    try:
        hash(signature)
    except TypeError as error:  # Such as an array, whose text leaves out some of it.
        if is_from_signal(error):
            raise
        return observe()
    facts = getattr(call.function, "__qualname__", ""), signature
    key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    if text := _stored().get(key):
        result, mutated, *flags = json.loads(text)
        return Observation(_decoded(result), {at: _meta(*each) for at, each in mutated}, *flags)
    seen = observe()
    if (result := _encoded(seen.result)) is not None:
        _new[key] = json.dumps([result, [*seen.mutated.items()], *seen[2:]])
    return seen


def _encoded(result: Any) -> list[Any] | None:
    """``None`` if it has anything but tensors."""
    if type(result) is Returned:
        return ["tensor", result.meta, result.shares, result.is_argument]
    if type(result) not in (list, tuple):
        return ["none"] if result is None else None
    items = [*map(_encoded, result)]
    return None if None in items else [type(result).__name__, *items]


def _decoded(row: list[Any]) -> Any:
    kind, *parts = row
    if kind == "tensor":
        return Returned(_meta(*parts[0]), *parts[1:])
    return None if kind == "none" else (list if kind == "list" else tuple)(map(_decoded, parts))


def _meta(shape: list[int], *rest: Any) -> Meta:
    return Meta(tuple(shape), *rest)


@functools.cache
def _circumstances() -> tuple[Any, ...]:
    flags = sorted(item for item in os.environ.items() if item[0].startswith("FLAGS_"))
    own = digest_of_package(settings.__file__)
    return "observations", own, paddle.__version__, paddle.version.commit, flags


@functools.cache
def _stored() -> dict[str, str]:
    return dict(json.loads(builds.remembers(*_circumstances()) or b"{}"))


@atexit.register
def _store() -> None:
    if _new:
        _stored.cache_clear()  # Another process may have added some.
        newest = [*{**_stored(), **_new}.items()][-_MOST_KEPT:]
        builds.remember(json.dumps(dict(newest)).encode(), *_circumstances())
