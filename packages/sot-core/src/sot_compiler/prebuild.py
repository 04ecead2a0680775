"""Builds the kernels ahead of time, for a wheel or for an installation from source."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from sot_compiler import survey
from sot_compiler.kernels.routines import Routine
from sot_compiler.toolchain import builder, targets
from sot_compiler.toolchain.jobs import Job
from sot_compiler.toolchain.targets import Target

SCOPES = "none", "common", "all"


def prebuild(folder: Path, scope: str) -> list[Path]:
    """Fills the folder, and gives its files. It keeps those that are current, and no others.

    "common" is what models in float32 need on this processor. "all" is every routine for every
    target of this architecture. Raises ``BuildError`` if the system's compiler fails.
    """
    if scope not in SCOPES:
        raise ValueError(f"SOT_PREBUILD must be one of {', '.join(SCOPES)}, not {scope!r}")
    if scope == "none":
        return build(folder, [], [])
    if scope == "common":
        return build(folder, survey.common_routines(), targets.supported()[:1])
    levels = [each for each in targets.TARGETS.values() if each.machine == targets.machine()]
    return build(folder, survey.all_routines(), levels or targets.supported())


def build(folder: Path, routines: Sequence[Routine], levels: Iterable[Target]) -> list[Path]:
    """If a routine fails, the others are in the folder by the time that its error is raised."""
    folder.mkdir(parents=True, exist_ok=True)
    builders = [builder.Builder("", builder.disk_cache(), level) for level in levels]
    wanted = {
        folder / each.prebuilt_name(routine): (each, routine)
        for each in builders
        for routine in routines
    }

    def write(path: Path) -> None:
        maker, routine = wanted[path]
        partial = path.with_suffix(".partial")
        partial.write_bytes(maker.compile_routine(routine, "-s"))
        partial.replace(path)

    for path in set(folder.glob("*.so")) - wanted.keys():
        path.unlink()
    jobs = [Job(functools.partial(write, path)) for path in wanted if not path.exists()]
    for error in [job.exception() for job in jobs]:
        if error:
            raise error
    return [*wanted]
