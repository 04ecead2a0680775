"""Functions that look at the state of the process: modules, warning filters and the like."""

from __future__ import annotations

import builtins
import contextvars
import functools
import importlib.util
import logging
import os
import sys
import threading
import warnings
import weakref
from typing import TYPE_CHECKING, Any

from sot_core.errors import BreakGraphError
from sot_core.reasons import SideEffectBreak
from sot_core.tracer.containers import table_of
from sot_core.tracer.folding import to_real
from sot_core.tracer.frames import Place
from sot_core.tracer.lifetimes import is_held
from sot_core.tracer.polyfills import protocol
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.stubs import called_from
from sot_core.tracer.values import NONE, Constant, Object, Variable, unsupported
from sot_guards import result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer


def observer(*functions: Any) -> None:
    """Registers functions that only read some state, so that a guard can call them again."""
    for function in functions:
        handles(function)(functools.partial(observe, function))


def observe(function: Any, t: Tracer, /, *args: Variable) -> Variable:
    reals, operands = [], []
    for arg in map(t.look, args):
        existed = isinstance(arg, Object) and arg.source
        reals.append(t.real_of(arg) if existed else to_real(t, arg))
        operands.append(existed or reals[-1])
    try:
        found = function(*reals)
    except Exception:
        raise unsupported(f"{function.__name__} with these arguments") from None
    return t.read(found, result_of(function, *operands))


observer(threading.get_ident, sys.getrecursionlimit, os.getpid, type.mro)


@handles(os.getenv)
def _getenv(t: Tracer, /, key: Variable, default: Variable = NONE) -> Outcome:
    return observe(os.getenv, t, key, default)


@handles(functools.singledispatch(len).dispatch.__code__)
def _dispatch(t: Tracer, dispatch: Variable, cls: Variable, /) -> Outcome:
    """Asked again with the guards, which so notice a new registration."""
    return observe(protocol.call_for_answer, t, dispatch, cls)


@handles(logging.getLogger)
def _get_logger(t: Tracer, /, name: Variable = NONE) -> Outcome:
    logger = observe(_existing_logger, t, name)
    if t.is_singleton(logger, None):
        t.breaks_for_now = True
        raise unsupported("making a logger")
    return logger


def _existing_logger(name: str | None) -> logging.Logger | None:
    if not name or name == logging.root.name:
        return logging.root
    found = logging.root.manager.loggerDict.get(name)
    return found if isinstance(found, logging.Logger) else None


@handles(warnings.warn)
def _warn(
    t: Tracer,
    /,
    message: Variable,
    category: Variable = NONE,
    stacklevel: Variable = Constant(1),
) -> Outcome:
    """A warning that is only shown is a side effect like any other."""
    frames, level, kind = t.visible_frames, max(to_real(t, stacklevel), 1), to_real(t, category)
    kind = UserWarning if kind is None else kind
    is_plain = t.type_of(message) is str and isinstance(kind, type) and issubclass(kind, Warning)
    if not is_plain or level > len(frames) or t.is_singleton(t.observe(_may_raise, kind), True):
        raise BreakGraphError(SideEffectBreak("this warning needs the real call"))
    origin = frames[-level]
    t.effects.append((_warn_from, Constant(origin.place), origin.namespace, message, category))
    # The list of ``catch_warnings(record=True)`` is one that the program may go on to read.
    recorder = getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)
    t.must_end |= type(recorder) is list and is_held(recorder, t.frames)
    return NONE


def _may_raise(category: type[Warning]) -> bool:
    for action, text, kind, module, line in warnings.filters:
        if issubclass(category, kind) and (action == "error" or not (text or module or line)):
            return action == "error"
    return warnings.defaultaction == "error"  # type: ignore[attr-defined]


def _warn_from(place: Place, namespace: dict[str, Any], *args: Any) -> None:
    function, arguments, _ = called_from([(place, namespace)], (warnings.warn, args, {}))
    function(*arguments)


@handles(builtins.__import__)
def _import(
    t: Tracer,
    name: Variable,
    scope: Variable = NONE,
    _: Variable = NONE,
    names: Variable = NONE,
    level: Variable = Constant(0),
    /,
) -> Outcome:
    """An import of what is already loaded only reads ``sys.modules``."""
    path, wanted, dots = to_real(t, name), to_real(t, names), to_real(t, level)
    if dots:
        package = to_real(t, table_of(t, scope).get("__package__") or NONE)
        if not package or dots > package.count(".") + 1:
            raise unsupported("this relative import")
        path = importlib.util.resolve_name("." * dots + path, package)
    module = sys.modules.get(path)
    is_loading = getattr(getattr(module, "__spec__", None), "_initializing", False)
    if module is None or is_loading or not all(each in vars(module) for each in wanted or ()):
        raise unsupported(f"importing {path}")
    modules = table_of(t, t.pin(sys.modules))
    return modules.get(path) and modules.get(path if wanted or dots else path.partition(".")[0])


@handles(importlib.import_module)
def _import_module(t: Tracer, /, name: Variable) -> Outcome:
    return _import(t, name, NONE, NONE, Constant(("__name__",)))


@handles(contextvars.ContextVar.get)
def _context_variable(t: Tracer, variable: Variable, default: Variable | None = None, /) -> Outcome:
    variable = t.look(variable)
    assert isinstance(variable, Object) and variable.source
    try:
        if default is None:
            return t.read(variable.real.get(), variable.source.apply(contextvars.ContextVar.get))
    except LookupError:
        raise unsupported("a context variable without a value") from None
    found = t.read(variable.real.get(...), variable.source.apply(contextvars.ContextVar.get, ...))
    return default if t.is_singleton(found, ...) else found


@handles(weakref.ref.__call__)
def _dereference(t: Tracer, reference: Variable, /) -> Outcome:
    reference = t.look(reference)
    if not (isinstance(reference, Object) and reference.source):
        raise unsupported("a new weak reference")
    return t.read(
        weakref.ref.__call__(reference.real), reference.source.apply(weakref.ref.__call__)
    )
