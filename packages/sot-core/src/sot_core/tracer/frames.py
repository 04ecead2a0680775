"""Frames are data: a call pushes one, and a graph break keeps them all."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import paddle

from sot_core.bytecode.instructions import BytecodeProgram, Instruction
from sot_core.bytecode.liveness import live_slots
from sot_core.bytecode.lowering import lower
from sot_core.reasons import Location
from sot_core.tracer.values import NONE, Generator, Variable

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PADDLE = os.path.dirname(paddle.__file__) + os.sep
_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_OWN_PACKAGES = ("sot_core", "sot_compiler", "sot_guards")

_PADDLES_LAYERS = ("paddle.nn.layer.", "paddle.vision.models.")
# These manage state that only the real calls can keep right.
_SEALED_PADDLE = tuple(
    f"paddle.{name}"
    for name in ("amp", "autograd", "distributed", "framework.io", "hapi", "io", "jit", "optimizer")
)
_JACOBIANS = "paddle.autograd.autograd"
_UNSEALED = {
    "paddle.autograd.backward_mode": ("backward",),
    "paddle.optimizer.optimizer": ("clear_grad",),
}


class Author(enum.Enum):
    USER = "code whose tensor work is worth a graph"
    LIBRARY = "code that runs as one call if it cannot be simulated"
    SEALED = "a part of Paddle that runs as one call unless it merely looks things up"
    TRANSLATOR = "our own stand-ins, which need no guards and appear in no traceback"


class Place(NamedTuple):
    """A frame without its values: the part that a continuation is keyed on."""

    program: BytecodeProgram
    position: int
    depth: int
    author: Author
    is_handling: bool

    @property
    def is_guarded(self) -> bool:
        """Whether an exception in the last instruction would reach a handler."""
        return self.program.instructions[self.position - 1].handler is not None

    @property
    def location(self) -> Location:
        return _location(self.program, self.position)


def _location(program: BytecodeProgram, position: int) -> Location:
    code, line = program.code, program.instructions[position and position - 1].line
    return Location(code.co_filename, line or code.co_firstlineno, code.co_name)


class Frame:
    __slots__ = (
        "author", "called_at", "generator", "handled", "index", "instructions", "is_indivisible",
        "looks_up", "namespace", "program", "rounds", "slots", "stack", "work_before",
    )  # fmt: skip

    def __init__(
        self, program: BytecodeProgram, namespace: Variable, slots: list[Variable], author: Author
    ):
        self.program, self.namespace, self.slots, self.author = program, namespace, slots, author
        self.instructions: Sequence[Instruction] = program.instructions
        self.index = 0
        self.stack: list[Variable] = []
        self.handled: Variable = NONE
        self.generator: Generator | None = None
        self.rounds = 0
        self.called_at: int | None = None
        """The step that pushed it, unless the segment began with it."""
        self.work_before = 0
        self.is_indivisible = False
        """Whether no segment may end inside it, so that its call is made for real instead."""
        self.looks_up: tuple[Variable, str] | None = None
        """The object and the name, if it was called to find an attribute."""

    @property
    def first_step(self) -> int:
        return 0 if self.called_at is None else self.called_at + 1

    @property
    def place(self) -> Place:
        is_handling = self.handled is not NONE
        return Place(self.program, self.index, len(self.stack), self.author, is_handling)

    @property
    def location(self) -> Location:
        return _location(self.program, self.index)

    @property
    def is_users(self) -> bool:
        """Whether a user would recognise the code as their own, or their model library's."""
        return self.author is Author.USER and not self.program.code.co_filename.startswith(_PADDLE)

    def live_slots(self) -> frozenset[int]:
        """The slots that may still be read, also if the last instruction raises."""
        live = _liveness(self.program)
        handler = self.instructions[self.index - 1].handler if self.index else None
        return live[self.index] | live[handler.target] if handler else live[self.index]


_programs: dict[int, BytecodeProgram] = {}
_liveness = functools.lru_cache(maxsize=None)(live_slots)


def program_of(code: CodeType) -> BytecodeProgram:
    # Keyed on identity: code objects from different files can compare equal.
    return _programs.get(id(code)) or _programs.setdefault(id(code), lower(code))


def forget_programs() -> None:
    """Our own code stays, since it never changes and most translations need it."""
    for key, program in list(_programs.items()):
        if not program.code.co_filename.startswith(_OWN_PACKAGE):
            _programs.pop(key, None)
    _liveness.cache_clear()


_capturing: weakref.WeakSet[CodeType] = weakref.WeakSet()


def note_markers(function: Any) -> None:
    """The marker only chooses between a graph and a break, so it needs no guard."""
    options = getattr(function, "___jit_transform_options___", None)
    if getattr(options, "_need_capture_control_flow", False):
        _capturing.add(function.__code__)


def captures_branches(frame: Frame) -> bool:
    return frame.program.code in _capturing


def author_of(code: CodeType, namespace: dict[str, Any]) -> Author:
    module = dict.get(namespace, "__name__")
    module = module if type(module) is str else ""
    if module.startswith(
        (
            "sot_core.tracer.polyfills",
            "sot_core.bytecode",
            "sot_core.runtime.wrappers",
            "sot_core.runtime.twins",
            "sot_core.runtime.recompute",
        )
    ):
        return Author.TRANSLATOR
    package, path = module.partition(".")[0], code.co_filename
    if package == "paddle":
        # Paddle's layers are models like any other.
        is_layer = module.startswith(_PADDLES_LAYERS) and module != "paddle.nn.layer.layers"
        if is_layer or code.co_name == "forward":
            return Author.USER
        is_open = module == _JACOBIANS or code.co_name in _UNSEALED.get(module, ())
        is_sealed = module.startswith(_SEALED_PADDLE) and not is_open
        return Author.SEALED if is_sealed else Author.LIBRARY
    if "site-packages" in path or "dist-packages" in path:
        return Author.USER if _uses_paddle(package, namespace) else Author.LIBRARY
    is_standard = (
        path.startswith((_STANDARD_LIBRARY, "<frozen ", "<sot ", "<guards>")) and package != "test"
    )
    return Author.LIBRARY if is_standard or package in _OWN_PACKAGES else Author.USER


def _uses_paddle(package: str, namespace: dict[str, Any]) -> bool:
    if package in ("sot_core", "sot_guards", ""):
        return not package
    # The package may first have been met while it was being imported.
    return _has_imported_paddle(namespace) or _has_module_with_paddle(package)


@functools.cache
def _has_module_with_paddle(package: str) -> bool:
    modules = (sys.modules.get(name) for name in [*sys.modules] if name.startswith(package))
    namespaces = (object.__getattribute__(module, "__dict__") for module in modules if module)
    return any(map(_has_imported_paddle, namespaces))


def _has_imported_paddle(namespace: dict[str, Any]) -> bool:
    return any(dict.__contains__(namespace, name) for name in ("paddle", "nn"))
