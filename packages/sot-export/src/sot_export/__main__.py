"""``python -m sot_export MODEL FOLDER`` writes a bundle of a saved model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from sot_core import load_model, model_specs
from sot_export.errors import ExportError, summary
from sot_export.native import save_native

# The size for each free axis of a sequence, and of an image. Networks halve one up to six times.
_FREE_SIZES = (2, 24, 40), (2, 8, 192, 256)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m sot_export",
        description="Writes a bundle of a saved model, with its free axes and its names.",
    )
    parser.add_argument(
        "model", help="the files' path without suffixes, or a folder with one model"
    )
    parser.add_argument("folder", help="the bundle's folder, which must be new or empty")
    parser.add_argument("--precision", choices=("bfloat16", "int8"), help="of products' operands")
    parser.add_argument("--weights", choices=("bfloat16", "int8", "int4"), help="how to store them")
    parser.add_argument(
        "--targets", nargs="+", metavar="LEVEL", help="such as x86-64-v3 or aarch64"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a bundle in that folder")
    parser.add_argument("--example", metavar="FILE", help="an .npz file with real inputs, by name")
    options = parser.parse_args(arguments)
    try:
        print(f"Wrote {_export(options)}")
    except (ExportError, OSError, ValueError) as error:
        message = str(error).replace("overwrite=True", "--overwrite")
        print(f"python -m sot_export: {message}", file=sys.stderr)
        return 1
    return 0


def _export(options: argparse.Namespace) -> Any:
    inputs, outputs = model_specs(options.model)
    model, arrays = load_model(options.model), _examples(inputs, options.example)
    tensors = [paddle.to_tensor(array) for array in arrays]
    try:
        with paddle.no_grad():
            model(*(each.clone() for each in tensors))
    except Exception as error:
        given = ", ".join(f"{spec.name} of {[*x.shape]}" for spec, x in zip(inputs, arrays))
        advice = "" if options.example else " Give it real inputs with --example."
        raise ExportError(f"the model fails on {given}: {summary(error)}{advice}") from None
    free = [[axis for axis, size in enumerate(spec.shape) if size < 0] for spec in inputs]
    names = [spec.name for spec in outputs]
    return save_native(
        model,
        tensors,
        options.folder,
        dynamic_axes=dict(enumerate(free)),
        weights=options.weights,
        precision=options.precision,
        targets=options.targets and [x for each in options.targets for x in each.split(",")],
        overwrite=options.overwrite,
        input_names=[spec.name for spec in inputs],
        output_names=[f"{name}.{n}" if name in names[:n] else name for n, name in enumerate(names)],
    )


def _examples(specs: Sequence[Any], path: str | None) -> list[Any]:
    """Those that the file lacks are made up."""
    stored = np.load(path) if path else {}
    if isinstance(stored, np.ndarray):
        raise ValueError(f"{path} has one array, and no names. Write it with numpy.savez")
    names = [spec.name for spec in specs]
    if unknown := set(stored) - set(names):
        raise ValueError(f"{path} has {min(unknown)}, but the inputs are {', '.join(names)}")
    return [stored[spec.name] if spec.name in stored else _made_up(spec) for spec in specs]


def _made_up(spec: Any) -> Any:
    free = _FREE_SIZES[len(spec.shape) >= 4]
    shape = [free[min(axis, len(free) - 1)] if n < 0 else n for axis, n in enumerate(spec.shape)]
    ones = paddle.ones(shape, spec.dtype).numpy()
    if ones.dtype.kind != "f":
        return ones
    return np.asarray(np.random.default_rng(0).uniform(0.1, 1, shape), ones.dtype)


if __name__ == "__main__":
    sys.exit(main())
