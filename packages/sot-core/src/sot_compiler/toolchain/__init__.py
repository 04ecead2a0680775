"""Turns C source into loaded libraries, in the background and through a cache on disk."""

from sot_compiler.toolchain.builder import look_for_compiler, submit, vector_bytes
from sot_compiler.toolchain.jobs import wait_all
from sot_compiler.toolchain.processes import BuildError

__all__ = ["BuildError", "look_for_compiler", "submit", "vector_bytes", "wait_all"]
