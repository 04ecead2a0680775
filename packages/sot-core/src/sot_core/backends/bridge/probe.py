"""Tries the quick route in a child process, where a crash is harmless, and remembers a pass."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import resource
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import libpaddle

from sot_compiler import builds
from sot_compiler.runtime.programs import without_steps
from sot_compiler.views import View
from sot_core.backends.bridge import _call, autograd, tensors
from sot_core.backends.bridge.tensors import from_array
from sot_core.ops.dtypes import dtype_name

_SECONDS = 30
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def matcher(
    shape: Sequence[int | None], dtype: str, stop_gradient: bool
) -> Callable[[Any], bool] | None:
    """A quick test for a dense CPU tensor, if there is one. ``None`` is any size but 0."""
    return tensors.matcher(shape, dtype, stop_gradient) if "tensors" in connect() else None


@functools.cache
def connect() -> frozenset[str]:
    """Binds the parts that have passed, and names them: "tensors" and "nodes"."""
    with _lock:
        layouts = _layouts()
        for name, layout in layouts.items():
            _PARTS[name][0].bind(layout)
    return frozenset(layouts)


@functools.cache
def warn_of_losses(*, trains: bool) -> None:
    losses = []
    if "tensors" not in connect():
        losses.append("each call of compiled code takes some microseconds more for each tensor")
    if trains and "nodes" not in connect():
        losses.append("a second backward pass through it, as after retain_graph=True, raises")
    if losses:
        cause = "SOT cannot call the C++ functions of this build of Paddle"
        warnings.warn(
            f"{cause}, so compiled code is joined to it in Python: {'; '.join(losses)}.",
            stacklevel=2,
        )


def _layouts() -> dict[str, list[int]]:
    files = [*map(Path, (libpaddle.__file__, _call.__file__, __file__, autograd.__file__))]
    build = "bridge", paddle.__version__, paddle.version.commit, [f.stat().st_size for f in files]
    if answer := builds.remembers(*build):
        return dict(json.loads(answer))
    layouts = _ask_a_child()
    # A failure may come from this process's state or mode, and must not slow down all later ones.
    if len(layouts) == len(_PARTS):
        builds.remember(json.dumps(layouts).encode(), *build)
    return layouts


def _ask_a_child() -> dict[str, list[int]]:
    """A fork has Paddle loaded already. It may meet another thread's lock, and then times out."""
    reader, writer = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            _answer(writer)
    except OSError:
        os.close(reader)
        return {}
    finally:
        os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            lines = pipe.readlines()
    finally:
        with contextlib.suppress(ChildProcessError):  # The program ignores SIGCHLD.
            os.waitpid(child, 0)
    return dict(map(json.loads, lines))


def _answer(pipe: int) -> None:
    """Writes a line for each part that passes, and never returns."""
    try:
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        for each in (signal.SIGALRM, *_CRASHES):
            signal.signal(each, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(_SECONDS)
        for name, (module, test) in _PARTS.items():
            with contextlib.suppress(Exception), paddle.enable_grad():
                module.bind(layout := module.find_layout())
                test()
                os.write(pipe, json.dumps([name, layout]).encode() + b"\n")
    finally:
        os._exit(0)


def _expect(*conditions: Any) -> None:
    if not all(conditions):
        raise LookupError("Paddle does not behave as the extension expects")


def _try_tensors() -> None:
    """Every function of tensors.c, on a program that has operands but no steps."""
    dense = from_array(np.zeros((2, 3, 5), "int16"))
    matches = tensors.matcher((2, None, 5), "int16", True)
    assert matches
    unfit = dense.astype("int32"), dense[0], dense[:1], paddle.Tensor(), None
    _expect(matches(dense), not any(map(matches, unfit)))
    strided = from_array(np.zeros((5, 3, 2), "int16")).transpose([2, 1, 0])
    for is_written in (False, True):
        operands = View.allocate((2, 3, 5), "int16"), View.allocate((4, 2), "float32")
        words = without_steps(*operands, is_written=is_written)
        program = _call.Program(words, bytes(2 * tensors.WORD), b"l", None)
        (made,) = program(dense)
        _expect(made.shape == [4, 2], dtype_name(made.dtype) == "float32", not made.stop_gradient)
        _expect(made.place.is_cpu_place(), (program(strided) is None) == is_written)
        _expect(made.detach().fill_(3).numpy().sum() == 24)


class _Doubling(autograd.Tape):
    is_stale = False
    wanted: Sequence[int] = ()

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        if self.is_stale:
            raise autograd.StaleTensor
        self.wanted = [*autograd.wanted(2)]
        return [seeds[0] * 2, seeds[0] * 2]


def _try_nodes() -> None:
    """All that nodes.c mends: retained graphs, hooks, unused gradients and errors."""
    first, second, tape = from_array([1.0]), from_array([1.0]), _Doubling()
    first.stop_gradient = second.stop_gradient = False
    (output,) = autograd.join(tape, [first * 1, second * 1], (from_array([0.0]),))
    output.register_hook(lambda gradient: gradient * 5)
    for _ in range(2):
        (output * 1).backward(retain_graph=True)
    _expect(first.grad.item() == 20, tape.wanted == [1, 1])
    (found,) = paddle.grad(output * 1, second, retain_graph=True)
    _expect(found.item() == 10, tape.wanted[1])
    tape.is_stale = True
    _expect(_fails_backward(output, RuntimeError))
    tape.is_stale = False
    _expect(not _fails_backward(output, Exception), _fails_backward(output, SystemError))
    _expect(first.grad.item() == 30)


def _fails_backward(output: Any, kind: type[Exception]) -> bool:
    try:
        (output * 1).backward()
    except kind:
        return True
    return False


_PARTS: dict[str, tuple[Any, Callable[[], None]]] = {
    "tensors": (tensors, _try_tensors),
    "nodes": (autograd, _try_nodes),
}
