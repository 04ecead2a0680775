"""Continuations: the places at which a segment can begin, each with a cache of its own.

A continuation's *state* is one flat list. At a function's entry, it is the function and its
parameters. Anywhere else it is, for each frame, the globals, the exception being handled, the
slots and the stack; and then whatever has just arrived.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sot_core.bytecode.instructions import UNBOUND
from sot_core.options import Options
from sot_core.reasons import Location
from sot_core.runtime.investment import Account, Refusals
from sot_core.signals import is_from_signal
from sot_core.tracer import budgets, calls, lifetimes
from sot_core.tracer.fields import get_field
from sot_core.tracer.frames import Author, Frame, Place, author_of, program_of
from sot_core.tracer.history import History
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.values import NONE, Constant, Variable
from sot_guards import Cache, argument

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Arrival(enum.Enum):
    NOTHING = "the innermost frame simply goes on"
    RESULT = "its last instruction has given a result"
    ERROR = "its last instruction has raised"


class Context:
    """All that has been translated with one choice of options."""

    requests = 0
    """How often the program has asked for something to be translated."""

    def __init__(self, options: Options, *, is_provisional: bool = False) -> None:
        self.options = options
        self._requests_before = Context.requests if is_provisional else None
        self.entries: dict[int, FunctionEntry] = {}
        """By the identity of the code: code objects from different files can compare equal."""
        self.recursions: collections.Counter[Place] = collections.Counter()
        """How many continuations inside a recursion have been translated from each place."""
        self.break_depths: dict[Place, set[int]] = {}
        """At which depths of a recursion each place has broken the graph."""
        self._continuations: dict[tuple[tuple[Place, ...], Arrival], Continuation] = {}
        self.runs_here = options.runs_here
        self.has_own_backend = options.runs_here or hasattr(options.backend, "makes_bundles")
        """Other backends know nothing of measured sizes and branches, so those break the graph."""
        self.may_select, self._small_selections = True, 0

    def note_small_selection(self) -> None:
        """Each has CPython redo a segment. If that keeps happening, a break is quicker."""
        self._small_selections += not self.options.full_graph
        self.may_select = self._small_selections < budgets.SMALL_SELECTIONS

    @property
    def is_superseded(self) -> bool:
        """Whether it was only standing in until the program asked for a translation itself."""
        return self._requests_before not in (None, Context.requests)

    @property
    def has_breaks(self) -> bool:
        return bool(self._continuations)

    def entry(self, function: types.FunctionType) -> FunctionEntry:
        key = id(function.__code__)
        return self.entries.get(key) or self.entries.setdefault(key, FunctionEntry(self, function))

    def continuation(self, places: tuple[Place, ...], arrival: Arrival) -> Continuation | None:
        """``None`` if no frame is left."""
        key = places, arrival
        if not places or key in self._continuations:
            return self._continuations.get(key)
        return self._continuations.setdefault(key, Continuation(self, places, arrival))

    def clear(self) -> None:
        self.entries.clear()
        self._continuations.clear()
        self.recursions.clear()
        self.break_depths.clear()
        self.may_select, self._small_selections = True, 0


_shared: dict[tuple[Any, ...], Context] = {}


def shared_context(options: Options) -> Context:
    """Wrappers with the same options share their caches."""
    try:
        hash(key := tuple(options))
    except TypeError:
        key = (id(options.backend), *options[1:])
    return _shared.get(key) or _shared.setdefault(key, Context(options))


def clear_shared_contexts() -> None:
    for context in list(_shared.values()):
        context.clear()


class Continuation:
    def __init__(self, context: Context, places: tuple[Place, ...], arrival: Arrival) -> None:
        self.context, self.places, self.arrival = context, places, arrival
        self.is_being_translated = False
        self.refused = Refusals()
        self.start_afresh()

    def start_afresh(self) -> None:
        self.cache: Cache[Callable[..., Any]] = Cache(budgets.TRANSLATIONS, reraises=is_from_signal)
        self.history = History()
        self.account = Account(is_patient=self.context.options.wait)
        self.reported: set[str] = set()
        """The reasons for which it has fallen back at run time, so that each is told once."""

    @property
    def location(self) -> Location:
        visible = [place for place in self.places if place.author is not Author.TRANSLATOR]
        return (visible or self.places)[-1].location

    @functools.cached_property
    def spans(self) -> list[tuple[Place, int]]:
        """Each frame, with the index at which it begins in the state."""
        spans, start = [], 0
        for place in self.places:
            spans.append((place, start))
            start += 2 + len(place.program.slots) + place.depth
        return spans

    @functools.cached_property
    def handled_at(self) -> int | None:
        """Where the state holds the innermost exception that is being handled, if any is."""
        return next((start + 1 for place, start in self.spans[::-1] if place.is_handling), None)

    @property
    def is_guarded(self) -> bool:
        """Whether an exception would reach a handler in any of the frames."""
        return any(place.is_guarded for place in self.places)

    @property
    def frames_end(self) -> int:
        """Where the state's frames end, and what has arrived begins."""
        place, start = self.spans[-1]
        return start + 2 + len(place.program.slots) + place.depth

    def flatten(self, state: Sequence[Any]) -> list[Any]:
        """The state in the form that holds frames."""
        return list(state)

    def load(self, t: Tracer, state: Sequence[Any]) -> None:
        """Gives a new tracer its frames."""
        values = [t.read(state[i], argument(i, name)) for i, name in enumerate(self._names())]
        self.history.fresh_results = frozenset(value.source for value in values)
        t.watched_objects = [real for real in state if lifetimes.has_visible_end(real)]
        for place, start in self.spans:
            count = len(place.program.slots)
            namespace, handled, *rest = values[start : start + 2 + count + place.depth]
            scope = Constant(namespace.real) if place.author is Author.TRANSLATOR else namespace
            frame = Frame(place.program, scope, [*rest[:count]], place.author)
            frame.index, frame.stack = place.position, [*rest[count:]]
            frame.handled = handled if place.is_handling else NONE
            t.frames.append(frame)
        if self.arrival is Arrival.RESULT:
            t.frames[-1].stack.append(values[-1])
        elif self.arrival is Arrival.ERROR:
            t.throw(values[-1], chain=False)

    def _names(self) -> Iterator[str]:
        for place in self.places:
            yield from ("globals()", "<exception>", *place.program.slots)
            yield from ["<operand>"] * place.depth
        if self.arrival is not Arrival.NOTHING:
            yield f"<{self.arrival.name.lower()} of line {self.location.lineno}>"


class FunctionEntry(Continuation):
    """The start of a function."""

    def __init__(self, context: Context, function: types.FunctionType) -> None:
        code = self.code = function.__code__
        author = author_of(code, function.__globals__)
        super().__init__(context, (Place(program_of(code), 0, 0, author, False),), Arrival.NOTHING)
        is_plain = not (code.co_kwonlyargcount or code.co_flags & _VARIADIC)
        self.plain_count = code.co_argcount if is_plain else -1
        """How many positional arguments are the parameters just as they come."""

    def bind(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The parameters, bound by CPython itself."""
        binder = types.FunctionType(self._binder, {}, None, function.__defaults__)
        binder.__kwdefaults__ = function.__kwdefaults__
        return binder(*args, **kwargs)

    @functools.cached_property
    def _binder(self) -> types.CodeType:
        code = self.code
        variadic = code.co_flags & _VARIADIC
        count = code.co_argcount + code.co_kwonlyargcount + bin(variadic).count("1")
        names = "".join(f"p{index}, " for index in range(count))
        template: types.CodeType = eval(f"lambda {names}: ({names})").__code__
        return template.replace(
            co_argcount=code.co_argcount,
            co_posonlyargcount=code.co_posonlyargcount,
            co_kwonlyargcount=code.co_kwonlyargcount,
            co_flags=template.co_flags | variadic,
            co_varnames=code.co_varnames[:count],
        )

    def flatten(self, state: Sequence[Any]) -> list[Any]:
        function, *parameters = state
        cells = function.__closure__ or ()
        unbound = [UNBOUND] * (len(self.places[0].program.slots) - len(parameters) - len(cells))
        return [function.__globals__, None, *parameters, *unbound, *cells]

    def load(self, t: Tracer, state: Sequence[Any]) -> None:
        code, author = self.code, self.places[0].author
        names = (code.co_name, *code.co_varnames)
        values = [t.read(real, argument(i, names[i])) for i, real in enumerate(state)]
        t.parameters = frozenset(values)
        function = t.look(values[0])
        namespace: Variable = Constant(state[0].__globals__)
        if author is not Author.TRANSLATOR:
            namespace = get_field(t, function, "__globals__", label="globals()") or NONE
        t.frames.append(calls.enter(t, function, code, values[1:], namespace, author))
