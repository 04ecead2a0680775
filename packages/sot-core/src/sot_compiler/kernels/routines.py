"""The hand-written C files, as the things that a toolchain builds."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent
"""The one include folder: routines and generated code name every header relative to it."""


@dataclass(frozen=True)
class Routine:
    """One C file, compiled with ``SOT_<VARIANT>`` defined for each variant.

    It exports only ``sot_entry``. It reaches each of ``needs`` through a pointer of that routine's
    name, which whoever builds it declares with ``SOT_IMPORT`` and fills.
    """

    file: str
    """Relative to this folder, without ``.c``."""
    variants: tuple[str, ...] = ()
    needs: tuple[Routine, ...] = ()

    @property
    def name(self) -> str:
        """What C code calls it by."""
        return "_".join(("sot", self.file.rpartition("/")[2], *self.variants))

    @property
    def source(self) -> str:
        text = (FOLDER / f"{self.file}.c").read_text(encoding="utf-8")
        return f'#line 1 "{self.file}.c"\n{text}'

    @property
    def flags(self) -> tuple[str, ...]:
        # Routines already sum in an order of their own, so they may also fuse a * b + c.
        defines = (f"-DSOT_{variant.upper()}" for variant in self.variants)
        return ("-ffp-contract=fast", "-pthread", "-D_GNU_SOURCE", *defines)


THREADS = Routine("threads")
"""Its entry is the ``sot_services`` that every other library reaches through ``sot_runtime``."""


def headers_digest() -> str:
    """Changes whenever a header does."""
    digest = hashlib.sha256()
    for header in sorted(FOLDER.rglob("*.h")):
        digest.update(header.read_bytes())
    return digest.hexdigest()
