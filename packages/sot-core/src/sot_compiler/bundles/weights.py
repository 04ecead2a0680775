"""Writes weights as safetensors, placed so that they can be used where they are mapped."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sot_compiler.bundles.contents import FORMAT

_ALIGNMENT = 64


class Placement(NamedTuple):
    header: bytes
    """All before the first weight. It has a digest of them, and so tells this file from others."""
    offsets: dict[str, int]
    size: int


def write_weights(weights: Mapping[str, Any], path: Path) -> Placement:
    """The format allows no gaps, so the arrays that keep the alignment come first."""
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    names = sorted(arrays, key=lambda n: (arrays[n].nbytes % _ALIGNMENT > 0, -arrays[n].itemsize))
    entries: dict[str, Any] = {}
    digest, end = hashlib.sha256(), 0
    for name in names:
        array = arrays[name]
        span = [end, end := end + array.nbytes]
        entries[name] = {"dtype": _dtype(array), "shape": array.shape, "data_offsets": span}
        digest.update(array.data)
    metadata = {"sot_format": str(FORMAT), "sha256": digest.hexdigest()}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    with path.open("wb") as file:
        file.write(header)
        file.writelines(arrays[name].data for name in names)
    offsets = {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
    return Placement(header, offsets, len(header) + end)


def _dtype(array: Any) -> str:
    return "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
