"""Finds the C compiler, learns what it builds for, and compiles with it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from sot_compiler.kernels import routines
from sot_compiler.toolchain import processes, targets
from sot_compiler.toolchain.processes import BuildError
from sot_compiler.toolchain.targets import Target

COMPILE_SECONDS = 300.0
PROBE_SECONDS = 30.0

_USUAL_NAMES = ("cc", "gcc", "clang")
# Nothing here changes a result: in particular, a * b + c is rounded twice, as in eager.
_FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-pipe", "-fvisibility=hidden", "-Wno-psabi"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fno-tree-vectorize"),
    *("-fwrapv", "-fno-strict-aliasing", "-Werror=implicit-function-declaration"),
)
_OLDEST = {"gcc": 9, "clang": 10}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    target: Target
    vector_bytes: int
    fingerprint: str
    """Covers all that decides what a source compiles to: compiler, flags, target and headers."""

    def compile(self, source: str, flags: Sequence[str] = ()) -> bytes:
        """Returns the contents of a shared library."""
        arguments = [*flags, f"-I{routines.FOLDER}", "-shared", "unit.c", "-o", "unit.so", "-lm"]
        files = {"unit.c": source}
        return processes.run([*self.command, *arguments], files, "unit.so", COMPILE_SECONDS)


def find_compiler(setting: str, target: Target | None = None) -> Compiler:
    """The compiler that ``CC`` names, or else the system's, set to build for the target.

    That is ``targets.selected()`` unless given. For another architecture than this machine's it
    is the cross compiler, unless ``CC`` names one.
    """
    try:
        target = target or targets.selected()
    except ValueError as error:
        raise BuildError(str(error)) from None
    if target.machine == targets.machine():
        return _probe(_command_words(setting), target)
    if setting:
        with contextlib.suppress(BuildError):
            return _probe(_command_words(setting), target)
    name = f"{target.machine}-linux-gnu-gcc"
    if not (path := shutil.which(name)):
        raise BuildError(f"building for {target.name} needs a cross compiler, such as {name}")
    return _probe([os.path.abspath(path)], target)


def is_installed(setting: str) -> bool:
    with contextlib.suppress(BuildError):
        return bool(_command_words(setting))
    return False


def _command_words(setting: str) -> list[str]:
    try:
        words = [setting] if os.path.isfile(setting) else shlex.split(setting)
    except ValueError as error:
        raise BuildError(f"CC={setting!r} is not a command: {error}") from None
    for name in words[:1] or _USUAL_NAMES:
        if path := shutil.which(name):
            return [os.path.abspath(path), *words[1:]]
    wanted = f"CC names {words[0]!r}, which was not found" if words else "no C compiler was found"
    raise BuildError(f"{wanted}. Install gcc or clang, or set CC to one of them")


def _command(words: Sequence[str], target: Target) -> tuple[str, ...]:
    # A launcher such as ccache keeps its compiler next to it, and the user's flags override ours.
    first_flag = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    program, user_flags = words[:first_flag], words[first_flag:]
    names_processor = any(flag.startswith(("-march=", "-mcpu=")) for flag in user_flags)
    return (*program, *_FLAGS, *(() if names_processor else target.flags), *user_flags)


def _probe(words: Sequence[str], target: Target) -> Compiler:
    command = _command(words, target)
    # The predefined macros name the compiler's version and every feature of the target.
    arguments = [f"-I{routines.FOLDER}", "-dM", "-E", "probe.c", "-o", "macros"]
    files = {"probe.c": '#include "vector.h"\n'}
    output = processes.run([*command, *arguments], files, "macros", PROBE_SECONDS)
    text = output.decode(errors="replace")
    macros = dict(re.findall(r"^#define (\w+) ?(.*)$", text, re.MULTILINE))
    if "__GNUC__" not in macros or "SOT_VECTOR_BYTES" not in macros:
        raise BuildError(f"{shlex.quote(command[0])} is neither gcc nor clang")
    kind = "clang" if "__clang__" in macros else "gcc"
    version = int(macros["__clang_major__" if kind == "clang" else "__GNUC__"])
    if version < _OLDEST[kind]:
        oldest = " or ".join(f"{name} {number}" for name, number in _OLDEST.items())
        raise BuildError(f"{kind} {version} is too old. Set CC to {oldest}, or a later one")
    if target.name in targets.TARGETS and f"__{target.machine}__" not in macros:
        raise BuildError(f"{shlex.quote(command[0])} does not build for {target.name}")
    if "__FAST_MATH__" in macros or macros.get("__FINITE_MATH_ONLY__") == "1":
        raise BuildError("CC asks for fast math, which would change results at NaN and infinity")
    if "__AVX512F__" in macros:
        command += ("-mprefer-vector-width=512",)  # Or clang splits each vector in two.
    facts = command, sorted(macros.items()), routines.headers_digest()
    digest = hashlib.sha256(repr(facts).encode())
    return Compiler(command, target, int(macros["SOT_VECTOR_BYTES"]), digest.hexdigest())
