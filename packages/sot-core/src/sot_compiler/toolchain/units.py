"""Gathers calls into C files. A step that the process has built before is not built again."""

from __future__ import annotations

import collections
import ctypes
import functools
import hashlib
import os
import textwrap
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from sot_compiler import toolchain
from sot_compiler.ir.dtypes import TABLE
from sot_compiler.schedule.steps import Call
from sot_compiler.toolchain.builder import configuration

_SMALLEST_UNIT = 6000
"""In characters. A smaller file takes longer to start and link than to compile."""

_libraries: dict[tuple[str, str], dict[str, Future[ctypes.CDLL]]] = collections.defaultdict(dict)
"""For each compiler and cache folder, the library that has a step's code."""


class Build:
    """The compilation of some calls, which starts at once."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = {call.code: call for call in calls}
        known = _libraries[configuration()]
        new = [call for code, call in self._calls.items() if not _is_usable(known.get(code))]
        for unit in _spread(new):
            source = "\n".join([_prelude(), *map(_step, unit)])
            job = toolchain.submit(source, {each for call in unit for each in call.routines})
            known.update((call.code, job) for call in unit)
        self._jobs = {code: known[code] for code in self._calls}
        self._distinct_jobs = list(dict.fromkeys(self._jobs.values()))

    def is_done(self) -> bool:
        return all(job.done() for job in self._distinct_jobs)

    def wait(self) -> None:
        """Raises ``BuildError`` if the compiler failed."""
        for job in self._distinct_jobs:
            job.result()

    def address(self, call: Call, symbol: str = "") -> int:
        """Of the call's function, or of another symbol in its library."""
        library = self._jobs[call.code].result()
        return ctypes.addressof(ctypes.c_char.in_dll(library, symbol or _name(call.code)))

    @property
    def source(self) -> str:
        return "\n".join(map(_step, self._calls.values()))


def _is_usable(job: Future[ctypes.CDLL] | None) -> bool:
    return job is not None and not (job.done() and job.exception())


def _spread(calls: list[Call]) -> list[list[Call]]:
    """As many files as there are cores to compile them, of about equal length."""
    total = sum(len(call.code) for call in calls)
    count = min(os.cpu_count() or 1, total // _SMALLEST_UNIT + 1, len(calls))
    by_length = sorted(calls, key=lambda call: len(call.code))
    return [by_length[start::count] for start in range(count)]


@functools.cache
def _prelude() -> str:
    header = (Path(__file__).parents[1] / "codegen" / "loops.h").read_text(encoding="utf-8")
    stored = (each for each in TABLE.values() if each.computed_as)
    types = (
        f"typedef {each.storage} s_{each.name};\nDEFINE_VECTOR({each.name});" for each in stored
    )
    return "\n".join([header, *types])


def _name(code: str) -> str:
    return f"step_{hashlib.sha256(code.encode()).hexdigest()[:20]}"


def _step(call: Call) -> str:
    body = textwrap.indent(call.code, "    ")
    return f"/* {call.name} */\nSTEP({_name(call.code)}) {{\n{body}\n}}\n"
