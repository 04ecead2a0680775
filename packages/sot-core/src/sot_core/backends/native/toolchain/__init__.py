"""Turns C source into loaded libraries, in the background and through a cache on disk."""

from sot_core.backends.native.toolchain.builder import Kernel, submit, vector_bytes
from sot_core.backends.native.toolchain.jobs import wait_all
from sot_core.backends.native.toolchain.processes import BuildError

__all__ = ["BuildError", "Kernel", "submit", "vector_bytes", "wait_all"]
