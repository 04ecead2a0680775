"""Turns graphs into a bundle, which runs without Paddle. ``sot_export.save_native`` uses it."""

from __future__ import annotations

import functools
import runpy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from sot_compiler import bundles, ir
from sot_compiler.arrays import ArrayRunner, Declined
from sot_compiler.compiler import Request, compile_function
from sot_compiler.ir.symbols import Symbol, recording, symbols_in
from sot_compiler.options import Options
from sot_compiler.rounding import rounded
from sot_compiler.runtime.programs import Use, read
from sot_compiler.toolchain import BuildError, targets
from sot_core import options
from sot_core.backends.bridge.tensors import from_array
from sot_core.backends.comparison import agrees, as_array
from sot_core.backends.comparison import error as error_of
from sot_core.backends.native.functional import Functional
from sot_core.backends.rounding import rounding_under
from sot_core.errors import BundleError
from sot_core.ops.dtypes import dtype_name
from sot_core.sir.graph import Graph, Value, leaves

_DEFAULT_TARGETS = {"x86_64": ("x86-64-v3", "x86-64-v4"), "aarch64": ("aarch64",)}
_UNSETTLED, _COMPARED_ROWS = 0.1, 300
"""The share of a selection's rows that may differ from replay's, and how many are looked for."""


class BundledCall(NamedTuple):
    """One call of the function, as a backend saw it."""

    graph: Graph
    inputs: Sequence[Any]
    """The graph's. Those that are not among the ``arguments`` become weights."""
    arguments: Mapping[str, Any]
    """The tensors that the bundle takes, by name."""
    outputs: Sequence[Any]
    """What it gives: values of the graph, or tensors that the graph has not touched."""
    free_axes: Sequence[tuple[int, int]] = ()
    """An argument's place, and an axis. The graph must have a symbol for each that it needs."""
    output_names: Sequence[str] = ()


def write_bundle(
    calls: Sequence[BundledCall],
    folder: Path,
    *,
    weights: str | None = None,
    precision: str | None = None,
    targets: Sequence[str] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """Fills the folder, and gives a function that runs the same executables on this machine.

    The bundle has code for each call, and uses the first that fits its inputs. That code has been
    compared with the graph's replay. Raises ``BundleError`` if a graph cannot be compiled whole.
    """
    options.Options(freeze=True, weights=weights, precision=precision).validated()
    levels, store = _levels(targets), _Weights()
    has_bfloat16 = any(level.name == "x86-64-v4" for level in levels)
    how = Options(weights=weights, precision=precision, has_bfloat16=has_bfloat16)
    try:
        parts = [_Part(call, how, store) for call in calls]
        variants = [part.variant for part in parts]
        bundle = bundles.Bundle(parts[0].inputs, parts[0].outputs, variants, store.arrays)
        bundles.write(bundle, folder, levels)
        run = _loaded(bundle, folder, levels)
    except BuildError as error:
        raise BundleError(str(error)) from None
    for part in parts:
        part.check(run)
    return run


def _levels(names: Sequence[str] | None) -> list[targets.Target]:
    if isinstance(names, str):
        raise TypeError(f"targets must be a list, such as [{names!r}]")
    names = _DEFAULT_TARGETS.get(targets.machine(), ()) if names is None else names
    chosen = set(map(targets.named, names))
    if len({each.machine for each in chosen}) != 1:
        raise ValueError(f"targets must be one or more levels of one architecture, not {names}")
    return [each for each in targets.TARGETS.values() if each in chosen]


def _loaded(bundle: bundles.Bundle, folder: Path, levels: Sequence[targets.Target]) -> Any:
    """Code for another processor cannot run here, so the same sources are built for this one."""
    if not set(levels).isdisjoint(targets.supported()):
        return runpy.run_path(str(folder / "model.py"))["load"]()
    with tempfile.TemporaryDirectory(dir=folder) as twin:
        bundles.write(bundle, Path(twin), targets.supported()[:1])
        return _loaded(bundle, Path(twin), targets.supported())


class _Weights:
    """Names each array once, however many variants use it."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self._names: dict[tuple[Any, ...], tuple[str, Any]] = {}

    def add(self, recipe: str, sources: Sequence[Any], label: str, make: Callable[[], Any]) -> str:
        key = recipe, *map(id, sources)
        if key not in self._names:
            name = f"{len(self.arrays)}:{label}"
            self.arrays[name], self._names[key] = make(), (name, sources)
        return self._names[key][0]


class _Part:
    """The variant for one call."""

    def __init__(self, call: BundledCall, how: Options, store: _Weights) -> None:
        self._call = call
        symbols = _symbols_of(call)
        shapes = _shapes_of(call, symbols)
        arguments = {
            id(tensor): ir.placeholder(shape, _compiled_dtype(tensor, f"the argument {name}"))
            for (name, tensor), shape in zip(call.arguments.items(), shapes)
        }
        with recording() as assumed:
            whole = Functional(call.graph, call.inputs, arguments)
        outputs = [self._output(each, whole, arguments) for each in call.outputs]
        inputs = *arguments.values(), *whole.constants
        function = ir.Function(inputs, tuple(outputs), checks=tuple(whole.checks))
        expected = [each for statement in call.graph.statements for each in statement.expects]
        conditions = [*call.graph.assumptions, *expected, *assumed.values()]
        request = Request(function, symbols, (), conditions, how)
        try:
            executable = compile_function(request)
        except ir.Unlowerable as cause:
            raise BundleError(str(cause)) from None
        if extra := executable.parameters[len(symbols) :]:
            raise BundleError(f"a bundle cannot compute {extra[0].text} from its sizes")

        self._reals = [*call.arguments.values(), *whole.constants.values()]
        self._rounding = rounding_under(how)
        self._stored = {id(self._reals[place]): how for place, how in executable.rounding}
        labels = [*call.arguments, *whole.origins.values()]
        _, ports = read(executable.programs["forward"])
        operands: list[int | str | None] = [*range(len(arguments))]
        for place, real in [*enumerate(self._reals)][len(arguments) :]:
            is_used = ports[place].use is not Use.UNUSED and real is not None
            make = functools.partial(as_array, real)
            operands.append(store.add("", [real], labels[place], make) if is_used else None)
        runner = ArrayRunner(executable) if executable.constants else None
        for name, places in executable.constants:
            sources, label = (
                [self._reals[p] for p in places],
                ",".join(labels[p] for p in places[:2]),
            )
            make = functools.partial(_folded, runner, name, sources)
            operands.append(store.add(name, sources, label, make))
        dimensions = [[n if isinstance(n, int) else repr(n) for n in shape] for shape in shapes]
        least = {each.name: int(max(each.minimum, 0)) for each in symbols}
        self.variant = bundles.Variant(executable, dimensions, operands, least)
        self.inputs = [*map(_described, call.arguments, arguments.values())]
        names = call.output_names or [f"output{number}" for number in range(len(outputs))]
        self.outputs = [*map(_described, names, outputs)]

    @staticmethod
    def _output(output: Any, whole: Functional, arguments: Mapping[int, ir.Node]) -> ir.Node:
        if isinstance(output, Value):
            _require_dtype(output.meta.dtype, "a result")
            return whole.nodes[output]
        if id(output) in arguments:
            return arguments[id(output)]
        return whole.constant(output, _compiled_dtype(output, "a result"))

    def check(self, run: Callable[..., Sequence[Any]]) -> None:
        """Against replay, with the same rounded weights."""
        call = self._call
        values = tuple(each for each in call.outputs if isinstance(each, Value))
        graph = Graph(call.graph.inputs, call.graph.statements, values, grad_enabled=False)
        inputs = [
            from_array(rounded(as_array(real), *how))
            if (how := self._stored.get(id(real)))
            else real
            for real in call.inputs
        ]

        def replay(inputs: Sequence[Any]) -> list[Any]:
            with graph.rehearsal(inputs) as stand_ins:
                replayed = dict(zip(values, graph.replay(*stand_ins)))
            return [as_array(replayed[x] if isinstance(x, Value) else x) for x in call.outputs]

        try:
            found = run(*map(as_array, call.arguments.values()))
        except (ValueError, IndexError, MemoryError) as error:
            raise BundleError(f"the bundle refuses the example: {error}") from None
        rounding = self._rounding
        selects = any(statement.measures for statement in graph.statements)
        results = zip(found, replay(inputs), replay(rounding.nudged(inputs)))
        for number, (array, wanted, moved) in enumerate(results):
            by_rounding = min(rounding.room * error_of(moved, wanted, 1e-3, True), 1)
            tolerance = max(rounding.tolerance_of(wanted), by_rounding)
            if agrees(array, wanted, tolerance=tolerance, floor=1e-3, on_average=True):
                continue
            if not (selects and _has_nearly_the_same_rows(array, wanted, tolerance)):
                shapes = [list(each.shape) for each in call.arguments.values()]
                raise BundleError(f"for inputs of {shapes}, result {number} differs from eager's")


def _has_nearly_the_same_rows(found: Any, wanted: Any, tolerance: float) -> bool:
    """One rounding can swap two detections, or move one across a threshold."""
    if found.ndim != wanted.ndim or found.shape[1:] != wanted.shape[1:] or not wanted.ndim:
        return False
    spare = 1 + int(_UNSETTLED * len(wanted))
    if abs(len(found) - len(wanted)) > spare:
        return False
    are_counts = found.dtype.kind == "i" and found.ndim == 1 and len(found) == len(wanted)
    if are_counts and np.allclose(found, wanted, _UNSETTLED, 1):
        return True
    ours, sample = found.astype("float64"), wanted[:: 1 + len(wanted) // _COMPARED_ROWS]
    axes = tuple(range(1, found.ndim))
    matches = (np.isclose(ours, row, tolerance, tolerance).all(axes).any() for row in sample)
    return sum(not is_found for is_found in matches) <= min(spare, len(sample) // 2)


def _symbols_of(call: BundledCall) -> list[Symbol]:
    """Each has to be the size of a free axis. Such sizes are equal only if they belong together."""
    graph, tensors = call.graph, list(call.arguments.values())
    shapes = [each.meta.shape if isinstance(each, Value) else each for each in graph.inputs]
    found = {s.name: s for leaf in leaves((shapes, graph.assumptions)) for s in symbols_in(leaf)}
    sizes = {tensors[place].shape[axis] for place, axis in call.free_axes}
    for statement in graph.statements:
        found = {name: s for name, s in found.items() if name not in map(repr, statement.measures)}
    for symbol in found.values():
        if type(symbol.hint) is not int or symbol.hint not in sizes:
            raise BundleError("the function uses a number that changes from call to call")
    return list(found.values())


def _shapes_of(call: BundledCall, symbols: Sequence[Symbol]) -> list[list[Any]]:
    by_size = {symbol.hint: symbol for symbol in symbols}
    known = {
        id(real): v.meta.shape
        for v, real in zip(call.graph.inputs, call.inputs)
        if isinstance(v, Value)
    }
    shapes: list[list[Any]] = [
        list(known.get(id(tensor), tensor.shape)) for tensor in call.arguments.values()
    ]
    for place, axis in call.free_axes:
        if id([*call.arguments.values()][place]) not in known:
            size = shapes[place][axis]
            shapes[place][axis] = (
                by_size[size] if size in by_size else Symbol(f"unused{size}", size, 0)
            )
    return shapes


def _folded(runner: Any, program: str, sources: Sequence[Any]) -> Any:
    arrays = [np.asarray(as_array(each), order="C") for each in sources]
    try:
        return runner.run(program, arrays, None)[0]
    except Declined:
        raise BundleError("a constant has an index that is out of range") from None


def _compiled_dtype(tensor: Any, role: str) -> str:
    if not isinstance(tensor, paddle.Tensor):
        raise BundleError(f"{role} is no tensor")
    return _require_dtype(dtype_name(tensor.dtype), role)


def _require_dtype(dtype: str, role: str) -> str:
    if dtype not in ir.DTYPES:
        raise BundleError(f"{role} is {dtype}, but a bundle takes only {', '.join(ir.DTYPES)}")
    return dtype


def _described(name: str, node: ir.Node) -> bundles.Tensor:
    return bundles.Tensor(
        name, node.dtype, [n if isinstance(n, int) else repr(n) for n in node.shape]
    )
