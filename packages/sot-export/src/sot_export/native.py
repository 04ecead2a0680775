"""Saves a function as a bundle, which runs without Paddle, these packages or a C compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sot_core import BundledCall, BundleError, write_bundle
from sot_export.capture import (
    Axis,
    Call,
    argument_names,
    capture,
    capture_at_one,
    free_axes,
    tensors_in,
)
from sot_export.errors import ExportError, check_arguments, error_at
from sot_export.files import PathLike, refuse_existing, staging
from sot_export.inference import as_array, verify


def save_native(
    fn: Callable[..., Any],
    args: Sequence[Any],
    directory: PathLike,
    *,
    dynamic_axes: Mapping[int, Sequence[int]] | None = None,
    weights: str | None = None,
    precision: str | None = None,
    targets: Sequence[str] | None = None,
    overwrite: bool = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Path:
    """Saves ``fn`` as a shared library with its weights, which is first compared with ``fn``.

    Args:
        fn: A function, method or Layer that runs as one graph. It is called several times.
        args: Example arguments. The tensors become the bundle's inputs, the rest constants.
        directory: The bundle's folder, which must be new or empty.
        dynamic_axes: For an argument's index, the axes whose size is free.
        weights: "bfloat16", "int8" or "int4", to store large weights in that format.
        precision: "bfloat16" or "int8", to which products may round their operands.
        targets: Processor levels of one architecture, such as ``["aarch64"]``. The best one is
            chosen when the bundle is loaded. On x86-64, the default is x86-64-v3 and x86-64-v4.
        overwrite: Whether a bundle in that folder is replaced.
        input_names: For the manifest, a name for each tensor, instead of its parameter's.
        output_names: Likewise, instead of "output0" and so on.

    Returns:
        The folder.
    """
    check_arguments(args)
    axes, folder = free_axes(args, dynamic_axes), Path(directory)
    final = Path(os.path.abspath(folder))
    is_replaced = overwrite and (final / "manifest.json").exists()
    if not is_replaced and not (final.is_dir() and not any(final.iterdir())):
        if overwrite and os.path.lexists(final):
            raise ExportError(
                f"{folder} is not a bundle, so it is not overwritten. Choose another name."
            )
        refuse_existing(folder)
    calls = capture(fn, args, axes, for_bundle=True)
    names = _checked_names("input_names", input_names, len(tensors_in(args)))
    names = names or argument_names(fn, args)
    result_names = _checked_names("output_names", output_names, len(calls[-1].results))
    variants = [(calls[-1], axes), *capture_at_one(fn, calls, axes)]
    with staging(final.parent) as scratch:
        (staged := scratch / "bundle").mkdir()
        try:
            bundled = [_bundled(call, names, free, result_names) for call, free in variants]
            run = write_bundle(
                bundled, staged, weights=weights, precision=precision, targets=targets
            )
        except BundleError as error:
            problem = f"it cannot be saved as a bundle: {error}"
            raise (
                error_at(error.statement, problem) if error.statement else ExportError(problem)
            ) from None
        # Narrow weights have been compared with rounded ones.
        verify(
            calls,
            lambda tensors: [*run(*map(as_array, tensors))],
            "the bundle",
            is_exact=False,
            compares_values=not (weights or precision),
        )
        if is_replaced:
            # Whatever else the folder holds is the user's.
            for path in sorted(staged.iterdir(), key=lambda path: path.name == "manifest.json"):
                path.replace(final / path.name)
        else:
            staged.rename(final)
    return folder


def _checked_names(option: str, names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} must be a list of strings, not {names!r}")
    if len(names) != count or len(set(names)) != count:
        raise ValueError(f"{option} must have {count} distinct names, not {list(names)}")
    return list(names)


def _bundled(
    call: Call, names: Sequence[str], axes: Sequence[Axis], output_names: Sequence[str]
) -> BundledCall:
    tensors = tensors_in(call.args)
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    outputs = [
        result if value is None else value for value, result in zip(call.outputs, call.results)
    ]
    free = [(places[id(call.args[index])], axis) for index, axis in axes]
    return BundledCall(
        call.graph, call.inputs, dict(zip(names, tensors)), outputs, free, output_names
    )
