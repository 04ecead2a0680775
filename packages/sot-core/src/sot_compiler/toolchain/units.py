"""Gathers steps into C files. A step that the process has loaded before is not built again."""

from __future__ import annotations

import ctypes
import functools
import json
import textwrap
import weakref
from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from sot_compiler.ir.dtypes import TABLE
from sot_compiler.kernels.routines import Routine
from sot_compiler.runtime.executable import Step, routine_from_json, routine_to_json
from sot_compiler.toolchain.builder import Builder
from sot_compiler.toolchain.cores import core_count

_SMALLEST_UNIT = 6000
"""In characters. A smaller file takes longer to start and link than to compile."""
_LARGEST_UNIT = 50_000
"""Each file is kept when it is done, so a process that exits in mid-build loses only a few."""
_UNOPTIMISED = """
#ifdef __clang__
#pragma clang optimize off
#else
#pragma GCC optimize("O0")
#endif
"""
_COST_OF_OPTIMISING = 4
"""The compiler takes so many times as long with it."""


class _Unit(NamedTuple):
    key: str
    routines: frozenset[Routine]
    library: Future[ctypes.CDLL]

    @property
    def has_failed(self) -> bool:
        return self.library.done() and self.library.exception() is not None


_homes: weakref.WeakKeyDictionary[Builder, dict[str, _Unit]] = weakref.WeakKeyDictionary()
"""The unit that has each step, by the step's name."""


class Units:
    """The libraries that hold some steps."""

    def __init__(self, builder: Builder, homes: dict[str, _Unit]) -> None:
        self.builder, self._homes = builder, homes

    @classmethod
    def build(cls, builder: Builder, steps: Sequence[Step]) -> Units:
        """The compilation starts at once."""
        known, named = _homes.setdefault(builder, {}), {step.name: step for step in steps}
        new = [step for name, step in named.items() if name not in known or known[name].has_failed]
        for part in _spread(new):
            routines = frozenset(each for step in part for each in step.routines)
            key, library = builder.library(_unit_of(part), routines)
            known.update((step.name, _Unit(key, routines, library)) for step in part)
        return cls(builder, {name: known[name] for name in named})

    @classmethod
    def recall(cls, builder: Builder, steps: Sequence[Step], key: str) -> Units | None:
        """Those that ``store`` has listed under the key, if the cache still has them all."""
        if (contents := builder.cache.read(key)) is None:
            return None
        homes = {}
        for unit_key, calls, names in json.loads(contents):
            routines = frozenset(map(routine_from_json, calls))
            if not (library := builder.stored(unit_key, routines)):
                return None
            homes.update(dict.fromkeys(names, _Unit(unit_key, routines, library)))
        names = [step.name for step in steps]
        if homes.keys() != set(names):
            return None
        _homes.setdefault(builder, {}).update(homes)
        return cls(builder, {name: homes[name] for name in names})

    def store(self, key: str) -> None:
        names: dict[_Unit, list[str]] = {}
        for name, unit in self._homes.items():
            names.setdefault(unit, []).append(name)
        rows = [(unit.key, [*map(routine_to_json, unit.routines)], names[unit]) for unit in names]
        self.builder.cache.write(key, json.dumps(rows).encode())

    def code(self) -> bytes:
        """A ``sot_code``, once all is built. Raises ``BuildError`` if the compiler failed."""
        symbols = [(unit.library.result(), name) for name, unit in self._homes.items()]
        shared = [(library, name) for library, _ in symbols[:1] for name in _SERVICES]
        addresses = [ctypes.addressof(ctypes.c_char.in_dll(*each)) for each in shared + symbols]
        return array("Q", addresses or [0] * len(_SERVICES)).tobytes()


_SERVICES = "sot_run_in_parallel", "sot_finish"


def _unit_of(steps: Sequence[Step]) -> str:
    heavy, light = [x for x in steps if not x.is_light], [x for x in steps if x.is_light]
    return "\n".join([prelude(), source_of(heavy), _UNOPTIMISED, source_of(light)])


def _effort(step: Step) -> int:
    return len(step.code) // (_COST_OF_OPTIMISING if step.is_light else 1)


def _spread(steps: list[Step]) -> list[list[Step]]:
    """At least as many files as there are cores to compile them, of about equal effort."""
    total = sum(map(_effort, steps))
    count = min(core_count(), total // _SMALLEST_UNIT + 1, len(steps))
    count = max(count, min(total // _LARGEST_UNIT + 1, len(steps)))
    parts: list[list[Step]] = [[] for _ in range(count)]
    efforts = [0] * count
    for step in sorted(steps, key=_effort, reverse=True):
        lightest = efforts.index(min(efforts))
        parts[lightest].append(step)
        efforts[lightest] += _effort(step)
    return [part for part in parts if part]


@functools.cache
def prelude() -> str:
    """What the source of steps needs before it."""
    package = Path(__file__).parents[1]
    headers = "runtime/executable.h", "codegen/loops.h", "codegen/steps.h"
    stored = (each for each in TABLE.values() if each.computed_as)
    types = (f"typedef {t.storage} s_{t.name};\nDEFINE_VECTOR({t.name});" for t in stored)
    return "\n".join([*((package / name).read_text(encoding="utf-8") for name in headers), *types])


def source_of(steps: Iterable[Step]) -> str:
    return "\n".join(
        f"STEP({step.name}) {{\n{textwrap.indent(step.code, '    ')}\n}}\n" for step in steps
    )
