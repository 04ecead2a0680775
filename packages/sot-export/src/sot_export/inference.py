"""Saves a function as a model for ``paddle.jit.load`` and Paddle Inference."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import paddle

from sot_core import Value, agrees, leaves
from sot_export.capture import Call, argument_names, capture, free_axes, tensors_in
from sot_export.errors import ExportError, check_arguments, summary
from sot_export.files import PathLike, install, refuse_existing, staging
from sot_export.source import symbol_names
from sot_export.static_program import save_program

_SUFFIXES = (".pdiparams", ".pdmodel", ".json")
_TOLERANCE = 2e-3
_LIKELY_SIZES = (*range(2, 65), *(2**power for power in range(7, 17)))


def save_inference_model(
    fn: Callable[..., Any],
    args: Sequence[Any],
    prefix: PathLike,
    *,
    dynamic_axes: Mapping[int, Sequence[int]] | None = None,
    overwrite: bool = False,
    named_inputs: bool = False,
) -> list[Path]:
    """Saves ``fn`` as a static model, which is first loaded again and compared with ``fn``.

    Args:
        fn: A function, method or Layer that runs as one graph. It is called several times.
        args: Example arguments. The tensors become the model's inputs, the rest constants.
        prefix: The files' path without a suffix, as ``paddle.jit.load`` takes it.
        dynamic_axes: For an argument's index, the axes whose size is free.
        overwrite: Whether a model of the same name is replaced.
        named_inputs: Whether the inputs carry their parameters' names, or ``input_0`` and so on.

    Returns:
        The paths of the program and of its weights.
    """
    check_arguments(args)
    axes, target = free_axes(args, dynamic_axes), Path(prefix)
    if not target.name or str(prefix).endswith("/"):
        raise ExportError(f"the prefix must end in the model's name, as in {target / 'model'}")
    finals = {suffix: target.with_name(target.name + suffix) for suffix in _SUFFIXES}
    if not overwrite:
        refuse_existing(*finals.values())
    calls = capture(fn, args, axes)
    with staging(target.parent) as scratch:
        save_checked(calls, input_names(fn, args, named_inputs), axes, scratch / "model")
        staged = {scratch / f"model{suffix}": final for suffix, final in finals.items()}
        moves = {path: final for path, final in staged.items() if path.exists()}
        install(moves, overwrite=overwrite)
        # The program of the other mode would be loaded with the wrong weights.
        for stale in {*finals.values()} - {*moves.values()}:
            stale.unlink(missing_ok=True)
    return list(moves.values())[::-1]


def input_names(fn: Callable[..., Any], args: Sequence[Any], named_inputs: bool) -> list[str]:
    names = argument_names(fn, args)
    return names if named_inputs else [f"input_{index}" for index in range(len(names))]


def save_checked(
    calls: Sequence[Call], names: Sequence[str], axes: Sequence[tuple[int, int]], prefix: Path
) -> None:
    try:
        save_program(calls[-1], names, axes, prefix)
        model = paddle.jit.load(str(prefix))
    except (ExportError, OSError):
        raise
    except Exception as error:
        raise ExportError(f"Paddle cannot save this model: {summary(error)}") from error
    model.eval()

    def run(tensors: Sequence[Any]) -> list[Any]:
        # The loaded model renames the tensors that it is given.
        with paddle.no_grad(), calls[-1].graph.rehearsal(()):
            return [as_array(each) for each in leaves(model(*(t.clone() for t in tensors)))]

    verify(calls, run, "the saved model")
    _warn_of_assumptions(calls[-1])


def verify(
    calls: Sequence[Call],
    run: Callable[[Sequence[Any]], list[Any]],
    what: str,
    *,
    is_exact: bool = True,
    compares_values: bool = True,
) -> None:
    """Raises unless ``run`` gives each call's results for the call's tensors.

    Unless it ``is_exact``, as Paddle's own kernels are, a few of them may be far off.
    """
    for call in reversed(calls):
        tensors = tensors_in(call.args)
        is_random = any(each.is_random for each in call.graph.statements)
        try:
            found = run(tensors)
            fault = _fault(found, call.results, is_exact, compares_values and not is_random)
            if any(each.measures for each in call.graph.statements):
                fault = None  # One rounding can change a selection. write_bundle allows for that.
        except Exception as error:
            fault = f"fails with {summary(error)}"
        if fault:
            shapes = ", ".join(str(list(each.shape)) for each in tensors)
            cause = "" if call is calls[-1] else _dependence_on_sizes(call, calls[-1])
            raise ExportError(f"for inputs of shape {shapes}, {what} {fault}{cause}")


def as_array(tensor: Any) -> Any:
    return (tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def _fault(
    arrays: Sequence[Any], results: Sequence[Any], is_exact: bool, compares_values: bool
) -> str | None:
    if len(arrays) != len(results):
        return f"returns {len(arrays)} tensors, not {len(results)}"
    for index, (found, result) in enumerate(zip(arrays, results)):
        wanted = as_array(result)
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            kinds = [f"{each.dtype}{list(each.shape)}" for each in (found, wanted)]
            return f"gives result {index} as {kinds[0]}, not {kinds[1]}"
        if compares_values and not agrees(
            found, result, tolerance=_TOLERANCE, on_average=not is_exact
        ):
            return f"gives other values than the function in result {index}"
    return None


def _dependence_on_sizes(example: Call, general: Call) -> str:
    """Where the graphs of two sizes part."""
    ours, theirs = example.graph.statements, general.graph.statements
    steps = [[(s.name, s.filename, s.lineno) for s in each] for each in (ours, theirs)]
    shared = next((i for i, (a, b) in enumerate(zip(*steps)) if a != b), min(map(len, steps)))
    rest = ours[shared:] or theirs[shared:]
    where = f' from File "{rest[0].filename}", line {rest[0].lineno} on' if rest else ""
    return (
        f". What the function does{where} depends on the size of a free axis, for instance through"
        " an `if` or a loop. Leave that axis out of dynamic_axes."
    )


def _warn_of_assumptions(call: Call) -> None:
    """A branch on a size that neither call took is not in the model."""
    graph = call.graph
    sizes = graph.size_symbols()
    hints = {name: call.inputs[index].shape[axis] for name, (index, axis) in sizes.items()}
    origins = [each.origin if isinstance(each, Value) else "" for each in graph.inputs]
    meanings = {name: f"{name} is {origins[i]}.shape[{axis}]" for name, (i, axis) in sizes.items()}
    for condition in graph.assumptions:
        names = sorted(symbol_names(condition))
        if condition.op == "isinstance" or not set(names) <= set(sizes):
            continue
        trials = (hints | {name: size} for name in names for size in _LIKELY_SIZES)
        if not all(_holds(condition.text, trial) for trial in trials):
            legend = ", ".join(meanings[name] for name in names)
            warnings.warn(f"The model is right only while {condition}: {legend}.", stacklevel=4)


def _holds(condition: str, sizes: dict[str, int]) -> bool:
    try:
        return bool(eval(condition, {"math": math}, sizes))
    except (ArithmeticError, ValueError):
        return False
