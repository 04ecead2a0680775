"""What extensions build on: handlers at translation time, and translations of their own."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import paddle

from sot_core import backends
from sot_core.errors import BreakGraphError
from sot_core.options import Options
from sot_core.reasons import Location, UnsupportedOperationBreak
from sot_core.runtime.continuations import Context
from sot_core.runtime.wrappers import translated_function, translated_layer
from sot_core.sir.graph import Statement
from sot_core.tracer import folding
from sot_core.tracer.frames import Frame
from sot_core.tracer.interpreter import Tracer
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Object, Tensor, Variable, unsupported
from sot_guards import is_object

F = TypeVar("F", bound=Callable[..., Any])


class Translation:
    """The translation under way. Its methods take the handles that a handler is given.

    Wherever a handle is expected, a plain constant will do as well.
    """

    def __init__(self, t: Tracer) -> None:
        self._t = t

    @property
    def location(self) -> Location:
        """The user's line that is being translated."""
        return self._t.location

    def type_of(self, handle: Any) -> type:
        """The type of the value, on which the translation is then guarded."""
        return self._t.type_of(self._value(handle))

    def constant(self, handle: Any) -> Any:
        """The real value, on which the translation is then guarded. A tensor breaks the graph."""
        value = self._t.look(self._value(handle))
        if isinstance(value, Tensor):
            return self._t.recorder.contents(value, "a translation-time function")
        return folding.to_real(self._t, value)

    def identity(self, handle: Any) -> Any:
        """The very object, such as a file, on which the translation is then guarded.

        One that the translated code has made does not exist yet, and breaks the graph.
        """
        value = self._t.look(self._value(handle))
        if not isinstance(value, Object):
            return self.constant(value)
        if not value.source:
            raise unsupported(f"the identity of a new {value.cls.__name__}")
        self._t.guards.append(is_object(value.source, value.real))
        return value.real

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Goes on with a translated call. The handler must return the result as it is."""
        callee = function if isinstance(function, Variable) else self._t.pin(function)
        return _Pending(self._t.call(callee, *map(self._value, args), **self._values(kwargs)))

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Adds a statement that computes tensors, and gives a handle on its result.

        The function is also called now, on made-up tensors, to learn what it returns.
        """
        values = [*map(self._value, args)], self._values(kwargs)
        return self._t.recorder.record(_name(function), function, *values, is_opaque=True)

    def record_effect(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Adds a statement that only looks at its arguments. It runs once in each call."""
        recorder, tensors = self._t.recorder, {}  # type: ignore[var-annotated]
        call = recorder.to_arguments([*map(self._value, args)], self._values(kwargs), tensors)
        statement = Statement(_name(function), function, *call, is_opaque=True)
        statement.grad_enabled, recorder.reads_modes = recorder.grad_enabled, True
        recorder.append(statement, tensors)

    def _value(self, item: Any) -> Variable:
        return item if isinstance(item, Variable) else folding.to_value(self._t, item)

    def _values(self, items: dict[str, Any]) -> dict[str, Variable]:
        return {name: self._value(item) for name, item in items.items()}


class _Pending:
    def __init__(self, outcome: Variable | Frame | None) -> None:
        self.outcome = outcome


def translates(function: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator: in translated code, ``handler(translation, *handles)`` replaces the function.

    The handler returns a constant or a handle. If it raises ``BreakGraphError``, the real function
    is called between two graphs; ``FallbackError`` gives the frame to CPython; and ``InnerError``
    reaches the user.
    """
    if not callable(function):
        raise TypeError(f"a callable is needed, not {type(function).__name__}")

    def register(handler: F) -> F:
        @handles(function)
        def run(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Outcome:
            t.is_portable = False  # The handler may read anything.
            translation = Translation(t)
            result = handler(translation, *args, **kwargs)
            return result.outcome if isinstance(result, _Pending) else translation._value(result)

        return handler

    return register


def disable(fn: F) -> F:
    """Never look inside ``fn``: the graph breaks, and it is called as it is."""
    fn, message = _with_identity(fn), f"{_name(fn)} is disabled"

    @translates(fn)
    def refuse(translation: Translation, /, *args: Any, **kwargs: Any) -> None:
        reason = UnsupportedOperationBreak(message)
        reason.hint = "Remove sot_core.disable to have it captured."
        raise BreakGraphError(reason)

    return fn


def allow_in_graph(fn: F) -> F:
    """Record each call of ``fn`` as one statement. It takes and returns tensors and constants."""
    fn = _with_identity(fn)
    translates(fn)(lambda translation, /, *args, **kwargs: translation.record(fn, *args, **kwargs))
    return fn


def translate_afresh(
    fn: Callable[..., Any],
    backend: backends.Choice | None = None,
    *,
    full_graph: bool = False,
    dynamic: bool | None = None,
    provisional: bool = False,
) -> Callable[..., Any]:
    """Like ``symbolic_translate(wait=True)``, with empty caches that go when the result does.

    Listeners therefore hear all about ``fn``, however often it has run before. If it is translated
    already, its own options apply, ``backend`` and ``dynamic`` where these are ``None``.

    If it is ``provisional``, the callees of frames that fall back are translated only until the
    program asks for a translation itself.
    """
    if not callable(fn):
        raise TypeError(f"a function, method or Layer is needed, not {type(fn).__name__}")
    if dynamic is not None and type(dynamic) is not bool:
        raise ValueError(f"dynamic must be one of None, True, False, not {dynamic!r}")
    own = _options_of(fn)
    backend = own.backend if backend is None else backends.resolve(backend)
    dynamic = own.dynamic if dynamic is None else dynamic
    # Starting at forward gives inputs the user's names, but would leave hooks out of the graph.
    is_plain_layer = isinstance(fn, paddle.nn.Layer) and not (
        fn._forward_pre_hooks or fn._forward_post_hooks
    )
    wrap: Any = translated_layer if is_plain_layer else translated_function
    options = own._replace(backend=backend, full_graph=full_graph, dynamic=dynamic, wait=True)
    return wrap(fn, Context(options, is_provisional=provisional))


def _options_of(fn: Any) -> Options:
    """A translated Layer has its context as an attribute, and a function in its closure."""
    holders = [getattr(fn, "_sot_context", None)]
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            holders.append(cell.cell_contents)
    found = (holder.options for holder in holders if type(holder) is Context)
    return next(found, Options())


def _with_identity(function: Any) -> Any:
    """A bound method is made anew at each look-up, so a function has to stand for it."""
    if not isinstance(function, types.MethodType):
        return function
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _name(function: Any) -> str:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{getattr(function, '__module__', None) or 'builtins'}.{name}"
