"""The processor levels that code is built for. Any processor of a level runs that level's code."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    name: str
    machine: str
    """The architecture, as the first word of a compiler's triple spells it."""
    flags: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    """What the processor must have, by the names of the flags ``-mNAME``."""


def _x86(name: str, features: str, tuning: str) -> Target:
    # Older compilers do not know the levels by name, and their generic tuning splits wide loads.
    names = tuple(features.split())
    flags = ("-march=x86-64", f"-mtune={tuning}", *(f"-m{feature}" for feature in names))
    return Target(name, "x86_64", flags, names)


_V2 = "sse3 ssse3 sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 fma bmi bmi2"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"

TARGETS = {
    target.name: target
    for target in (
        _x86("x86-64-v4", _V4, "skylake-avx512"),
        _x86("x86-64-v3", _V3, "haswell"),
        _x86("x86-64-v2", _V2, "generic"),
        _x86("x86-64", "", "generic"),
        Target("aarch64", "aarch64", ("-march=armv8-a",)),
    )
}
"""By name, and the best of each architecture first."""

_MACHINE_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}
_LINUX_FEATURE_NAMES = {"pni": "sse3", "sse4_1": "sse4.1", "sse4_2": "sse4.2", "bmi1": "bmi"}


def machine() -> str:
    name = platform.machine().lower()
    return _MACHINE_NAMES.get(name, name)


@functools.cache
def supported() -> tuple[Target, ...]:
    """The targets whose code this processor runs, the best first. There is always one."""
    features = processor_features()
    runnable = tuple(
        target
        for target in TARGETS.values()
        if target.machine == machine() and features.issuperset(target.features)
    )
    return runnable or (Target(machine(), machine()),)  # Portable C, with the compiler's defaults.


def named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"{name!r} is not a target. Choose one of {', '.join(TARGETS)}")
    return TARGETS[name]


def selected() -> Target:
    """What this process builds for: ``SOT_TARGET``, or else the best that the processor runs."""
    runnable = {target.name: target for target in supported()}
    name = os.environ.get("SOT_TARGET", "").strip() or supported()[0].name
    if name not in runnable:
        fault = "this processor cannot run" if name in TARGETS else "is not a target"
        choices = ", ".join(runnable)
        raise ValueError(f"SOT_TARGET is {name!r}, which {fault}. Choose one of {choices}")
    return runnable[name]


def processor_features() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            flags = next((line for line in lines if line.startswith("flags")), "")
    except OSError:
        return set()
    return {_LINUX_FEATURE_NAMES.get(name, name) for name in flags.split()}
