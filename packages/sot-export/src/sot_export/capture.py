"""Captures a function as one graph of its arguments, in which the free axes are symbols."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_core import (
    BreakGraphError,
    Graph,
    Value,
    allow_dynamic_shape_guard,
    leaves,
    translate_afresh,
)
from sot_export.errors import ExportError, error_at, summary

Axis = tuple[int, int]
"""An argument's index, and one of its axes."""

_MOST_COMBINED = 3
"""With more free sizes than this, a size is 1 either alone or together with all the others."""


@dataclasses.dataclass
class Call:
    """One call of the function. It has changed none of its tensors."""

    args: list[Any]
    graph: Graph
    inputs: Sequence[Any]
    results: list[Any]
    """The tensors that the function returned, out of any containers."""
    outputs: list[Value | None]
    """The graph's value for each result, unless the graph neither made nor changed it."""


def tensors_in(structure: Any) -> list[Any]:
    return [leaf for leaf in leaves(structure) if isinstance(leaf, paddle.Tensor)]


def free_axes(args: Sequence[Any], dynamic_axes: Mapping[int, Sequence[int]] | None) -> list[Axis]:
    if not isinstance(dynamic_axes, (Mapping, type(None))):
        raise TypeError(f"dynamic_axes must be a dict such as {{0: [0]}}, not {dynamic_axes!r}")
    found = []
    for index, axes in (dynamic_axes or {}).items():
        if type(index) is not int or not 0 <= index < len(args):
            raise ValueError(f"dynamic_axes names argument {index!r}, but there are {len(args)}")
        if not isinstance(args[index], paddle.Tensor):
            raise ValueError(f"dynamic_axes names argument {index}, which is not a tensor")
        rank = args[index].ndim
        for axis in [axes] if isinstance(axes, int) else axes:
            if type(axis) is not int or not -rank <= axis < rank:
                raise ValueError(
                    f"dynamic_axes names axis {axis!r} of argument {index}, which has {rank} axes"
                )
            found.append((index, axis % rank))
    return sorted(set(found))


def capture(
    fn: Callable[..., Any], args: Sequence[Any], axes: Sequence[Axis], *, for_bundle: bool = False
) -> list[Call]:
    """Calls of ``fn``, on the arguments and then at other sizes. The last graph is general.

    Only a graph for a bundle may have branches, loops and sizes that come from data.
    """
    new_capturer = functools.partial(_Capturer, fn, for_bundle=for_bundle)
    # A tensor that is passed twice has to be two inputs of the model.
    args = _detached(args)
    with _evaluating(fn), paddle.no_grad(), allow_dynamic_shape_guard(True):
        first = new_capturer()(args)
        if not axes:
            return [first]
        # A size becomes a symbol when it changes, so exactly the free ones are changed.
        capturer = new_capturer()
        return [capturer(args), capturer(_resized(args, _other_sizes(new_capturer, args, axes)))]


def capture_at_one(
    fn: Callable[..., Any], calls: Sequence[Call], axes: Sequence[Axis]
) -> Iterator[tuple[Call, list[Axis]]]:
    """Calls in which some free sizes are 1, with the axes that are still free.

    Sizes that the general graph serves are left out, and so are those at which ``fn`` fails.
    """
    sizes = {axis: calls[-1].args[axis[0]].shape[axis[1]] for axis in axes}
    distinct = sorted(set(sizes.values()))
    counts = range(1, len(distinct) + 1)
    for count in counts if len(distinct) <= _MOST_COMBINED else (1, len(distinct)):
        for chosen in itertools.combinations(distinct, count):
            ones = {axis: 1 for axis in axes if sizes[axis] in chosen}
            if not _needs_own_graph(calls[-1].graph, chosen):
                continue
            capturer = _Capturer(fn, for_bundle=True)
            try:
                with _evaluating(fn), paddle.no_grad(), allow_dynamic_shape_guard(True):
                    *_, call = (capturer(_resized(each.args, ones)) for each in calls)
            except (ExportError, ValueError, IndexError, RuntimeError, AssertionError):
                continue
            yield call, [axis for axis in axes if axis not in ones]


def _needs_own_graph(general: Graph, ones: Collection[int]) -> bool:
    """If the sizes that have those values in the general graph are 1 instead."""
    symbols = [each for each in general.inputs if not isinstance(each, Value)]
    symbols += [general.inputs[i].meta.shape[axis] for i, axis in general.size_symbols().values()]  # type: ignore[union-attr,misc]
    symbols += [each for statement in general.statements for each in statement.measures]
    measured = {each.name for statement in general.statements for each in statement.measures}
    values = {s.name: 1 if s.hint in ones and s.name not in measured else s.hint for s in symbols}

    def value(number: Any) -> Any:
        return eval(repr(number), {"math": math}, values)

    with contextlib.suppress(ArithmeticError, NameError):
        # An image that is smaller than its filter ends the process in Paddle, so it is never tried.
        if any(value(n) < 1 for each in general.statements for shape in each.shapes for n in shape):
            return False
        return not all(map(value, general.assumptions))
    return True


def argument_names(fn: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """A distinct name for each tensor: its parameter's, with a number if that has several."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, paddle.nn.Layer) else fn)
        given = dict(signature.bind(*args).arguments)
    except (TypeError, ValueError):
        given = {"input": args}
    return [
        name if isinstance(argument, paddle.Tensor) else f"{name}.{number}"
        for name, argument in given.items()
        for number in range(len(tensors_in(argument)))
    ]


class _Run(NamedTuple):
    graph: Graph
    inputs: Sequence[Any]
    made: dict[int, tuple[Value, Any]]
    """The value and the contents of each output and each changed input, by the ``id`` of the
    tensor that the function holds."""


class _Capturer:
    def __init__(self, fn: Callable[..., Any], *, for_bundle: bool) -> None:
        self._name = getattr(fn, "__qualname__", type(fn).__name__)
        backend: Any = functools.partial(self._backend)
        if for_bundle:
            backend.makes_bundles = True
        self._translated = translate_afresh(fn, backend, full_graph=True)
        self._has_raised = False
        self._runs: list[_Run] = []

    def __call__(self, args: list[Any]) -> Call:
        self._runs.clear()
        self._has_raised = False
        try:
            returned = self._translated(*args)
        except BreakGraphError as error:
            problem = f"{self._name} cannot be saved as one model, because its graph breaks:"
            raise ExportError(f"{problem}\n{error}") from None
        if self._has_raised:  # Python has done the call again, so the results are no graph's.
            raise ExportError(
                f"the graph of {self._name} does not take this example, most likely because it "
                "selects fewer than two elements. Give an example that selects more."
            )
        if len(self._runs) > 1:
            raise error_at(self._runs[1].graph.statements[0], "a second graph begins here")
        graph, inputs, made = self._runs[0] if self._runs else _Run(Graph((), (), ()), (), {})
        results = list(_flattened(returned))
        for result in results or [None]:
            if not isinstance(result, paddle.Tensor):
                raise ExportError(
                    f"{self._name} returns a {type(result).__name__}, but a saved model can only "
                    "return tensors, alone or in lists, tuples, dicts and dataclasses"
                )
        outputs, contents = zip(*(made.get(id(each), (None, each)) for each in results))
        return Call(args, graph, inputs, list(contents), list(outputs))

    def _backend(self, graph: Graph, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        written = {value.storage for each in graph.statements for value in each.mutates}

        def run(*inputs: Any) -> Any:
            self._has_raised = True
            with graph.rehearsal(inputs) as stand_ins:
                outputs = graph.replay(*stand_ins)
            self._has_raised = False
            made = {id(real): (value, real) for value, real in zip(graph.outputs, outputs)}
            for value, real, stand_in in zip(graph.inputs, inputs, stand_ins):
                if isinstance(value, Value) and value in written:
                    made[id(real)] = value, stand_in
            self._runs.append(_Run(graph, inputs, made))
            return outputs

        return run


@contextlib.contextmanager
def _evaluating(fn: Any) -> Iterator[None]:
    """As with ``paddle.jit.save``, a Layer is saved in evaluation mode."""
    owner = getattr(fn, "__self__", fn)
    layers = owner.sublayers(include_self=True) if isinstance(owner, paddle.nn.Layer) else []
    modes = [layer.training for layer in layers]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer, mode in zip(layers, modes):
            layer.training = mode


def _other_sizes(
    new_capturer: Callable[[], _Capturer], args: list[Any], axes: Sequence[Axis]
) -> dict[Axis, int]:
    """New sizes that the function accepts. Equal sizes share a symbol, so few may be equal."""
    sizes = {axis: args[axis[0]].shape[axis[1]] for axis in axes}
    groups = collections.defaultdict(list)
    for axis, size in sizes.items():
        groups[size].append(axis)
    failures: list[Exception] = []

    def move(group: Sequence[Axis], size: int, attempts: int) -> bool:
        nearby = (2 * size, size + 1, size - 1, size // 2, *((size or 1) * n for n in range(3, 9)))
        unused = [n for n in dict.fromkeys(nearby) if n > 1 and n not in (size, *sizes.values())]
        for candidate in unused[:attempts]:
            try:
                new_capturer()(_resized(args, sizes | dict.fromkeys(group, candidate)))
            except Exception as error:
                failures.append(error)
            else:
                sizes.update(dict.fromkeys(group, candidate))
                return True
        return False

    for size, group in groups.items():
        if not move(group, size, attempts=6):
            names = " and ".join(f"axis {axis} of argument {index}" for index, axis in group)
            cause = f": {summary(failures[-1])}" if failures else ""
            raise ExportError(f"{names} cannot be free: no other size that was tried works{cause}")
        # The sizes were equal in the example, which may have been by chance.
        positions = dict.fromkeys(position for _, position in group)
        parts = [[axis for axis in group if axis[1] == position] for position in positions]
        for part in [*parts, *([axis] for axis in group)]:
            if sum(each == sizes[part[0]] for each in sizes.values()) > len(part):
                move(part, size, attempts=3)
    return sizes


def _flattened(returned: Any) -> Iterator[Any]:
    for leaf in leaves(returned):
        if dataclasses.is_dataclass(leaf):
            yield from _flattened([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
        elif leaf is not None:
            yield leaf


def _detached(args: Sequence[Any]) -> list[Any]:
    def detach(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(detach, item))
        if type(item) is dict:
            return {key: detach(each) for key, each in item.items()}
        return item.detach() if isinstance(item, paddle.Tensor) else item

    return [detach(each) for each in args]


def _resized(args: list[Any], sizes: Mapping[Axis, int]) -> list[Any]:
    """Repeats the example's own contents, which are valid indices, masks and so on."""
    args = list(args)
    for (index, axis), size in sizes.items():
        array = args[index].numpy()
        if not array.shape[axis]:
            array = np.zeros((*array.shape[:axis], 1, *array.shape[axis + 1 :]), array.dtype)
        array = array.take(range(size), axis, mode="wrap")
        args[index] = paddle.to_tensor(array, place=args[index].place)
    return args
