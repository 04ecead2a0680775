"""The objects that existed before the segment: reading one adds guards, changing one is logged."""

from __future__ import annotations

import collections
import math
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sot_compiler.ir.symbols import Expr, Symbol, specialize, symbols_in
from sot_core.bytecode.instructions import UNBOUND, Marker
from sot_core.runtime._hook import type_lookup
from sot_core.tracer.history import History
from sot_core.tracer.values import (
    DTYPES,
    KNOWN_BY_IDENTITY,
    PLACES,
    SCALARS,
    Address,
    Constant,
    Object,
    Symbolic,
    Unread,
    Variable,
    is_mutable_class,
    is_numpy_scalar,
    unsupported,
)
from sot_guards import (
    Guard,
    Source,
    distinct,
    equals,
    has_type,
    holds,
    is_equal,
    is_object,
    is_same,
    pinned,
    result_of,
)

HIGHEST_SYMBOL = 2**62
_CONTAINERS = frozenset({dict, collections.OrderedDict, list, tuple})
_DYNAMIC_DIMS = "__sot_dynamic_dims"


class Heap:
    def __init__(self, history: History, open_tensor: Callable[[Any, Source], Object]) -> None:
        self.history, self._open_tensor = history, open_tensor
        self.guards: list[Guard] = []
        self.implied: set[Source] = set()
        """Conditions that only explain a miss, since a quicker one covers them."""
        self.breaks_for_now = False
        """Whether a step has to break only under its own guards, which may soon stop holding."""
        self.effects: list[tuple[Any, ...]] = []
        """``(function, *values)`` for each change to an existing object, in order."""
        self.symbols: dict[str, tuple[Symbol, Source]] = {}
        self.written: set[Object] = set()
        self.class_writes: dict[tuple[int, str], Variable] = {}
        self.addresses: dict[Variable | int, Address] = {}
        self.numeric_keys: dict[tuple[int, ...], type] = {}
        """For each place in a key, what has been there: an ``Address``, or a large ``int``."""
        self.changes: collections.Counter[Object] = collections.Counter()
        """How often each object has been changed, be it new or not."""
        self.watched_objects: list[Any] = []
        """The real objects in the frames whose end the program can see."""
        self.shared_arrays: set[Variable] = set()
        """NumPy views, and the arrays that they were taken of."""
        self.set_operands: set[Variable] = set()
        """What new sets are built from, which must not change until they are."""
        self.frames_with_locals: list[Any] = []
        """The frames that have called ``locals``."""
        self.computed: dict[Variable, set[Any]] = {}
        """What NumPy makes with the guards, each with the values of the symbols that go into it."""
        self.is_portable = True
        """Whether the guards would be enough in another process, where hashes differ."""
        self.must_end = False
        """Whether an effect has results that only the next segment can read."""
        self.tables: list[Any] = []
        self._identified: set[Object] = set()
        self._fixed: set[Object] = set()
        self._objects: dict[int, Object] = {}
        self._values: dict[Source, Unread] = {}
        self._lookups: dict[tuple[int, str], Variable | None] = {}
        self._own_members: dict[tuple[int, str], Variable | None] = {}
        self._orders: dict[int, tuple[type, ...]] = {}
        self.data_descriptors: dict[Variable, bool] = {}
        """For each member of a class, whether it is one."""

    def read(self, real: Any, source: Source) -> Unread:
        value = self._values.get(source)
        if value is None:
            value = self._values[source] = Unread(real, source)
        return value

    def release(self) -> None:
        """Ends all use of the trace. Its cycles are cut, so that it is freed at once."""
        for value in self._values.values():
            value.real = None
            if isinstance(value.seen, Object):
                value.seen.real = value.seen.contents = None
                value.seen.fields = {}
        for table in self.tables:
            vars(table).clear()
        vars(self).clear()

    def observe(self, function: Callable[..., Any], *args: Any) -> Unread:
        """The result of a call that only reads the state of the process."""
        return self.read(function(*args), result_of(function, *args))

    def pin(self, real: Any) -> Variable:
        return self.look(self.read(real, pinned(real)))

    def look(self, value: Variable) -> Variable:
        """The value as something to compute with: never ``Unread``."""
        if type(value) is not Unread:
            return value
        if value.seen is None:
            value.seen = self._open(value)
        return value.seen

    def concrete(self, value: Variable) -> Variable:
        """Like ``look``, and never ``Symbolic`` either."""
        value = self.look(value)
        return Constant(specialize(value.expr)) if type(value) is Symbolic else value

    def type_of(self, value: Variable) -> type:
        if type(value) is Unread:
            if value.seen is None:
                return self._guard_type(value) if value.cls is None else value.cls
            value = value.seen
        if type(value) is Constant:
            return type(value.value)
        if isinstance(value, Object):
            return value.cls
        return type(value.expr.hint)  # type: ignore[attr-defined]

    def is_singleton(self, value: Variable, singleton: Any) -> bool:
        """``value is singleton``, for ``None``, ``True``, a marker and their like."""
        if type(value) is Unread and value.seen is None:
            answer = value.real is singleton
            self.guards.append(is_same(value.source, singleton, answer=answer))
            return answer
        value = self.look(value)
        if type(value) is Symbolic:
            is_flag = type(value.expr.hint) is type(singleton) is bool
            return is_flag and bool(value.expr) is singleton
        return type(value) is Constant and value.value is singleton

    def identify(self, *values: Variable) -> None:
        """Notes that the program can tell whether these objects are other ones."""
        self._identified.update(each for each in values if isinstance(each, Object) and each.source)

    def fix_identity(self, value: Object) -> None:
        """Guards that an existing object is that very one."""
        if value not in self._fixed:
            assert value.source
            self._fixed.add(value)
            self.guards.append(is_object(value.source, value.real))

    def write(self, target: Object, function: Callable[..., Any], *values: Variable) -> None:
        """Logs ``function(target, *values)``. A new object needs no log: it is built complete."""
        self.changes[target] += 1
        if target.source:
            self.written.add(target)
            self.effects.append((function, target, *values))

    def lookup(self, cls: type, name: str) -> Variable | None:
        """An attribute of a class or its bases, as it is stored."""
        if self.class_writes and any(written == name for _, written in self.class_writes):
            return self.lookup_among(self.ancestors(cls), name)
        key = id(cls), name
        if key not in self._lookups:
            real = type_lookup(cls, name, UNBOUND)
            source = pinned(cls).apply(type_lookup, name, UNBOUND, label=f"{cls.__name__}.{name}")
            self._lookups[key] = self._class_member(cls, real, source)
        return self._lookups[key]

    def ancestors(self, cls: type) -> tuple[type, ...]:
        """Its ``__mro__``, which an assignment to ``__bases__`` would change."""
        order = cls.__mro__
        if self._orders.get(id(cls)) is not order and is_mutable_class(cls):
            self._orders[id(cls)], source = order, pinned(cls).attribute("__mro__")
            self.guards.append(equals(source.length(), len(order)))
            self.guards += (
                is_object(source.item(at), order[at]) for at in range(1, len(order) - 1)
            )
        return order

    def lookup_among(self, classes: tuple[type, ...], name: str) -> Variable | None:
        for cls in classes:
            if (id(cls), name) in self.class_writes:
                return self.class_writes[id(cls), name]
            if (key := (id(cls), name)) not in self._own_members:
                source = pinned(cls).apply(_own_member, name, label=f"{cls.__name__}.{name}")
                self._own_members[key] = self._class_member(cls, _own_member(cls, name), source)
            if found := self._own_members[key]:
                return found
        return None

    def new_symbol(self, hint: Any, source: Source, minimum: float = -math.inf) -> Symbol:
        symbol = Symbol(f"s{len(self.symbols)}", hint, minimum)
        self.symbols[symbol.name] = symbol, source
        return symbol

    def source_of(self, expr: Expr) -> Source:
        if isinstance(expr, Symbol):
            return self.symbols[expr.name][1]
        names = list(dict.fromkeys(symbol.name for symbol in symbols_in(expr)))
        template = re.sub(r"\bs\d+\b", lambda name: f"{{{names.index(name[0]) + 1}}}", expr.text)
        return Source(template.replace("math.", "{0}."), math, *(self.symbols[n][1] for n in names))

    def guard_of(self, condition: Expr) -> Guard:
        subject = self.source_of(next(symbols_in(condition)))
        return Guard(self.source_of(condition), subject)

    def real_of(self, value: Variable) -> Any:
        """The object that a value stands for in this call, if that exists yet."""
        value = self.look(value)
        if isinstance(value, Object):
            return value.real
        return value.expr.hint if isinstance(value, Symbolic) else value.value  # type: ignore[attr-defined]

    def aliasing_guards(self) -> list[Guard]:
        """Objects that the trace took to be different must be so, wherever it could notice."""
        groups = collections.defaultdict(list)
        for each in self._objects.values():
            groups[id(each.cls)].append(each)
        guards = []
        for group in groups.values():
            if self.written.isdisjoint(group):
                group = [each for each in group if each in self._identified]
            if len(group) > 1:
                guards.append(distinct(*(each.source for each in group if each.source)))
        return guards

    def _class_member(self, cls: type, real: Any, source: Source) -> Variable | None:
        if not is_mutable_class(cls):
            return None if real is UNBOUND else Constant(real)
        if real is UNBOUND:
            self.guards.append(is_same(source, UNBOUND, shown="{} is absent"))
            return None
        if type(real) in SCALARS:
            self.guards.append(is_same(source, UNBOUND, answer=False, shown="{} exists"))
            return self.read(real, source)
        return self.look(self.read(real, source))

    def _open(self, value: Unread) -> Variable:
        real, source = value.real, value.source
        kind = type(real)
        if kind is int or kind is float:
            if abs(real) < HIGHEST_SYMBOL and self.history.is_changing(source, real):
                self.guards.append(has_type(source, kind))
                return Symbolic(self.new_symbol(real, source), source)
        elif (known := self._objects.get(id(real))) is not None:
            self.guards.append(is_same(source, known.source))
            return known
        if kind not in _CONTAINERS and (guard := self._constant_guard(real, source)) is not None:
            self.guards.append(guard)
            return Constant(real, source)
        if value.cls is None:
            self._guard_type(value)
        if issubclass(kind, paddle.Tensor):
            self._note_marked_sizes(real, source)
            opened = self._open_tensor(real, source)
        else:
            opened = Object(kind)
        opened.real, opened.source = real, source
        if kind not in (tuple, frozenset, types.MethodType):
            self._objects[id(real)] = opened
        return opened

    def _note_marked_sizes(self, tensor: Any, source: Source) -> None:
        """Those of ``paddle.jit.marker.dynamic_dims``."""
        axes = getattr(tensor, _DYNAMIC_DIMS, ()) if type(tensor) is paddle.Tensor else ()
        for axis in axes:
            index = axis + tensor.ndim if axis < 0 else axis
            self.history.marked.add(source.attribute("shape").item(index))

    def _guard_type(self, value: Unread) -> type:
        cls = type(value.real)
        self._check_lasting(cls, value.source)
        self.guards.append(has_type(value.source, cls))
        value.cls = cls
        return cls

    def _check_lasting(self, cls: type, source: Source) -> None:
        if self.history.is_remade(source, cls):
            raise unsupported("a class that is made anew in each call")

    def _constant_guard(self, real: Any, source: Source) -> Guard | None:
        kind = type(real)
        if issubclass(kind, type):
            self._check_lasting(real, source)
        if kind in SCALARS:
            return equals(source, real)
        if kind is Marker:
            return is_same(source, real)
        if issubclass(kind, np.generic):
            steady = is_numpy_scalar(kind) and self.history.is_steady(source, real.tobytes())
            return equals(source, real) if steady else None
        if issubclass(kind, (*DTYPES, np.dtype)):
            return is_equal(source, real)
        if kind in PLACES:
            return holds("type({0}) is {1} and str({0}) == {2}", source, kind, str(real))
        if issubclass(kind, KNOWN_BY_IDENTITY) or _is_plain_builtin(real):
            return is_object(source, real)
        return None


def _own_member(cls: type, name: str) -> Any:
    return type.__dict__["__dict__"].__get__(cls).get(name, UNBOUND)


def _is_plain_builtin(real: Any) -> bool:
    """A compiled function, as opposed to a method that is bound to some object."""
    if type(real) is not types.BuiltinFunctionType:
        return type(real).__name__ in ("instancemethod", "_ArrayFunctionDispatcher", "_tuplegetter")
    owner = type(real.__self__)
    is_module = owner.__name__.startswith(("PyCapsule", "pybind11_detail")) or real.__self__ is None
    return is_module or issubclass(owner, types.ModuleType) or real.__name__ == "__new__"
