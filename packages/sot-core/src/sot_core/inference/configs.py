"""What a ``paddle.inference.Config`` asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import inference

from sot_core.saved.files import File, files_with_prefix

paddles_predictor = inference.create_predictor
PaddlesPool = inference.PredictorPool

_OTHER_ENGINES = "onnxruntime_enabled", "openvino_engine_enabled", "shape_range_info_collected"
_CPU_PASSES = {"repeated_fc_relu_fuse_pass", "seqconv_eltadd_relu_fuse_pass", "fc_gru_fuse_pass"}
_BFLOAT16_PASS = "cpu_bfloat16_pass"


def is_for_paddle(config: Any) -> bool:
    """Whether it names another device or engine, or is to collect shapes for one."""
    if config.use_gpu() or config.use_xpu():
        return True
    if any(getattr(config, name, bool)() for name in _OTHER_ENGINES):
        return True
    # A custom device and an IPU have no getter, but each has passes of its own.
    return _CPU_PASSES.isdisjoint(_passes(config))


def _passes(config: Any) -> list[str]:
    copy = inference.Config(config)  # Asking changes a config, and the builder dies with it.
    return list(copy.pass_builder().all_passes())


def wants_bfloat16(config: Any) -> bool:
    return _BFLOAT16_PASS in _passes(config)


def files_of(config: Any) -> tuple[File, File | str]:
    """The program; and the parameters, or the path of their file or folder."""
    if config.model_from_memory():
        program = File("the program in memory", _as_bytes(config.prog_file))
        return program, File("the buffer of parameters", _as_bytes(config.params_file))
    if config.prog_file():
        return File.at(config.prog_file()), config.params_file() or config.model_dir() or "."
    if not config.model_dir():
        raise ValueError("the config names no model: give it files, a folder or buffers")
    path, parameters = files_with_prefix(config.model_dir())
    return File.at(path), parameters


def _as_bytes(getter: Callable[[], str]) -> bytes:
    """Paddle keeps a buffer where the path would be, and tries to return it as text."""
    try:
        return getter().encode()
    except UnicodeDecodeError as error:
        return bytes(error.object)


def without_onednn(config: Any) -> Any:
    """A copy on which Paddle runs. With oneDNN, Paddle 3.3 fails on common models."""
    copy = inference.Config(config)
    if not copy.mkldnn_int8_enabled():
        copy.disable_mkldnn()
    if not (copy.model_from_memory() or copy.prog_file()):
        program, parameters = files_with_prefix(copy.model_dir())
        if not program.endswith("__model__"):
            copy.set_model(program, parameters)
    return copy
