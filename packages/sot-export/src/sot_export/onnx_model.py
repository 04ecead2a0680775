"""Saves a function as ONNX, through paddle2onnx, and checks it with onnxruntime."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sot_export.capture import capture, free_axes, tensors_in
from sot_export.errors import ExportError, check_arguments
from sot_export.files import PathLike, install, refuse_existing, staging
from sot_export.inference import input_names, save_checked, verify

_CONVERTER = Path(__file__).with_name("onnx_converter.py")
_LINES_SHOWN = 8


def save_onnx(
    fn: Callable[..., Any],
    args: Sequence[Any],
    path: PathLike,
    *,
    dynamic_axes: Mapping[int, Sequence[int]] | None = None,
    opset_version: int = 17,
    overwrite: bool = False,
    named_inputs: bool = False,
) -> Path:
    """Like ``save_inference_model``, for one ONNX file. It needs the extra ``sot-export[onnx]``.

    paddle2onnx raises ``opset_version`` if an operator needs a later one.
    """
    check_arguments(args)
    axes, target = free_axes(args, dynamic_axes), Path(path)
    if type(opset_version) is not int or opset_version < 7:
        raise ValueError(f"opset_version must be a whole number, 7 or more, not {opset_version!r}")
    for module in ("paddle2onnx", "onnxruntime"):
        if not importlib.util.find_spec(module):
            raise ExportError(
                f"ONNX needs {module}: install sot-export with its extra [onnx], "
                "on Python 3.9 to 3.12"
            )
    if not overwrite:
        refuse_existing(target)
    calls, names = capture(fn, args, axes), input_names(fn, args, named_inputs)
    with staging(target.parent) as scratch:
        save_checked(calls, names, axes, scratch / "model")
        converted = _convert(scratch, opset_version)
        _name_free_axes(converted, dict(zip(names, tensors_in(calls[-1].args))))
        verify(calls, _runner(converted, names), "the ONNX model")
        install({converted: target}, overwrite=overwrite)
    return target


def _convert(folder: Path, opset_version: int) -> Path:
    program = "model.json" if (folder / "model.json").exists() else "model.pdmodel"
    paths = [(folder / name).absolute() for name in (program, "model.pdiparams", "model.onnx")]
    # In a process of its own: paddle2onnx aborts on some models, and leaves Paddle in static mode.
    process = subprocess.run(
        [sys.executable, "-c", _CONVERTER.read_text(), *paths, str(opset_version)],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if process.returncode or not paths[2].exists() or not paths[2].stat().st_size:
        lines = process.stdout.strip().splitlines()
        telling = [line for line in lines if "[ERROR]" in line] or lines
        raise ExportError("\n".join(["paddle2onnx failed:", *telling[-_LINES_SHOWN:]]))
    return paths[2]


def _name_free_axes(path: Path, inputs: Mapping[str, Any]) -> None:
    """Capture gives the free axes different sizes, unless they have to be the same."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    names: dict[int, str] = {}
    for each in model.graph.input:
        for axis, size in enumerate(each.type.tensor_type.shape.dim):
            if size.dim_value <= 0:
                example = inputs[each.name].shape[axis]
                size.dim_param = names.setdefault(example, f"{each.name}_axis_{axis}")
    onnx.save(model, path)


def _runner(model: Path, names: Sequence[str]) -> Callable[[Sequence[Any]], list[Any]]:
    import onnxruntime

    def run(tensors: Sequence[Any]) -> list[Any]:
        session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
        given = dict(zip(names, tensors))
        return list(
            session.run(None, {i.name: given[i.name].numpy() for i in session.get_inputs()})
        )

    return run
