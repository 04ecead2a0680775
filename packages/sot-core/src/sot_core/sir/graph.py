"""The graph: a straight line of calls to Paddle, in the order in which eager mode makes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sot_compiler.ir.symbols import Expr, Size, Symbol, symbols_in
from sot_core.sir.facts import Facts, facts_of

Runner = Callable[..., Sequence[Any]]
"""A function from a graph's inputs to its outputs."""


class Meta(NamedTuple):
    """All that is known of a tensor. Strides are not: any tensor may be a strided view."""

    shape: tuple[Size, ...]
    dtype: str
    """As NumPy and Paddle spell it, such as "float32", "bfloat16" or "bool"."""
    stop_gradient: bool = True
    place: str = "cpu"
    """As ``paddle.set_device`` spells it, or "numpy" for an input that is a NumPy array."""

    def __str__(self) -> str:
        grad = "" if self.stop_gradient else ", grad"
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]{grad}"


@dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph."""

    meta: Meta
    name: str = ""
    """An identifier, unique in the graph."""
    base: Value | None = None
    """The value that owns the storage, if this one may be a view of it, or be that very tensor."""
    origin: str = ""
    """For an input, where it came from in the user's names, such as ``self.fc.weight``."""
    is_weight: bool = False
    """For an input, whether it is a layer's parameter or buffer."""

    @property
    def storage(self) -> Value:
        """The owner of the storage. Distinct inputs may still overlap when the graph runs."""
        return self.base or self

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class Statement:
    """``result = function(*args, **kwargs)``.

    Arguments and the result are constants, values and symbolic numbers, nested in lists, tuples,
    dicts and slices.
    """

    name: str
    """The public dotted name, such as "paddle.sin" or "paddle.Tensor.__add__"."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    grad_enabled: bool = True
    mutates: tuple[Value, ...] = ()
    """Arguments whose contents, shape or gradient flag the call changes."""
    updates: tuple[tuple[Value, Value], ...] = ()
    """``(old, new)``: one tensor object, known as ``new`` from here on as its meta changed."""
    returns_argument: dict[Value, Value] = field(default_factory=dict)
    """For each result that is the very tensor object of an argument, that argument."""
    is_random: bool = False
    """It draws from Paddle's generator, so it keeps its turn even if its result is unused."""
    is_fallible: bool = False
    """It may raise, depending on the contents of its arguments."""
    is_opaque: bool = False
    """It may do anything, such as print. It runs exactly once per call, in its turn."""
    filename: str = ""
    lineno: int = 0
    measures: tuple[Symbol, ...] = ()
    """The sizes of its results that only running it tells. Only SOT's own backends get these."""
    drawn_names: int = 0
    """How many automatic tensor names the call uses up."""
    expects: tuple[Expr, ...] = ()
    """What later statements assume of its ``measures``. The graph raises unless that holds."""

    # Every stage asks for the inputs, so they are kept, with the arguments that they are among.
    _inputs = (None, None, [])  # type: ignore[var-annotated]

    @property
    def facts(self) -> Facts:
        return facts_of(self.name)

    @property
    def inputs(self) -> list[Value]:
        args, kwargs, values = self._inputs
        if args is not self.args or kwargs is not self.kwargs:
            found: list[Any] = []
            _collect(self.args, found)
            _collect(self.kwargs.values(), found)
            values = [leaf for leaf in found if type(leaf) is Value]
            self._inputs = self.args, self.kwargs, values  # type: ignore[assignment]
        return values.copy()

    @property
    def outputs(self) -> list[Value]:
        if type(self.result) is Value and not self.updates:
            return [self.result]
        returned = [leaf for leaf in leaves(self.result) if isinstance(leaf, Value)]
        return returned + [new for _, new in self.updates]

    @property
    def shapes(self) -> list[tuple[Size, ...]]:
        return [value.meta.shape for value in self.outputs]

    def holder_of(self, symbol: Symbol) -> tuple[Value, int]:
        """A result that has one of its ``measures`` as a size, and the axis."""
        sizes = ((v, axis, size) for v in self.outputs for axis, size in enumerate(v.meta.shape))
        return next((value, axis) for value, axis, size in sizes if repr(size) == symbol.name)

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        targets = ", ".join(f"{value}: {value.meta}" for value in self.outputs)
        call = f"{self.name}({', '.join(arguments)})"
        return f"{targets} = {call}" if targets else call


@dataclass(eq=False)
class Graph:
    """A function from ``inputs`` to ``outputs``.

    A symbol is an input of its own only if it is not a size of some input tensor, or measured.
    """

    inputs: tuple[Value | Symbol, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Value, ...]
    name: str = "graph"
    grad_enabled: bool = True
    """The gradient mode that the graph is called in, and leaves behind."""
    autocast: bool = False
    """Whether it is called inside ``paddle.amp.auto_cast``."""
    assumptions: tuple[Expr, ...] = field(default=(), repr=False)
    """Conditions on the symbols that hold whenever the graph is called."""

    @functools.cached_property
    def replay(self) -> Callable[..., tuple[Any, ...]]:
        """``replay(*inputs)`` runs the statements eagerly and returns the outputs."""
        from sot_core.sir.replay import replay_of

        return replay_of(self)

    def rehearsal(self, inputs: Sequence[Any]) -> AbstractContextManager[list[Any]]:
        """Gives stand-ins for the inputs, on which the graph can run and leave no trace.

        Writes and gradients stop at the stand-ins, and the random generator is put back.
        """
        from sot_core.sir.rehearsal import rehearse

        return rehearse(self, inputs)

    def size_symbols(self) -> dict[str, tuple[int, int]]:
        """For each symbol that is an input's size, by name: that input's index, and the axis."""
        found: dict[str, tuple[int, int]] = {}
        for index, value in enumerate(self.inputs):
            if not isinstance(value, Value):
                continue
            for axis, size in enumerate(value.meta.shape):
                if isinstance(size, Symbol):
                    found.setdefault(size.name, (index, axis))
        return found

    def check(self) -> None:
        """Raises ``ValueError`` unless every name is defined once, and before it is used."""
        defined = set(self.size_symbols())

        def define(value: Value | Symbol) -> None:
            if value.name in defined or not value.name.isidentifier():
                raise ValueError(f"{value.name!r} is defined twice, or is no identifier")
            defined.add(value.name)

        def use(structure: Any, user: object) -> None:
            for leaf in leaves(structure):
                for part in [leaf] if isinstance(leaf, Value) else symbols_in(leaf):
                    if part.name not in defined:
                        raise ValueError(f"{part} is not defined before {user}")

        for value in self.inputs:
            define(value)
        for statement in self.statements:
            # One mask may select from several tensors, and each of those measures its count.
            defined.update(symbol.name for symbol in statement.measures)
            use((statement.args, statement.kwargs, statement.shapes), statement)
            for value in statement.outputs:
                define(value)
        use(self.outputs, "the return")

    def __str__(self) -> str:
        lines = [f"graph {self.name}("]
        for value in self.inputs:
            if isinstance(value, Value):
                comment = f"  # {value.origin}" if value.origin else ""
                lines.append(f"    {value}: {value.meta},{comment}")
            else:
                lines.append(f"    {value}: {type(value.hint).__name__},")
        lines.append("):")
        lines += [f"    {each}  # {each.filename}:{each.lineno}" for each in self.statements]
        return "\n".join([*lines, f"    return {', '.join(map(repr, self.outputs))}".rstrip()])


def free_symbols(statements: Iterable[Statement], known: Container[str] = ()) -> list[Symbol]:
    """Those that the statements use before any of them has measured it."""
    free: dict[str, Symbol] = {}
    measured: set[str] = set()
    for statement in statements:
        used = leaves((statement.args, statement.kwargs, [v.meta.shape for v in statement.inputs]))
        for numbers in (used, leaves(statement.shapes)):
            symbols = symbols_in(tuple(leaf for leaf in numbers if isinstance(leaf, Expr)))
            free |= {s.name: s for s in symbols if s.name not in measured and s.name not in known}
            measured.update(each.name for each in statement.measures if each.name not in free)
    return list(free.values())


def renamed(statement: Statement, values: Mapping[Value, Value]) -> Statement:
    """The same call with other values."""

    def swap(part: Any) -> Any:
        return map_leaves(lambda leaf: values[leaf] if isinstance(leaf, Value) else leaf, part)

    parts = ("args", "kwargs", "result", "mutates", "updates")
    return replace(
        statement,
        **{name: swap(getattr(statement, name)) for name in parts},
        returns_argument=dict(swap(list(statement.returns_argument.items()))),
    )


# A failing `isinstance` is slow, and translation asks very often.
_COMMON_LEAVES = frozenset({Value, Expr, Symbol, int, bool, float, str, type(None)})


def leaves(structure: Any) -> list[Any]:
    """Everything inside nested lists, tuples, dicts and slices."""
    found: list[Any] = []
    _collect((structure,), found)
    return found


def _collect(items: Iterable[Any], found: list[Any]) -> None:
    for item in items:
        kind = type(item)
        if kind is tuple or kind is list:
            _collect(item, found)
        elif kind in _COMMON_LEAVES or not isinstance(item, (list, tuple, dict, slice)):
            found.append(item)
        elif isinstance(item, slice):
            _collect((item.start, item.stop, item.step), found)
        else:
            _collect(item.values() if isinstance(item, dict) else item, found)


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """The same structure, with ``function(leaf)`` in place of each leaf."""
    if type(structure) in _COMMON_LEAVES:
        return function(structure)
    if isinstance(structure, (list, tuple)):
        items = [map_leaves(function, item) for item in structure]
        return getattr(structure, "_make", type(structure))(items)
    if isinstance(structure, dict):
        return {key: map_leaves(function, item) for key, item in structure.items()}
    if isinstance(structure, slice):
        return slice(*map_leaves(function, (structure.start, structure.stop, structure.step)))
    return function(structure)
