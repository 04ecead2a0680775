"""Sources: how to get at a value again, starting from the arguments of a call."""

from __future__ import annotations

import enum
import keyword
import reprlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_LITERALS = (str, bytes, int, bool, type(None))
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_NUMPY_VALUES = (np.ndarray, np.generic, np.dtype, np.ufunc)
_HEAP_TYPE = 1 << 9
_MOST_PINS = 4096
_weakly_pinned: dict[int, Source] = {}
"""By address. A few classes are pinned thousands of times."""
_pinned_types: dict[int, Source] = {}
"""The same for static types, which live as long as the process."""


class Kind(enum.IntEnum):
    """What a source computes from its operands ``a``, ``b`` and ``c``, for a JIT's own compiler."""

    EXPRESSION = 0  # Whatever its template says.
    ARGUMENT = 1  # arguments[detail]
    OBJECT = 2  # a
    REFERENT = 3  # a(), where a is a weak reference
    ATTRIBUTE = 4  # getattr(a, detail)
    ITEM = 5  # a[b]
    LENGTH = 6  # len(a)
    CALL = 7  # a(b, c, ...)
    EXISTS = 8  # True, once a has been evaluated
    IS = 9  # a is b
    IS_NOT = 10  # a is not b
    IS_OBJECT = 11  # a is b is not None
    HAS_TYPE = 12  # type(a) is b
    EQUALS = 13  # type(a) is b and a == c
    IDENTICAL = 14  # b(a, c), where b is `identical`
    LACKS = 15  # b not in a
    DISTINCT = 16  # No two of a, b, c, ... are one object


class Source:
    """One Python expression: a format string, with an operand for each of its fields.

    An operand is another source or any object. Objects never become part of the code, so a
    user's text stays text. Sources with the same expression are equal. Messages give the
    ``label``, or else the format string ``shown``, in place of an expression that reads badly.
    """

    __slots__ = ("_hash", "detail", "kind", "label", "operands", "shown", "template")

    def __init__(
        self,
        template: str,
        *operands: Any,
        label: str = "",
        shown: str = "",
        kind: Kind = Kind.EXPRESSION,
        detail: Any = None,
    ) -> None:
        self.template, self.operands, self.label, self.shown = template, operands, label, shown
        self.kind, self.detail = kind, detail
        # A model has tens of thousands of sources, so this makes no calls that it can avoid.
        digest = hash(template)
        for each in operands:
            cls = type(each)
            part = each._hash if cls is Source else each if cls in _LITERALS else id(each)
            digest = hash((digest, part))
        self._hash: int = digest

    def attribute(self, name: str, label: str = "") -> Source:
        """``self.name``. Guard the type first, so that no property can run."""
        if name.isidentifier() and not keyword.iskeyword(name):
            return Source(f"{{}}.{name}", self, label=label, kind=Kind.ATTRIBUTE, detail=name)
        return Source("getattr({}, {})", self, name, label=label)

    def item(self, key: Any, label: str = "") -> Source:
        """``self[key]``. Guard the type first, so that no ``__getitem__`` can run."""
        return Source("{}[{}]", self, key, label=label, kind=Kind.ITEM)

    def length(self, label: str = "") -> Source:
        """``len(self)``. Guard the type first, so that no ``__len__`` can run."""
        return Source("len({})", self, label=label, kind=Kind.LENGTH)

    def apply(self, function: Callable[..., Any], *more: Any, label: str = "") -> Source:
        """``function(self, *more)``, for a function without side effects."""
        return result_of(function, self, *more, label=label)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Source):
            return False
        if self._hash != other._hash or self.template != other.template:
            return False
        for mine, theirs in zip(self.operands, other.operands):
            if mine is not theirs:
                cls = type(mine)
                if not (cls is type(theirs) and cls in _BY_VALUE and mine == theirs):
                    return False
        return len(self.operands) == len(other.operands)

    def __str__(self) -> str:
        """The expression in the user's names."""
        return self.label or (self.shown or self.template).format(*map(describe, self.operands))

    def __repr__(self) -> str:
        return f"Source({str(self)!r})"


_BY_VALUE = (Source, *_LITERALS)


def argument(index: int, name: str) -> Source:
    """The item at ``index`` of the sequence that a check is given."""
    return Source(f"arguments[{index:d}]", label=name, kind=Kind.ARGUMENT, detail=index)


def result_of(function: Any, *args: Any, label: str = "", shown: str = "") -> Source:
    """``function(*args)``, for a function without side effects."""
    template = f"{{}}({', '.join(['{}'] * len(args))})"
    return Source(template, function, *args, label=label, shown=shown, kind=Kind.CALL)


def pinned(value: Any) -> Source:
    """This very object, held weakly where Python allows. After its death, guards on it fail."""
    if source := _pinned_types.get(id(value)):
        return source
    source = _weakly_pinned.get(id(value))
    if source is not None and source.operands[0]() is value is not None:
        return source
    if not _is_permanent(value):
        try:
            reference = weakref.ref(value)
        except TypeError:
            pass
        else:
            if len(_weakly_pinned) >= _MOST_PINS:
                _weakly_pinned.clear()
            source = Source("{}()", reference, label=describe(value), kind=Kind.REFERENT)
            _weakly_pinned[id(value)] = source
            return source
    source = Source("{}", value, kind=Kind.OBJECT)
    if type(value) is type:
        _pinned_types[id(value)] = source
    return source


def is_literal(value: Any) -> bool:
    kind = type(value)
    return kind in _LITERALS and (kind is not int or value.bit_length() < 64)


def describe(value: Any) -> str:
    """A short text for a value, made without running any of the user's code.

    It holds no address, so it is the same in the next process.
    """
    kind = type(value)
    if kind is Source:
        return str(value)
    if issubclass(kind, type):
        return str(type.__dict__["__qualname__"].__get__(value))
    if kind in (*_FUNCTIONS, type(np.sort)):
        return str(value.__qualname__)
    if kind is types.ModuleType:
        return str(value.__name__)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{vars(value).get('_name_')}"
    if issubclass(kind, list):
        value, kind = list.copy(value), list
    if kind in (tuple, list):
        items = [*map(describe, value[:8]), *["..."] * (len(value) > 8)]
        text = ", ".join(items)
        return f"[{text}]" if kind is list else f"({text}{',' * (len(value) == 1)})"
    if kind is types.CodeType:
        return f"<code of {value.co_name}, line {value.co_firstlineno}>"
    if kind in (*_LITERALS, float, complex, range) or _is_plain_enum_or_array(kind):
        return " ".join(_short.repr(value).split())
    return f"<{kind.__name__}>"


def _is_plain_enum_or_array(kind: type) -> bool:
    is_compiled = not isinstance(getattr(kind, "__repr__", None), types.FunctionType)
    if kind.__module__.split(".")[0] == "numpy":
        return issubclass(kind, _NUMPY_VALUES)
    return is_compiled and hasattr(kind, "__members__")


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def _is_permanent(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return not type.__dict__["__flags__"].__get__(value) & _HEAP_TYPE
    # A built-in method is made anew at each look-up, so a weak reference would die at once.
    return kind is types.BuiltinFunctionType
