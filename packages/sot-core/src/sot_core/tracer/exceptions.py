"""What raising does to an exception: its context and its traceback."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sot_core.tracer.fields import get_field, set_field
from sot_core.tracer.frames import Author, Frame
from sot_core.tracer.stubs import traceback_entry
from sot_core.tracer.values import NONE, TRUE, Constant, Object, Variable, error

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


def being_handled(t: Tracer) -> Variable:
    handled = (frame.handled for frame in reversed(t.frames) if frame.handled is not NONE)
    return next(handled, t.callers_exception)


def set_context(t: Tracer, exception: Variable) -> None:
    raised, context = t.look(exception), being_handled(t)
    assert isinstance(raised, Object)
    if context is t.callers_exception and not raised.source and "__context__" not in raised.fields:
        # Whatever the caller is handling, be it nothing, is right. That needs no guard.
        raised.fields["__context__"] = context
        return
    if t.is_singleton(context, None):
        return
    link = t.look(context)
    t.identify(link, raised)
    if link is raised:
        return
    chain = set()
    while isinstance(link, Object) and link not in chain:
        chain.add(link)
        following = t.look(get_field(t, link, "__context__") or NONE)
        if following is raised:
            set_field(t, link, "__context__", NONE)
            break
        link = following
    set_field(t, raised, "__context__", context)


def extend_traceback(t: Tracer, exception: Variable, frame: Frame) -> None:
    if frame.author is not Author.TRANSLATOR:
        raised = t.look(exception)
        rest = get_field(t, raised, "__traceback__")
        recipe = (traceback_entry, Constant(frame.place), frame.namespace, rest)
        set_field(t, raised, "__traceback__", Object(types.TracebackType, recipe=recipe))


def name_attribute(exception: Variable, owner: Variable, name: str) -> None:
    """From Python 3.10, an ``AttributeError`` learns what was asked for, for "Did you mean"."""
    if not isinstance(exception, Object) or exception.source:
        return
    if issubclass(exception.cls, AttributeError) and hasattr(AttributeError, "obj"):
        exception.fields = {"name": Constant(name), "obj": owner, **exception.fields}


def generator_leak(t: Tracer, stop: Variable) -> Variable:
    leak = error(RuntimeError, "generator raised StopIteration").exception
    assert isinstance(leak, Object)
    leak.fields |= {"__cause__": stop, "__context__": stop, "__suppress_context__": TRUE}
    return leak


def unbound(frame: Frame, slot: int) -> Variable:
    name = frame.program.slots[slot]
    is_free = name in frame.program.code.co_freevars
    return _as_cpython_raises(_read_unbound_free if is_free else _read_unbound_local, name)


def undefined(name: str) -> Variable:
    return _as_cpython_raises(lambda: placeholder, name)  # type: ignore[name-defined]  # noqa: F821


def _as_cpython_raises(mistake: Callable[[], Any], name: str) -> Variable:
    """Makes the same mistake for real, as its wording differs between Pythons."""
    try:
        mistake()
    except NameError as real:
        made = error(type(real), real.args[0].replace("placeholder", name)).exception
        if getattr(real, "name", None):
            made.fields["name"] = Constant(name)  # type: ignore[attr-defined]
        return made
    raise AssertionError("the mistake raised nothing")


def _read_unbound_local() -> Any:
    return placeholder  # type: ignore[has-type, used-before-def]  # noqa: F821
    placeholder = None  # noqa: F841


def _read_unbound_free() -> Any:
    return (lambda: placeholder)()  # type: ignore[has-type]
    placeholder = None
