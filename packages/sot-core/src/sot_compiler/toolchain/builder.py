"""Builds generated source together with the hand-written routines that it calls."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from sot_compiler.kernels.routines import THREADS, Routine
from sot_compiler.toolchain import loader
from sot_compiler.toolchain.cache import DiskCache
from sot_compiler.toolchain.compiler import find_compiler
from sot_compiler.toolchain.jobs import Job


class _Builder:
    """Builds with one compiler and one cache, and builds each routine and each source once."""

    def __init__(self, compiler: str, folder: str) -> None:
        self.compiler = Job(lambda: find_compiler(compiler))
        self._cache = DiskCache(folder)
        self._jobs: dict[object, Job[ctypes.CDLL]] = {}

    def routine(self, routine: Routine) -> Job[ctypes.CDLL]:
        imports = {} if routine == THREADS else self._imports(routine.needs)
        return self._once(routine, lambda: self._build_routine(routine, imports))

    def library(self, source: str, routines: Iterable[Routine]) -> Job[ctypes.CDLL]:
        imports = self._imports(routines)
        key = hashlib.sha256(source.encode()).digest(), frozenset(imports)
        return self._once(key, lambda: self._build(source, (), imports))

    def _once(self, key: object, work: Callable[[], ctypes.CDLL]) -> Job[ctypes.CDLL]:
        job = self._jobs.get(key)
        # What failed once, say on a full disk, gets another chance with the next graph.
        if job is None or (job.done() and job.exception()):
            job = self._jobs[key] = Job(work)
        return job

    def _imports(self, routines: Iterable[Routine]) -> dict[str, Job[ctypes.CDLL]]:
        imports = {routine.name: self.routine(routine) for routine in routines}
        return {**imports, "sot_runtime": self.routine(THREADS)}

    def _build_routine(self, routine: Routine, imports: dict[str, Job[ctypes.CDLL]]) -> ctypes.CDLL:
        library = self._build(routine.source, routine.flags, imports)
        if routine == THREADS:
            loader.follow_paddles_thread_count(library)
        return library

    def _build(
        self, source: str, flags: tuple[str, ...], imports: dict[str, Job[ctypes.CDLL]]
    ) -> ctypes.CDLL:
        compiler = self.compiler.result()
        pointers = (f"SOT_IMPORT({name});" for name in sorted(imports.keys() - {"sot_runtime"}))
        source = "\n".join(('#include "kernels.h"', *pointers, "#line 1", source))
        key = hashlib.sha256(repr((compiler.fingerprint, flags, source)).encode()).hexdigest()
        if contents := self._cache.read(key):
            library = loader.load(contents)
        else:
            contents = compiler.compile(source, flags)
            library = loader.load(contents)
            self._cache.write(key, contents)
        for pointer, provider in imports.items():
            loader.link(library, pointer, provider.result(), "sot_entry")
        return library


_builder_for = functools.cache(_Builder)


def configuration() -> tuple[str, str]:
    """The compiler and the cache folder that the environment names. Either may be empty."""
    return os.environ.get("CC", "").strip(), os.environ.get("SOT_CACHE_DIR", "").strip()


def _builder() -> _Builder:
    return _builder_for(*configuration())


def submit(source: str, routines: Iterable[Routine] = ()) -> Future[ctypes.CDLL]:
    """Starts to build source that calls ``routines``. If it fails, the result is a BuildError."""
    return _builder().library(source, routines)


def vector_bytes() -> int:
    """The width of the vectors in ``vector.h``. Raises ``BuildError`` without a compiler."""
    return _builder().compiler.result().vector_bytes
