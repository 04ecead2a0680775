"""Loads libraries from bytes, and connects them to each other and to Paddle's thread count."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import tempfile

from sot_compiler.toolchain.interruptions import reraise_interruption
from sot_compiler.toolchain.processes import BuildError


def load(contents: bytes) -> ctypes.CDLL:
    """Loads a private copy, so that what runs is what was checked, whatever befalls the cache."""
    try:
        return _load_from_temporary_file(contents)
    except OSError as error:  # The temporary folder is full, or mounted noexec.
        if type(error) is not OSError:  # The dynamic loader's errors have no number either.
            reraise_interruption(error)
        with contextlib.suppress(OSError, AttributeError):
            return _load_from_memory(contents)
        raise BuildError(f"compiled code could not be loaded: {error}") from None


def _load_from_temporary_file(contents: bytes) -> ctypes.CDLL:
    descriptor, path = tempfile.mkstemp(".so", "sot-")
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        return ctypes.CDLL(path)
    finally:
        os.unlink(path)


def _load_from_memory(contents: bytes) -> ctypes.CDLL:
    # It stays open: the dynamic loader would take a reused path for the same library.
    descriptor = os.memfd_create("sot")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(contents)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError:
        os.close(descriptor)
        raise


def link(library: ctypes.CDLL, pointer: str, provider: ctypes.CDLL, symbol: str) -> None:
    """Sets one of the library's pointers to the address of the provider's symbol."""
    address = ctypes.addressof(ctypes.c_char.in_dll(provider, symbol))
    ctypes.c_void_p.in_dll(library, pointer).value = address


def follow_paddles_thread_count(threads: ctypes.CDLL) -> None:
    """Paddle has no getter for its count, but hands it to the OpenMP runtime that it links."""
    count = os.environ.get("OMP_NUM_THREADS", "")
    if count.isdecimal():
        ctypes.c_int.in_dll(threads, "sot_fixed_thread_count").value = int(count)
    if path := getattr(sys.modules.get("paddle.base.libpaddle"), "__file__", None):
        with contextlib.suppress(OSError, ValueError):  # This Paddle was built without OpenMP.
            paddle = ctypes.CDLL(path, os.RTLD_NOLOAD)
            link(threads, "sot_ask_thread_count", paddle, "omp_get_max_threads")
