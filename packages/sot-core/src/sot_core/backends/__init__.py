"""Backends turn a graph into something that runs it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Union

from sot_core import events, settings
from sot_core.backends.custom import CustomGraph
from sot_core.backends.native import Keeper, NativeGraph
from sot_core.backends.native.frozen import thaw
from sot_core.options import Options
from sot_core.plugins import entry_point, entry_points
from sot_core.sir.control import inner_statements
from sot_core.sir.graph import Graph, Runner, Value

__all__ = ["Choice", "compile_graph", "get_backend", "register_backend", "resolve", "thaw"]

Backend = Callable[[Graph, Sequence[Any]], Runner]
Choice = Union[str, Backend]

_GROUP = "sot_core.backends"
_BUILT_IN = ("auto", "native", "paddle", "replay")
_registered: dict[str, Backend] = {}


class Runnable(Protocol):
    @property
    def run(self) -> Runner:
        """Read anew for each call: it changes when code is ready, or is demoted."""


def register_backend(name: str, backend: Backend | None = None) -> Any:
    """Makes ``backend=name`` stand for the callable. With a name alone, it is a decorator."""
    if not isinstance(name, str) or name in _BUILT_IN:
        raise ValueError(f"a backend's name must be a string other than {', '.join(_BUILT_IN)}")
    if backend is None:
        return functools.partial(register_backend, name)
    if not callable(backend):
        raise TypeError(f"a backend must be callable, not {type(backend).__name__}")
    _registered[name] = backend
    return backend


def get_backend(backend: Choice) -> Backend:
    """Any choice of ``backend=`` as a callable, which has compiled by the time that it returns."""
    choice = resolve(backend)
    if callable(choice):
        return choice

    def compile_now(graph: Graph, example_inputs: Sequence[Any]) -> Runner:
        compiled = compile_graph(graph, example_inputs, Options(choice, wait=True))
        return lambda *inputs: compiled.run(*inputs)

    return compile_now


def resolve(backend: Choice) -> Choice:
    """The name of a built-in backend, or a callable."""
    if not isinstance(backend, str):
        if callable(backend):
            return backend
    elif backend in _BUILT_IN:
        return backend
    elif found := _registered.get(backend) or entry_point(_GROUP, backend):
        return found
    choices = ", ".join(sorted({*_BUILT_IN, *_registered, *entry_points(_GROUP)}))
    kind = ValueError if isinstance(backend, str) else TypeError
    raise kind(f"backend must be a callable or one of {choices}, not {backend!r}")


def compile_graph(
    graph: Graph, example_inputs: Sequence[Any], options: Options, keep: Keeper | None = None
) -> Runnable:
    backend = options.backend
    if callable(backend):
        return CustomGraph(graph, example_inputs, backend, getattr(backend, "__name__", "custom"))
    if inner := [each for outer in graph.statements for each in inner_statements(outer)]:
        events.count(ops=len(inner))
    if why := why_replayed(graph, backend):
        events.emit(events.Compiled(graph, "replay", replayed=dict.fromkeys(graph.statements, why)))
        return types.SimpleNamespace(run=graph.replay)
    if backend == "paddle":
        from sot_core.backends.static import compile_static

        return types.SimpleNamespace(run=compile_static(graph, example_inputs))
    return NativeGraph(graph, options, keep=keep)


def why_replayed(graph: Graph, backend: str) -> str | None:
    """Why a built-in backend leaves the whole graph to replay, if it does."""
    if backend == "replay":
        return 'backend="replay" was chosen'
    if len(graph.statements) < settings.MIN_GRAPH_SIZE.get():
        return "the graph is smaller than MIN_GRAPH_SIZE"
    if backend == "paddle":
        return None
    values = [*graph.inputs, *(value for each in graph.statements for value in each.outputs)]
    places = {value.meta.place for value in values if isinstance(value, Value)}
    if not places <= {"cpu", "numpy", "unset"}:
        return "the native backend compiles only for the CPU"
    return "the native backend does not compile under auto_cast" if graph.autocast else None
