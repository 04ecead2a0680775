"""Whose a line is, and which of the user's lines and Layers a running frame belongs to."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType

import paddle

import sot_core
from sot_core.reasons import Location

OPTIMIZER_METHODS = ("step", "minimize", "clear_grad")

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PADDLE = os.path.dirname(paddle.__file__) + os.sep
_OWN = (os.path.dirname(__file__) + os.sep, os.path.dirname(sot_core.__file__) + os.sep, "<sot ")
_OWN_MODULES = ("sot_core", "sot_compiler", "sot_guards", "sot_psdb")
_STARTS_BLOCK = re.compile(r"\s*(class|def) ")
_SAVED_MODELS = (".json", ".pdmodel")
_AROUND_GRAPHS = ("sot_core.backends", "sot_core.sir", "sot_guards")
_HIGHER_GRADIENTS = "sot_core.backends.derivatives"
_SETTING_UP_CALLS = ("_find_and_load", "create_predictor", "set_value", "wait_until_compiled")
_SETTING_UP_MODULES = (
    "paddle.framework.io",
    "sot_compiler.",
    "sot_core.backends.native.plans",
    "sot_core.backends.verification",
    "sot_core.runtime.misses",
    "sot_psdb.rehearsals",
)


@functools.lru_cache(maxsize=4096)
def library_of(filename: str) -> str:
    """The installed package that the file is part of, or "" for the user's own."""
    if found := _INSTALLED.search(filename):
        return found[1]
    if filename.startswith(_PADDLE):
        return "paddle"
    return "Python" if filename.startswith(_STANDARD) else ""


def is_plumbing(filename: str) -> bool:
    """Whether a line there would tell the user nothing, unlike their own or a model library's."""
    is_paddles = library_of(filename) in ("paddle", "decorator", "Python", *_OWN_MODULES)
    is_generated = filename.startswith("<decorator-gen") or is_saved_model(filename)
    return is_paddles or is_generated or filename.startswith(_OWN)


def is_saved_model(filename: str) -> bool:
    return filename.endswith(_SAVED_MODELS)


def module_of(frame: FrameType) -> str:
    """Code that ``exec`` runs may have no ``__name__``, or one that is no string."""
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def is_ours(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith(("<sot ", "<guards>"))
    return is_generated or module_of(frame).startswith(_OWN_MODULES)


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """The innermost frame comes first. What has started our own command is left out."""
    frames = []
    while frame and module_of(frame) != "sot_psdb.cli":
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_setting_up(frames: Sequence[FrameType]) -> bool:
    """Importing, translating, compiling, and making or loading a model happen once."""
    return any(map(_sets_up, frames))


def _sets_up(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name in _SETTING_UP_CALLS or module_of(frame).startswith(_SETTING_UP_MODULES):
        return True
    is_layers = code.co_name in ("__init__", "set_state_dict") and code.co_argcount > 0
    return is_layers and issubclass(type(frame.f_locals.get("self")), paddle.nn.Layer)


def serves_a_graph(frames: Sequence[FrameType]) -> bool:
    """Whether Paddle has been called for our own ends, as by a guard or to store a gradient."""
    caller = next(programs_frames(frames), None)
    inner = frames[: frames.index(caller)] if caller else frames
    return any(module_of(each).startswith(_AROUND_GRAPHS) for each in inner)


def takes_higher_gradient(frames: Sequence[FrameType]) -> bool:
    """Across graphs, each such gradient computes its forward pass again, and so gains little."""
    return any(module_of(each) == _HIGHER_GRADIENTS for each in frames)


def programs_frames(frames: Sequence[FrameType]) -> Iterator[FrameType]:
    return (each for each in frames if not (is_ours(each) or is_plumbing(each.f_code.co_filename)))


def location_of(frame: FrameType) -> Location:
    code = frame.f_code
    return Location(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name)


def callee_of(frames: Sequence[FrameType]) -> str:
    """The Layer or optimizer that the program's innermost line is calling, as "Adam.step"."""
    caller = next(programs_frames(frames), None)
    inner = frames[: frames.index(caller)] if caller else frames
    for frame in reversed(inner):
        variables = frame.f_locals
        arguments = variables.get("args")
        first = arguments[0] if type(arguments) is tuple and arguments else None
        for owner in (variables.get("self"), first):
            if issubclass(type(owner), paddle.nn.Layer):
                return f"{type(owner).__name__}.forward"
            if issubclass(type(owner), paddle.optimizer.Optimizer):
                names = [each.__name__ for each in variables.values() if type(each) is FunctionType]
                names = [
                    name for name in (frame.f_code.co_name, *names) if name in OPTIMIZER_METHODS
                ]
                return ".".join([type(owner).__name__, *names[:1]])
    return ""


def title_of(location: Location) -> str:
    """The function's name, after that of its class if the source shows one."""
    filename, lineno, name = location
    if name == "<module>":
        return "the script"
    lines = linecache.getlines(filename)[:lineno][::-1]
    definition = re.compile(rf"(\s*)def {re.escape(name)}\b")
    for at, line in enumerate(lines):
        if found := definition.match(line):
            outer = (each for each in lines[at:] if _STARTS_BLOCK.match(each))
            holder = next((each for each in outer if not each.startswith(found[1])), "").split()
            is_method = holder[:1] == ["class"]
            return f"{re.split('[(:]', holder[1])[0]}.{name}" if is_method else name
    return name


def layer_of(frame: FrameType) -> str:
    """The name of the Layer's class, if the frame is a Layer's ``forward``."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount:
        return ""
    cls = type(frame.f_locals.get(code.co_varnames[0]))
    return cls.__name__ if issubclass(cls, paddle.nn.Layer) else ""
