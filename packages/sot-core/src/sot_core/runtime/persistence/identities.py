"""How another process finds an object that a translation knows by identity, and recognises it.

Guards cover all that can change in an object. A fingerprint covers the rest: a code object's
instructions, a class's bases, which function of Paddle's this is.
"""

from __future__ import annotations

import enum
import hashlib
import marshal
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from sot_core.ops.operators import NAMESPACES
from sot_core.tracer.values import DESCRIPTORS, SCALARS, is_written_in_python

Path = tuple[str, ...]
"""A module, and then names in it."""

OWN_PACKAGES = ("sot_core", "sot_compiler", "sot_guards")
_UNSHARED_MARSHAL = 2
"""Later formats share equal objects, and so depend on who else holds them."""
_MADE_ON_DEMAND = ("__annotations__", "__slotnames__")
_NAMED_BY_THEMSELVES = (type, types.FunctionType, types.BuiltinFunctionType, type(np.sort))
_class_dict = vars(type)["__dict__"].__get__


class Unkeepable(Exception):
    """A translation involves an object that another process could not find or recognise."""


def follow(module: str, *names: str) -> Any:
    """Imports nothing, and runs no descriptor."""
    found: Any = sys.modules[module]
    for name in names:
        if name in ("__code__", "__dict__", "__func__"):
            found = getattr(found, name)
        else:
            found = (_class_dict if issubclass(type(found), type) else vars)(found)[name]
    return found


class Paths:
    """The paths of objects in this process."""

    def __init__(self) -> None:
        self._listed = {id(each): path for each, path in _listed()}

    def of(self, target: Any) -> Path | None:
        for path in self._guesses(target):
            try:
                if follow(*path) is target:
                    return path
            except (AttributeError, KeyError, TypeError):
                continue
        return None

    def _guesses(self, target: Any) -> Iterator[Path]:
        kind = type(target)
        if kind in DESCRIPTORS and (owner := self.of(target.__objclass__)):
            yield *owner, target.__name__
        elif issubclass(kind, types.ModuleType):
            yield (vars(target).get("__name__", ""),)
        elif kind is dict and type(module := target.get("__name__")) is str:
            yield module, "__dict__"
        elif issubclass(kind, _NAMED_BY_THEMSELVES):
            module = str(getattr(target, "__module__", None) or "builtins")
            yield (path := (module, *target.__qualname__.split(".")))
            yield *path, "__func__"
            yield module, target.__name__
        if id(target) in self._listed:
            yield self._listed[id(target)]


def _listed() -> Iterator[tuple[Any, Path]]:
    """What a trace can meet without a guard: our own objects, and operators under other names."""
    yield sys.modules, ("sys", "modules")
    yield from ((each, ("builtins", repr(each))) for each in (..., NotImplemented))
    own = [name for name in [*sys.modules] if name.partition(".")[0] in OWN_PACKAGES]
    for path in [*((name,) for name in (*own, "types", *NAMESPACES.split())), ("paddle", "Tensor")]:
        members = vars(follow(*path)) if path[0] in sys.modules else {}
        for name, member in [*members.items()]:
            if path[0] in own or callable(member):
                yield member, (*path, name)
            if path[0] in own and type(member) is types.FunctionType:
                yield member.__code__, (*path, name, "__code__")


def fingerprint(target: Any, *, has_path: bool) -> str:
    kind = type(target)
    if kind is types.CodeType:
        return digest_of_code(target)
    if issubclass(kind, type):
        facts: Any = [*map(_class_facts, (kind, *target.__mro__))]
    elif kind is types.FunctionType:
        facts = str(target.__module__), target.__qualname__, digest_of_code(target.__code__)
    elif kind is types.BuiltinFunctionType or kind is type(np.sort):
        facts = target.__module__, target.__qualname__
    elif kind in DESCRIPTORS:
        facts = _class_facts(target.__objclass__), target.__name__
    elif kind in (np.ufunc, re.Pattern) or kind.__name__ == "_tuplegetter":
        facts = getattr(target, "__name__", None) or target.__reduce_ex__(1)[1]
    elif kind.__name__ == "instancemethod":
        facts = fingerprint(target.__func__, has_path=False)
    elif issubclass(kind, enum.Enum) and type(target._value_) in SCALARS:
        facts = _class_facts(kind), target._name_, target._value_
    elif has_path or _has_no_hidden_state(kind):
        facts = _class_facts(kind)
    else:
        raise Unkeepable(f"the identity of a {kind.__name__}")
    return _digest(repr((kind.__name__, facts)).encode(errors="replace"))


def digest_of_code(code: types.CodeType) -> str:
    try:
        return _digest(marshal.dumps(code, _UNSHARED_MARSHAL))
    except ValueError:  # Someone has put an object of their own among its constants.
        return f"at {id(code)}"


def _class_facts(cls: type) -> tuple[Any, ...]:
    members = _class_dict(cls).items()
    kinds = sorted((str(k), type(v).__name__) for k, v in members if k not in _MADE_ON_DEMAND)
    return type.__repr__(cls), kinds


def _has_no_hidden_state(cls: type) -> bool:
    """Whether the tracer reads all of an instance under guards."""
    return all(
        each in (object, paddle.Tensor) or is_written_in_python(each) for each in cls.__mro__
    )


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]
