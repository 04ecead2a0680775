"""Builds generated source together with the hand-written routines that it calls."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from sot_compiler.kernels.routines import THREADS, Routine, headers_digest
from sot_compiler.toolchain import loader, targets
from sot_compiler.toolchain.cache import DiskCache
from sot_compiler.toolchain.compiler import Compiler, find_compiler, is_installed
from sot_compiler.toolchain.interruptions import reraise_interruption
from sot_compiler.toolchain.jobs import Job
from sot_compiler.toolchain.processes import BuildError
from sot_compiler.toolchain.targets import Target

PREBUILT = Path(__file__).with_name("prebuilt")
"""The routines that came with the package. They serve unless ``CC`` is set."""

_Imports = dict[str, Job[ctypes.CDLL]]


class Builder:
    """Builds with one compiler, cache and target, and builds each routine and each source once.

    Its keys do not depend on the compiler's version, so that a warm cache needs no compiler.
    """

    def __init__(self, setting: str, cache: DiskCache, target: Target) -> None:
        self.cache, self._setting, self._target = cache, setting, target
        # What "native" means depends on the processor.
        features = sorted(targets.processor_features()) if "native" in setting else ()
        self._identity = setting, target, features, headers_digest()
        self._jobs: dict[Hashable, Job[Any]] = {}

    def key(self, *facts: Any) -> str:
        return hashlib.sha256(repr((self._identity, facts)).encode()).hexdigest()

    def compiler(self) -> Compiler:
        return self._once("compiler", lambda: find_compiler(self._setting, self._target)).result()

    def routine(self, routine: Routine) -> Job[ctypes.CDLL]:
        imports = {} if routine == THREADS else self._imports(routine.needs)
        return self._once(routine, lambda: self._load_routine(routine, imports))

    def library(self, source: str, routines: Collection[Routine]) -> tuple[str, Job[ctypes.CDLL]]:
        """Its key, and the library."""
        source = with_imports(source, routines)
        key, imports = self.key(source), self._imports(routines)
        return key, self._once(key, lambda: self._load(key, imports, source))

    def stored(self, key: str, routines: Collection[Routine]) -> Job[ctypes.CDLL] | None:
        """The library of that key, unless it or a routine would have to be compiled."""
        if not (self.cache.has(key) and all(map(self._has, (*routines, THREADS)))):
            return None
        imports = self._imports(routines)
        return self._once(key, lambda: self._load(key, imports))

    def object(self, source: str, flags: tuple[str, ...]) -> Job[bytes]:
        """What the flags make of the source, which is not loaded."""
        key = self.key("object", source, flags)

        def compiled() -> bytes:
            if not (contents := self.cache.read(key)):
                self.cache.write(key, contents := self.compiler().compile(source, flags))
            return contents

        return Job(compiled)

    def prebuilt_name(self, routine: Routine) -> str:
        """It covers the source, so a file is never used for an edited routine."""
        return f"{routine.name}-{self._target.name}-{self._key_of(routine)[:24]}.so"

    def compile_routine(self, routine: Routine, *flags: str) -> bytes:
        source = with_imports(routine.source, routine.needs)
        return self.compiler().compile(source, (*routine.flags, *flags))

    def _has(self, routine: Routine) -> bool:
        is_here = routine in self._jobs or self.cache.has(self._key_of(routine))
        is_here = is_here or (PREBUILT / self.prebuilt_name(routine)).exists()
        return is_here and all(map(self._has, routine.needs))

    def _once(self, key: Hashable, work: Callable[[], Any]) -> Job[Any]:
        job = self._jobs.get(key)
        # What failed once, say on a full disk, gets another chance with the next graph.
        if job is None or (job.done() and job.exception()):
            job = self._jobs[key] = Job(work)
        return job

    def _imports(self, routines: Iterable[Routine]) -> _Imports:
        imports = {routine.name: self.routine(routine) for routine in routines}
        return {**imports, "sot_runtime": self.routine(THREADS)}

    def _key_of(self, routine: Routine) -> str:
        return self.key(routine, routine.source, routine.flags)

    def _load_routine(self, routine: Routine, imports: _Imports) -> ctypes.CDLL:
        try:
            library = loader.load((PREBUILT / self.prebuilt_name(routine)).read_bytes())
        except (OSError, BuildError) as error:
            reraise_interruption(error)
            source = with_imports(routine.source, routine.needs)
            library = self._load(self._key_of(routine), imports, source, routine.flags)
        else:
            _link(library, imports)
        if routine == THREADS:
            loader.follow_paddles_thread_count(library)
        return library

    def _load(
        self, key: str, imports: _Imports, source: str = "", flags: tuple[str, ...] = ()
    ) -> ctypes.CDLL:
        library = None
        if contents := self.cache.read(key):
            # It may have been built against a newer C library.
            with contextlib.suppress(BuildError):
                library = loader.load(contents)
        if library is None:
            if not source:
                raise BuildError("an entry of the compile cache is damaged")
            contents = self.compiler().compile(source, flags)
            library = loader.load(contents)
            self.cache.write(key, contents)
        _link(library, imports)
        return library


def _link(library: ctypes.CDLL, imports: _Imports) -> None:
    for pointer, provider in imports.items():
        loader.link(library, pointer, provider.result(), "sot_entry")


def with_imports(source: str, routines: Iterable[Routine]) -> str:
    pointers = sorted(f"SOT_IMPORT({routine.name});" for routine in routines)
    return "\n".join(('#include "kernels.h"', *pointers, "#line 1", source))


_cache_in = functools.cache(DiskCache)


@functools.cache
def _builder_for(setting: str, cache: DiskCache, target: Target) -> Builder:
    return Builder(setting, cache, target)


def disk_cache() -> DiskCache:
    return _cache_in(os.environ.get("SOT_CACHE_DIR", "").strip())


def builder_for(target: Target) -> Builder:
    return _builder_for(os.environ.get("CC", "").strip(), disk_cache(), target)


def builders() -> list[Builder]:
    """The one that the environment asks for; then others, whose cached code would run here too."""
    setting, cache = os.environ.get("CC", "").strip(), disk_cache()
    try:
        chosen = targets.selected()
    except ValueError as error:
        raise BuildError(str(error)) from None
    usable = targets.supported()[targets.supported().index(chosen) :]
    # Where CC names nothing that exists, what the default compiler has built is better than replay.
    settings = [setting, ""] if setting and not is_installed(setting) else [setting]
    return [_builder_for(each, cache, target) for each in settings for target in usable]


def submit(source: str, routines: Iterable[Routine] = ()) -> Future[ctypes.CDLL]:
    """Starts to build source that calls ``routines``. If it fails, the result is a BuildError."""
    return builders()[0].library(source, set(routines))[1]


def look_for_compiler() -> None:
    """Starts to, so that a later build need not wait for it. That build reports any failure."""
    Job(lambda: builders()[0].compiler())


def vector_bytes() -> int:
    """The width of the vectors in ``vector.h``. Raises ``BuildError`` without a compiler."""
    return builders()[0].compiler().vector_bytes
