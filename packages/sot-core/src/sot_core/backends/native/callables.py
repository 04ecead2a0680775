"""An executable's programs, as functions of Paddle's tensors and of the symbols' values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from sot_compiler import builds
from sot_compiler.builds import Loaded
from sot_compiler.compiler import Request
from sot_compiler.ir.symbols import Symbol
from sot_core.backends.bridge import _call
from sot_core.backends.comparison import agrees
from sot_core.backends.derivatives import GradientFunction
from sot_core.backends.native.checking import GRADIENT_TOLERANCE
from sot_core.backends.verification import Disagreement, Inconclusive, Verification


def program(
    loaded: Loaded,
    name: str,
    symbols: Sequence[Symbol],
    leaves: Sequence[bool],
    fallback: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """``leaves`` says which outputs need a gradient. With no fallback, it may give ``None``."""
    executable, kinds = loaded.executable, b"".join(b"l" if flag else b"p" for flag in leaves)
    if len(executable.parameters) == len(symbols):
        return _call.Program(executable.programs[name], loaded.code, kinds, fallback)
    compiled = _call.Program(executable.programs[name], loaded.code, kinds, None)
    names, texts = ", ".join(map(repr, symbols)), (each.text for each in executable.parameters)
    parameters = eval(f"lambda {names}: ({', '.join(texts)})", {"math": math})

    def with_more_parameters(*arguments: Any) -> Any:
        tensors, numbers = arguments[: -len(symbols)], arguments[-len(symbols) :]
        outputs = compiled(*tensors, *parameters(*numbers))
        return fallback(*arguments) if outputs is None and fallback else outputs

    return with_more_parameters


class CompiledGradient:
    """A higher gradient, which is interpreted until its code is ready and checked."""

    def __init__(
        self,
        request: Request,
        interpret: GradientFunction,
        verification: Verification,
        *,
        wait: bool,
    ) -> None:
        self._request, self._interpret, self._verification = request, interpret, verification
        self._key, self._wait = request.key(), wait
        self._build = builds.build({self._key: request}, in_worker=not wait)
        self._program: Callable[..., Any] = lambda *arguments: None

    def __call__(self, inputs: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
        outputs = None
        if self._verification.passed:
            outputs = self._program(*inputs, *numbers)
        elif self._wait or self._build.done():
            outputs = self._verification.attempt(self._check, inputs, numbers)
        return outputs or self._interpret(inputs, numbers)

    def _check(self, inputs: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
        loaded, leaves = (
            self._build.result()[self._key],
            [True] * len(self._request.function.outputs),
        )
        self._program = program(loaded, "forward", self._request.symbols, leaves)
        if (outputs := self._program(*inputs, *numbers)) is None:
            raise Inconclusive
        for found, wanted in zip(outputs, self._interpret(inputs, numbers)):
            if not agrees(found, wanted, tolerance=GRADIENT_TOLERANCE, on_average=True):
                raise Disagreement("a higher gradient differs from that of Paddle's operators")
        return outputs
