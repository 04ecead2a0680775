"""Writes the five files of a bundle."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from sot_compiler.bundles.contents import FORMAT, Bundle, Tensor
from sot_compiler.bundles.linking import c_string, link
from sot_compiler.bundles.weights import write_weights
from sot_compiler.ir.dtypes import TABLE
from sot_compiler.toolchain.targets import Target

_HERE = Path(__file__).parent


def write(bundle: Bundle, folder: Path, levels: Sequence[Target]) -> None:
    placement = write_weights(bundle.weights, folder / "weights.safetensors")
    header = (
        (_HERE / "model.h").read_text("utf-8").replace("/* THIS MODEL */", _definitions(bundle))
    )
    module = (_HERE / "model.py.in").read_text("utf-8").replace("DTYPE_NAMES", json.dumps([*TABLE]))
    manifest = {
        "format": FORMAT,
        "targets": [level.name for level in levels],
        "inputs": [each._asdict() for each in bundle.inputs],
        "outputs": [each._asdict() for each in bundle.outputs],
    }
    (folder / "model.h").write_text(header, "utf-8")
    (folder / "model.py").write_text(module, "utf-8")
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    (folder / "model.so").write_bytes(link(bundle, header, placement, levels))
    (folder / "model.so").chmod(0o755)


def _definitions(bundle: Bundle) -> str:
    dtypes = ", ".join(f"SOT_{name.upper()}" for name in TABLE)
    lines = [f"#define SOT_BUNDLE_FORMAT {FORMAT}", "", f"enum sot_dtype {{ {dtypes} }};", ""]
    lines += ["/* In a list of sizes, -1 is a free one. */"]
    return "\n".join(
        [*lines, *_listing("INPUT", bundle.inputs), *_listing("OUTPUT", bundle.outputs)]
    )


def _listing(kind: str, tensors: Sequence[Tensor]) -> Iterator[str]:
    yield f"#define SOT_{kind}S {len(tensors)}"
    for number, (name, dtype, shape) in enumerate(tensors):
        sizes = ", ".join(str(size if isinstance(size, int) else -1) for size in shape)
        yield f"#define SOT_{kind}_{number}_NAME {c_string(name)}"
        fields = f"SOT_{dtype.upper()}, {len(shape)}, {{{sizes or 0}}}, 0"
        yield f"#define SOT_{kind}_{number} {{{fields}}}"
