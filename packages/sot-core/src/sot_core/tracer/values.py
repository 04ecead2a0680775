"""The few kinds of value that the tracer computes with."""

from __future__ import annotations

import enum
import re
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.base import core

from sot_compiler.ir.symbols import Expr
from sot_core.bytecode.composites import HEAP_TYPE, IMMUTABLE_TYPE
from sot_core.bytecode.instructions import EXHAUSTED, UNBOUND, Marker
from sot_core.errors import BreakGraphError
from sot_core.reasons import BuiltinFunctionBreak
from sot_core.sir import graph
from sot_guards import Source

if TYPE_CHECKING:
    from sot_core.tracer.frames import Frame

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
SCALARS |= {type(NotImplemented)}
DTYPES = (core.VarDesc.VarType, core.DataType)
PLACES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace, core.CustomPlace)
DESCRIPTORS = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
TYPE_EXPRESSIONS = (types.GenericAlias, getattr(types, "UnionType", types.GenericAlias))
KNOWN_BY_IDENTITY = (
    type,
    enum.Enum,
    types.CodeType,
    re.Pattern,
    np.dtype,
    np.ufunc,
    *DESCRIPTORS,
    *TYPE_EXPRESSIONS,
)


class Variable:
    """Stands for a Python object. With a ``source``, that object existed before the segment."""

    __slots__ = ("source",)
    source: Source | None


class Constant(Variable):
    """An object that is the same, or cannot be told apart, in every call."""

    __slots__ = ("value",)

    def __init__(self, value: Any, source: Source | None = None) -> None:
        self.value, self.source = value, source


class Symbolic(Variable):
    """An int, float or bool that may differ between calls."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr, source: Source | None = None) -> None:
        self.expr, self.source = expr, source


class Unread(Variable):
    """An object that nothing has depended on yet, so that no guard mentions it."""

    __slots__ = ("cls", "real", "seen")
    source: Source

    def __init__(self, real: Any, source: Source) -> None:
        self.real, self.source = real, source
        self.seen: Variable | None = None
        self.cls: type | None = None
        """Its type, once a guard has fixed that."""


class Object(Variable):
    """An instance of any class. The real object is never changed while tracing."""

    __slots__ = (
        "cls", "contents", "fields", "is_ordered", "maker", "order", "real", "recipe", "steps"
    )  # fmt: skip

    def __init__(
        self,
        cls: type,
        contents: Any = None,
        fields: dict[str, Variable] | None = None,
        recipe: tuple[Any, ...] | None = None,
    ) -> None:
        self.cls, self.source = cls, None
        self.real: Any = None
        self.contents = contents
        """What its built-in base holds: a list or deque of values, a table, a set, a number."""
        self.fields = fields or {}
        """Its slots, the members of its built-in base, and its ``__dict__``."""
        self.recipe = recipe
        """``(function, *values)`` that makes it, if ``__new__`` and its fields do not."""
        self.maker: Any = None
        """The built-in base whose ``__new__`` made it."""
        self.order: list[Any] = []
        """For a set that existed before, its keys as it gives them."""
        self.steps: tuple[tuple[Any, ...], ...] = ()
        """For a new set, ``(method, *values)`` for each change to it."""
        self.is_ordered = True
        """For a new set, whether its contents are laid out as the real set would be."""


class Tensor(Object):
    __slots__ = ("node",)

    def __init__(self, node: graph.Value, cls: type = paddle.Tensor) -> None:
        super().__init__(cls)
        self.node = node


class Iterator(Object):
    """A built-in iterator. It is made real by its recipe, and by skipping ``position`` items."""

    __slots__ = ("born", "is_finished", "is_intact", "position", "step")

    def __init__(self, cls: type, step: Callable[[], Any], recipe: tuple[Any, ...], born: int):
        super().__init__(cls, recipe=recipe)
        self.step, self.born = step, born
        self.position, self.is_finished = 0, False
        self.is_intact: Callable[[], bool] = lambda: True
        """Whether the recipe still gives the same items."""


class Generator(Object):
    """Suspended frames. They cannot be made real, so it must not outlive the segment."""

    __slots__ = ("born", "frames", "running", "wants_marker")

    def __init__(self, frame: Frame, born: int) -> None:
        super().__init__(types.GeneratorType)
        self.frames = [frame]
        self.born = born
        """The step that made it. A break there makes a real generator instead."""
        self.running = False
        self.wants_marker = False
        """Whether its end is reported as ``EXHAUSTED``, instead of by ``StopIteration``."""


class Address(Object):
    """What ``id`` gives. It can be compared with another or be a key, but it has no digits yet."""

    __slots__ = ("target",)

    def __init__(self, target: Variable) -> None:
        super().__init__(int, recipe=(id, target))
        self.target = target


class Raised(Exception):
    """The simulated program raises this exception."""

    def __init__(self, exception: Variable, thrown_into: Generator | None = None) -> None:
        self.exception, self.thrown_into = exception, thrown_into


NONE, TRUE, FALSE = Constant(None), Constant(True), Constant(False)
NOTHING, FINISHED = Constant(UNBOUND), Constant(EXHAUSTED)
NOT_IMPLEMENTED = Constant(NotImplemented)


def number(value: Any) -> Variable:
    return Symbolic(value) if isinstance(value, Expr) else Constant(value)


def new_tuple(*items: Variable) -> Object:
    return Object(tuple, list(items))


def new_list(*items: Variable) -> Object:
    return Object(list, list(items))


def error(cls: type[BaseException], *args: Any) -> Raised:
    items = (arg if isinstance(arg, Variable) else Constant(arg) for arg in args)
    return Raised(Object(cls, fields={"args": new_tuple(*items)}))


def unsupported(what: str) -> BreakGraphError:
    """Ends the graph, so that the real operation decides what happens, errors included."""
    return BreakGraphError(BuiltinFunctionBreak(f"{what} cannot be simulated"))


def is_mutable_class(cls: type) -> bool:
    flags = type.__dict__["__flags__"].__get__(cls)
    return bool(flags & HEAP_TYPE) and not flags & IMMUTABLE_TYPE


def is_written_in_python(cls: type) -> bool:
    """Whether the class adds no compiled behaviour to its bases."""
    compiled = (types.WrapperDescriptorType, types.BuiltinFunctionType)
    return is_mutable_class(cls) and not any(type(each) in compiled for each in vars(cls).values())


def is_numpy_scalar(cls: type) -> bool:
    """Whether it is one of NumPy's own immutable scalar types."""
    return issubclass(cls, np.generic) and cls.__module__ == "numpy" and cls is not np.void


def is_constant(real: Any) -> bool:
    """Whether a real object can stand for itself."""
    kind = type(real)
    if kind in SCALARS or kind is Marker:
        return True
    if kind in (tuple, frozenset):
        return all(map(is_constant, real))
    if kind is slice:
        return is_constant((real.start, real.stop, real.step))
    if issubclass(kind, np.generic):
        return is_numpy_scalar(kind)
    return issubclass(kind, (*KNOWN_BY_IDENTITY, *DTYPES, *PLACES))
