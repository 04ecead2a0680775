"""How another process finds an object that a translation knows by identity, and recognises it.

Guards cover all that can change in an object. A fingerprint covers the rest: a code object's
instructions, a class's bases, which function of Paddle's this is.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import marshal
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from sot_core.tracer.values import DESCRIPTORS, SCALARS, is_mutable_class, is_written_in_python

Path = tuple[str, ...]
"""A module, and then names in it."""

OWN_PACKAGES = ("sot_core", "sot_compiler", "sot_guards")
_HOMES = (("builtins",), ("types",), ("paddle",), ("paddle", "Tensor"), ("paddle.nn.functional",))
_UNSHARED_MARSHAL = 2
"""Later formats share equal objects, and so depend on who else holds them."""
_MOST_WRAPPERS = 8
_MADE_ON_DEMAND = ("__annotations__", "__slotnames__")
_NAMED_BY_THEMSELVES = (type, types.FunctionType, types.BuiltinFunctionType, type(np.sort))
_NoneType, _EllipsisType, _NotImplementedType = type(None), type(...), type(NotImplemented)
_Keys, _Values, _Items = (type(getattr({}, view)()) for view in ("keys", "values", "items"))
_OrderedKeys, _OrderedValues, _OrderedItems = (
    type(getattr(collections.OrderedDict(), view)()) for view in ("keys", "values", "items")
)
"""No module has names for these, at least in CPython 3.9, so ``listed`` finds them here."""
_class_dict = vars(type)["__dict__"].__get__


class Unkeepable(Exception):
    """A translation involves an object that another process could not find or recognise."""


class Misfit(Exception):
    """A table was written for other arguments, or for other code."""


def follow(module: str, *names: str) -> Any:
    """Imports nothing, and runs no descriptor."""
    found: Any = sys.modules[module]
    for name in names:
        if name in ("__code__", "__dict__", "__func__"):
            found = getattr(found, name)
        else:
            found = (_class_dict if issubclass(type(found), type) else vars)(found)[name]
    return found


def path_of(target: Any) -> Path | None:
    if type(target) is list and id(target) not in listed():
        return None
    for path in _guesses(target):
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            # A wrapper may have taken its place, as ours do when everything is translated.
            for _ in range(_MOST_WRAPPERS):
                if follow(*path) is target:
                    return path
                path = (*path, "__wrapped__")
    return None


def _guesses(target: Any) -> Iterator[Path]:
    kind = type(target)
    if kind in DESCRIPTORS and (owner := path_of(target.__objclass__)):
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
    elif kind is types.CodeType and (module := _own_modules().get(target.co_filename)):
        yield module, target.co_name, "__code__"
    if id(target) in listed():
        yield listed()[id(target)]


@functools.cache
def _own_modules() -> dict[str, str]:
    """By file."""
    modules = [each for each in sys.modules.copy().items() if each[0].startswith(OWN_PACKAGES)]
    return {module.__file__ or "": name for name, module in modules}


@functools.cache
def listed() -> dict[int, Path]:
    """By address, what a trace can meet without a guard: our own objects, and Paddle's methods."""
    paths: dict[int, Path] = {id(sys.modules): ("sys", "modules")}
    for owner in [*((name,) for name in _own_modules().values()), *_HOMES]:
        paths.update({id(each): (*owner, name) for name, each in vars(follow(*owner)).items()})
    return paths


def fingerprint(target: Any, *, has_path: bool) -> str:
    return _digest(ascii((type(target).__name__, _facts(target, has_path))).encode())


def _facts(target: Any, has_path: bool) -> Any:
    """All that a trace can learn of it without a guard. An unknown kind raises ``Unkeepable``."""
    kind = type(target)
    if kind is types.CodeType:
        return digest_of_code(target)
    if kind is types.FunctionType:
        return str(target.__module__), target.__qualname__, digest_of_code(target.__code__)
    if issubclass(kind, type):
        return [*map(_class_facts, (kind, *target.__mro__))]
    if kind is types.BuiltinFunctionType or kind is type(np.sort):
        return target.__module__, target.__qualname__
    if kind in DESCRIPTORS:
        return type.__repr__(target.__objclass__), target.__name__
    if kind is np.ufunc:
        return target.__name__, target.types
    if kind is re.Pattern:
        return target.pattern, target.flags
    if kind is frozenset and SCALARS.issuperset(map(type, target)):
        return sorted(map(ascii, target))
    if kind.__name__ == "_tuplegetter":
        return target.__reduce_ex__(1)[1]
    if kind.__name__ == "instancemethod":
        return _facts(target.__func__, has_path=False)
    if issubclass(kind, enum.Enum):
        return _member_facts(target)
    # Paths lead only to modules, and to objects that belong to a release in the key.
    if has_path or _has_no_hidden_state(kind):
        return _class_facts(kind)
    raise Unkeepable(f"the identity of a {kind.__name__}")


def _member_facts(member: enum.Enum) -> Any:
    kind, value = type(member), member._value_
    builtin = next((base for base in (int, float, str, bytes) if issubclass(kind, base)), None)
    if not (builtin or vars(kind).get("_member_type_") is object):
        raise Unkeepable(f"a member of {kind.__name__}")
    contents = builtin.__repr__(member) if builtin else None
    return _class_facts(kind), member._name_, contents, value if type(value) in SCALARS else None


def digest_of_code(code: types.CodeType) -> str:
    try:
        return _digest(marshal.dumps(code, _UNSHARED_MARSHAL))
    except ValueError:  # Someone has put an object of their own among its constants.
        return f"at {id(code)}"


def _class_facts(cls: type) -> str:
    return _python_class_facts(cls) if is_mutable_class(cls) else _compiled_class_facts(cls)


def _python_class_facts(cls: type) -> str:
    members = _class_dict(cls).items()
    kinds = sorted(f"{k}:{type(v).__name__}" for k, v in members if k not in _MADE_ON_DEMAND)
    return f"{type.__repr__(cls)} {inspect.isabstract(cls)} {' '.join(kinds)}"


@functools.lru_cache(maxsize=256)
def _compiled_class_facts(cls: type) -> str:
    """The tracer takes its members for constants."""
    constants = [each for each in _class_dict(cls).values() if type(each) in SCALARS]
    return _digest(ascii((_python_class_facts(cls), constants)).encode())


def _has_no_hidden_state(cls: type) -> bool:
    """Whether the tracer reads all of an instance under guards."""
    return all(
        each in (object, paddle.Tensor) or is_written_in_python(each) for each in cls.__mro__
    )


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]
