"""Reads a saved model's files, in either format whatever the process's mode."""

from __future__ import annotations

import json
import math
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from paddle.base import core
from paddle.base.proto import framework_pb2

from sot_core.ops.dtypes import dtype_name
from sot_core.ops.shapes.probe import summary
from sot_core.saved.operations import Slot, Unsupported
from sot_core.saved.reader import weights_of
from sot_core.signals import is_from_signal

PROGRAM_SUFFIXES = ".json", ".pdmodel"
_VarType = core.VarDesc.VarType
_NOT_STORED = _VarType.FEED_MINIBATCH, _VarType.FETCH_LIST, _VarType.RAW, _VarType.READER
_PADDLES_ERRORS = RuntimeError, ValueError, NotImplementedError, OSError, IndexError, SystemError


class File(NamedTuple):
    name: str
    """For messages."""
    contents: bytes

    @classmethod
    def at(cls, path: str | Path) -> File:
        return cls(str(path), Path(path).read_bytes())


class Parsed(NamedTuple):
    pir: Any
    stored: list[str]
    """The names of the tensors in its file of parameters, in order."""
    is_legacy: bool


def files_with_prefix(prefix: str) -> tuple[str, str]:
    """The paths of the program and its parameters. The prefix may also be a file or a folder."""
    path = Path(prefix)
    if path.suffix in (*PROGRAM_SUFFIXES, ".pdiparams") and path.is_file():
        stem = path.with_suffix("")
        if path.suffix != ".pdiparams":
            return prefix, f"{stem}.pdiparams"
        prefix = str(stem)
    # Where both formats lie side by side, Paddle takes that of its mode.
    suffixes = PROGRAM_SUFFIXES if paddle.framework.use_pir_api() else PROGRAM_SUFFIXES[::-1]
    for suffix in suffixes:
        if Path(prefix + suffix).is_file():
            return prefix + suffix, f"{prefix}.pdiparams"
    if not path.is_dir():
        raise FileNotFoundError(f"there is no saved model at {prefix}.json or {prefix}.pdmodel")
    if (path / "__model__").is_file():
        joined = path / "__params__"
        return str(path / "__model__"), str(joined if joined.is_file() else path)
    stems = {each.with_suffix("") for each in [*path.glob("*.pdiparams"), *path.glob("*.pdmodel")]}
    stems |= {each.with_suffix("") for each in path.glob("__model__.json")}
    if len(stems) != 1:
        raise FileNotFoundError(f"{prefix} has {len(stems)} saved models, instead of one")
    return files_with_prefix(str(stems.pop()))


def parse(file: File) -> Parsed:
    """Raises ``ValueError`` if it is no program, and ``Unsupported`` if PIR cannot hold it."""
    if file.contents.lstrip().startswith(b"{") and not file.contents.startswith(b"\n{\x08"):
        pir = _from_json(file)
        return Parsed(pir, sorted(weights_of(pir.global_block())), False)
    try:
        desc = core.ProgramDesc(file.contents)
    except _PADDLES_ERRORS as error:
        raise _damaged(file, error) from None
    blocks = [desc.block(number) for number in range(desc.num_blocks())]
    if not (blocks and any(blocks[0].op(n).type() == "fetch" for n in range(blocks[0].op_size()))):
        raise _damaged(file)
    variables = [each for block in blocks for each in block.all_vars()]
    stored = {
        each.name() for each in variables if each.persistable() and each.type() not in _NOT_STORED
    }
    fed = {name for n in range(blocks[0].op_size()) for name in _fed_by(blocks[0].op(n))}
    for each in (each for each in variables if each.name() in fed):
        if each.type() != _VarType.DENSE_TENSOR or each.lod_level():
            raise Unsupported(f"the input {each.name()} is no dense tensor without a LoD")
    return Parsed(to_pir(desc), sorted(stored), True)


def _fed_by(op: Any) -> list[str]:
    return op.output("Out") if op.type() == "feed" else []


def to_pir(desc: Any) -> Any:
    try:
        return paddle.pir.translate_to_pir(desc)
    except _PADDLES_ERRORS as error:
        if is_from_signal(error):
            raise
        raise Unsupported(f"Paddle cannot turn it into PIR: {summary(error)}") from None


def _from_json(file: File) -> Any:
    try:
        is_program = json.loads(file.contents)["base_code"]["magic"] == "pir"
    except (ValueError, LookupError, TypeError):
        is_program = False
    if not is_program:
        raise _damaged(file)
    core.pir.register_paddle_dialect()  # Legacy mode does not.
    pir = paddle.pir.Program()
    with tempfile.NamedTemporaryFile(suffix=".json") as copy:
        copy.write(file.contents)
        copy.flush()
        try:
            core.deserialize_pir_program(copy.name, pir)
        except _PADDLES_ERRORS as error:
            if is_from_signal(error):
                raise
            raise ValueError(f"this Paddle cannot read {file.name}: {summary(error)}") from None
    return pir


def _damaged(file: File, cause: Exception | None = None) -> Exception:
    if cause and is_from_signal(cause):
        return cause
    return ValueError(f"{file.name} is truncated, or is not a program that Paddle has saved")


def read_weights(source: File | str, stored: Sequence[str], slots: Sequence[Slot]) -> list[Any]:
    """An array for each slot, from one file or from a folder with a file for each."""
    if not slots:
        return []
    if isinstance(source, str) and Path(source).is_dir():
        files = {slot.name: File.at(Path(source, slot.name)) for slot in slots}
        return [_checked(_arrays(files[s.name], [s.name]), s, files[s.name]) for s in slots]
    file = File.at(source) if isinstance(source, str) else source
    arrays = _arrays(file, stored)
    return [_checked(arrays, slot, file) for slot in slots]


def _checked(arrays: Mapping[str, Any], slot: Slot, file: File) -> Any:
    array = arrays.get(slot.name)
    sizes = [size for size in slot.shape if size is not None]
    is_open = len(sizes) < len(slot.shape) or not math.prod(sizes)
    # Old releases have stored scalars with one axis.
    if array is None or not (
        is_open or [n for n in array.shape if n != 1] == [n for n in sizes if n != 1]
    ):
        found = "nothing" if array is None else [*array.shape]
        raise ValueError(
            f"{file.name} belongs to another model: {slot.name} is {slot}, not {found}"
        )
    return array


def _arrays(file: File, names: Sequence[str]) -> dict[str, Any]:
    """Each tensor has a version, its LoD, another version, a description and its elements."""
    contents, at, arrays = file.contents, 0, {}
    try:
        for name in names:
            version, levels = struct.unpack_from("<IQ", contents, at)
            at += 12
            for _ in range(levels):
                at += 8 + struct.unpack_from("<Q", contents, at)[0]
            inner_version, length = struct.unpack_from("<II", contents, at)
            desc = framework_pb2.VarType.TensorDesc.FromString(contents[at + 8 : at + 8 + length])
            if version or inner_version or min(desc.dims, default=0) < 0:
                raise ValueError(name)
            dtype = dtype_name(_VarType(desc.data_type)).replace("bfloat16", "uint16")
            array = np.frombuffer(contents, dtype, math.prod(desc.dims), at + 8 + length)
            arrays[name], at = array.reshape(desc.dims), at + 8 + length + array.nbytes
    except (struct.error, DecodeError, ValueError, TypeError, OverflowError):
        problem = "is truncated, or is not the file of parameters of this model"
        raise ValueError(f"{file.name} {problem}") from None
    if at != len(contents):
        raise ValueError(f"{file.name} belongs to another model: it has more tensors than this one")
    return arrays
