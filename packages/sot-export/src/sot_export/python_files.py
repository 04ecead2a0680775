"""Writes each graph as a Python file, with an ``.npz`` beside it."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sot_core import Graph, events, listen, translate_afresh
from sot_export.errors import ExportError, check_arguments
from sot_export.files import PathLike, publish, staging
from sot_export.source import Module, module_of


def export(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    directory: PathLike,
    dynamic: bool | None = None,
) -> list[Path]:
    """Calls ``fn`` once, and writes one Python file for each of its graphs, or none at all.

    Args:
        fn: A function, method or Layer, translated or not.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        directory: Where the files go. Those that are there already stay as they are.
        dynamic: ``True`` makes sizes and numbers symbols, as in ``symbolic_translate``.

    Returns:
        The paths of the Python files, in the order in which their graphs first ran.
    """
    check_arguments(args)
    folder = Path(directory)
    modules: list[Module] = []
    failures: list[ExportError] = []

    def prepare(graph: Graph, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Raised later: the function must not catch it, and an error of its own comes first.
        try:
            modules.append(module_of(graph, inputs))
        except ExportError as error:
            failures.append(error)
        return graph.replay

    translate_afresh(fn, prepare, dynamic=dynamic)(*args, **(kwargs or {}))
    if failures:
        raise failures[0]
    return _write(modules, folder)


@contextlib.contextmanager
def export_guard(directory: PathLike) -> Iterator[list[Path]]:
    """Writes each graph that is translated inside it, and gives a list of the paths so far.

    A graph that cannot be exported warns, and still runs.
    """
    folder = Path(directory).absolute()
    paths = _write([], folder)

    def on_event(event: events.Event) -> None:
        if isinstance(event, events.Translated) and event.graph:
            with _failure_as_warning(event.graph):
                paths.extend(_write([module_of(event.graph, event.example_inputs)], folder))

    with listen(on_event):
        yield paths


def write_graph(graph: Graph, example_inputs: Sequence[Any], folder: PathLike) -> Path | None:
    """Writes one graph that has yet to run on these inputs. ``SOT_EXPORT`` calls this.

    A graph that cannot be exported warns, and gives ``None``. A bad folder raises.
    """
    modules = []
    with _failure_as_warning(graph):
        modules.append(module_of(graph, example_inputs))
    return next(iter(_write(modules, Path(folder))), None)


@contextlib.contextmanager
def _failure_as_warning(graph: Graph) -> Iterator[None]:
    try:
        yield
    except ExportError as error:
        warnings.warn(f"A graph of {graph.name} was not exported. {error}", stacklevel=3)


def _write(modules: Sequence[Module], folder: Path) -> list[Path]:
    paths = []
    with staging(folder) as scratch, contextlib.ExitStack() as undo:
        for index, module in enumerate(modules):
            code, data = scratch / f"{index}.code", scratch / f"{index}.data"
            code.write_text(module.source, "utf-8")
            with data.open("wb") as file:
                np.savez(file, **module.arrays)
            # The number also keeps a graph called "numpy" from shadowing the module.
            for number in itertools.count():
                path = folder / f"{module.name}_{number}.py"
                # The data goes first, so that a Python file is never there without it.
                if publish({data: path.with_suffix(".npz"), code: path}):
                    break
            undo.callback(path.with_suffix(".npz").unlink)
            undo.callback(path.unlink)
            paths.append(path)
        undo.pop_all()
    return paths
