"""Builds generated source together with the hand-written kernels that it calls."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from sot_compiler.toolchain import loader
from sot_compiler.toolchain.cache import DiskCache
from sot_compiler.toolchain.compiler import KERNELS_FOLDER, find_compiler
from sot_compiler.toolchain.jobs import Job

# Hand-written kernels already sum in an order of their own, so they may also fuse a * b + c.
_KERNEL_FLAGS = ("-ffp-contract=fast", "-pthread")


@dataclass(frozen=True)
class Kernel:
    """One file of ``kernels/``, compiled with ``SOT_<VARIANT>`` defined for each variant."""

    file: str
    variants: tuple[str, ...] = ()
    needs: tuple[Kernel, ...] = ()

    @property
    def name(self) -> str:
        """What C code calls it by."""
        return "_".join(("sot", self.file, *self.variants))


_THREADS = Kernel("threads")


class _Builder:
    """Builds with one compiler and one cache, and builds each kernel and each source once."""

    def __init__(self, compiler: str, folder: str) -> None:
        self.compiler = Job(lambda: find_compiler(compiler))
        self._cache = DiskCache(folder)
        self._jobs: dict[object, Job[ctypes.CDLL]] = {}

    def kernel(self, kernel: Kernel) -> Job[ctypes.CDLL]:
        imports = {} if kernel == _THREADS else self._imports(kernel.needs)
        return self._once(kernel, lambda: self._build_kernel(kernel, imports))

    def library(self, source: str, kernels: Iterable[Kernel]) -> Job[ctypes.CDLL]:
        imports = self._imports(kernels)
        key = hashlib.sha256(source.encode()).digest(), frozenset(imports)
        return self._once(key, lambda: self._build(source, (), imports))

    def _once(self, key: object, work: Callable[[], ctypes.CDLL]) -> Job[ctypes.CDLL]:
        job = self._jobs.get(key)
        # What failed once, say on a full disk, gets another chance with the next graph.
        if job is None or (job.done() and job.exception()):
            job = self._jobs[key] = Job(work)
        return job

    def _imports(self, kernels: Iterable[Kernel]) -> dict[str, Job[ctypes.CDLL]]:
        imports = {kernel.name: self.kernel(kernel) for kernel in kernels}
        return {**imports, "sot_runtime": self.kernel(_THREADS)}

    def _build_kernel(self, kernel: Kernel, imports: dict[str, Job[ctypes.CDLL]]) -> ctypes.CDLL:
        source = (KERNELS_FOLDER / f"{kernel.file}.c").read_text(encoding="utf-8")
        defines = (f"-DSOT_{variant.upper()}" for variant in kernel.variants)
        source = f'#line 1 "{kernel.file}.c"\n{source}'
        library = self._build(source, (*_KERNEL_FLAGS, *defines), imports)
        if kernel == _THREADS:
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


def submit(source: str, kernels: Iterable[Kernel] = ()) -> Future[ctypes.CDLL]:
    """Starts to build source that calls ``kernels``. If it fails, the result is a BuildError."""
    return _builder().library(source, kernels)


def vector_bytes() -> int:
    """The width of the vectors in ``vector.h``. Raises ``BuildError`` without a compiler."""
    return _builder().compiler.result().vector_bytes
