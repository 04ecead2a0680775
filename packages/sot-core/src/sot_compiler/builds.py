"""Brings executables into this process: from memory, from the disk cache, or by compiling them."""

from __future__ import annotations

import contextlib
import hashlib
import math
import pickle
import weakref
from collections.abc import Mapping
from concurrent.futures import Future

from sot_compiler.compiler import Request, compile_function, own_digest
from sot_compiler.runtime.executable import Executable
from sot_compiler.toolchain import BuildError
from sot_compiler.toolchain.builder import Builder, builders, disk_cache, look_for_compiler
from sot_compiler.toolchain.jobs import Job
from sot_compiler.toolchain.units import Units, source_of
from sot_compiler.worker import compile_elsewhere

_living: weakref.WeakValueDictionary[tuple[Builder, str], Loaded] = weakref.WeakValueDictionary()


class Loaded:
    """An executable whose machine code is in this process."""

    def __init__(self, executable: Executable, units: Units, key: str = "") -> None:
        self.executable, self._key, self._builder = executable, key, units.builder
        self.code = units.code()
        """A ``sot_code`` (see executable.h)."""
        self._passed: set[str] = set()
        _living[units.builder, key] = self

    @property
    def source(self) -> str:
        return source_of(self.executable.steps)

    def has_passed(self, check: str) -> bool:
        """Whether this code has passed a check of that name, in this process or an earlier one."""
        return check in self._passed or self._builder.cache.read(self._note(check)) is not None

    def note_passed(self, check: str) -> None:
        self._passed.add(check)
        self._builder.cache.write(self._note(check), b"")

    def _note(self, check: str) -> str:
        return self._builder.key("passed", self._key, check)


def _recall(key: str, request: Request) -> Loaded | None:
    """The request's code if it needs no compiling, for the best target that it was built for."""
    for builder in builders():
        if (loaded := _living.get((builder, key))) and _applies(loaded.executable, request):
            return loaded
        executable = _stored(builder, key, request)
        units = executable and Units.recall(builder, executable.steps, builder.key("units", key))
        if executable and units:
            with contextlib.suppress(BuildError):
                return Loaded(executable, units, key)
    return None


def build(requests: Mapping[str, Request], *, in_worker: bool) -> Future[dict[str, Loaded]]:
    """Code for the requests, by their keys. It is done at once if all of it can be recalled.

    The scheduler runs here or in a worker process. The C compiler never delays the caller.
    """
    recalled = {key: each for key in requests if (each := _recall(key, requests[key]))}
    if len(recalled) == len(requests):
        done: Future[dict[str, Loaded]] = Future()
        done.set_result(recalled)
        return done
    builder = builders()[0]
    look_for_compiler()
    started: dict[str, tuple[Executable, Units]] = {}

    def start(key: str, executable: Executable) -> None:
        started[key] = executable, Units.build(builder, executable.steps)

    def start_new(key: str, executable: Executable) -> None:
        # At once, for the next process, since this one may exit before the C compiler is done.
        builder.cache.write(key, executable.to_bytes())
        start(key, executable)

    new = []
    for key, request in requests.items():
        if key in recalled:
            continue
        if stored := _stored(builder, key, request):
            start(key, stored)
            continue
        new.append(key)
        if not in_worker:
            start_new(key, compile_function(request))
    pickled = pickle.dumps([requests[key] for key in new]) if in_worker and new else None

    def finish() -> dict[str, Loaded]:
        if pickled:
            builder.compiler()  # Without one, the worker's time would be wasted.
            for key, executable in zip(new, compile_elsewhere(pickled)):
                start_new(key, executable)
        loaded = {key: Loaded(*started[key], key) for key in started}
        for key, (_, units) in started.items():
            units.store(builder.key("units", key))
        return recalled | loaded

    return Job(finish)


def remembers(*facts: object) -> bytes | None:
    """What ``remember`` was told about these facts, by any process that shares the cache."""
    return disk_cache().read(_digest(facts))


def remember(contents: bytes, *facts: object) -> None:
    disk_cache().write(_digest(facts), contents)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr((own_digest(), facts)).encode()).hexdigest()


def _stored(builder: Builder, key: str, request: Request) -> Executable | None:
    contents = builder.cache.read(key)
    executable = Executable.from_bytes(contents) if contents else None
    return executable if executable and _applies(executable, request) else None


def _applies(executable: Executable, request: Request) -> bool:
    """It may have been compiled for other values of the symbols."""
    values = {symbol.name: symbol.hint for symbol in request.symbols}
    try:
        return all(eval(text, {"math": math}, values) for text in executable.assumptions)
    except (ArithmeticError, ValueError):
        return False
