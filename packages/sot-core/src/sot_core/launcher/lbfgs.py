"""Paddle's L-BFGS, with its two-loop recursion compiled once for every length of history.

The line search branches on tensors at each turn, so CPython runs it, and the rest of ``step``.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import paddle
from paddle.optimizer import LBFGS

from sot_core.launcher.outlining import Source, lines_of
from sot_core.ops.rules.table import own_name
from sot_core.runtime.continuations import Context, shared_context
from sot_core.runtime.driver import call
from sot_core.sir import curvature
from sot_core.sir.graph import Statement, Value
from sot_core.tracer.handlers.tensors import dense_tensor
from sot_core.tracer.polyfills.training import as_break
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import Constant, Variable

STEP = vars(LBFGS)["step"]
_KNOWN_RECURSION, _ITS_STATEMENTS = "60e78c0318cc035c", 4
"""The digest of the statements that are replaced. With any others, Paddle's own step runs."""
_LARGEST_HISTORY = 1 << 25
"""Elements. The history is stacked for each call, which must not double a large one."""


@functools.cache
def step_for(context: Context, is_early: Callable[[], bool] = bool) -> Callable[..., Any]:
    """What to call for ``LBFGS.step``. The recursion stays eager while it ``is_early``."""
    original = inspect.unwrap(STEP)
    try:
        source = Source(original.__code__, original.__globals__)
    except LookupError:
        return STEP
    for block in source.blocks():
        for start, first in enumerate(block):
            statements = block[start : start + _ITS_STATEMENTS]
            if isinstance(first, ast.Assign) and _digest(statements) == _KNOWN_RECURSION:
                code, _ = source.outlined({lines_of(statements): _Recursion(context, is_early)})
                return FunctionType(code, original.__globals__)
    return STEP


def _digest(statements: list[ast.stmt]) -> str:
    text = "\n".join(map(ast.unparse, statements))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Recursion:
    """Runs in place of the outlined statements."""

    def __init__(self, context: Context, is_early: Callable[[], bool]) -> None:
        self._is_early = is_early
        self._context = shared_context(context.options._replace(dynamic=True))

    def run(self, scope: FunctionType) -> bool:
        cells = dict(zip(scope.__code__.co_freevars, scope.__closure__ or ()))
        names = "flat_grad", "H_diag", "old_sk", "old_yk", "ro"
        gradient, scale, *history = (cells[name].cell_contents for name in names)
        count = len(history[0])
        if count < 2 or count * gradient.shape[0] > _LARGEST_HISTORY or self._is_early():
            return False
        arguments = gradient, scale, *map(paddle.stack, history)
        cells["d"].cell_contents, shares = call(self._context, direction, arguments, {})
        cells["al"].cell_contents[:count] = paddle.unbind(shares)
        return True

    def tidy_traceback(self) -> None:
        pass


def direction(gradient: Any, scale: Any, steps: Any, changes: Any, weights: Any) -> tuple[Any, Any]:
    history = steps, changes, weights
    vector, shares = curvature.backward_loop(-gradient, *history)
    return curvature.forward_loop(vector * scale, *history, shares)[0], shares


def _record(function: Any, like: list[int], t: Any, /, *args: Variable) -> Outcome:
    """The results are like the arguments at these places."""
    nodes = tuple(dense_tensor(t, each).node for each in args)
    results = [Value(nodes[place].meta) for place in like]
    statement = Statement(own_name(function), function, nodes, {}, results, grad_enabled=False)
    return t.recorder.append(statement, {})


handles(curvature.backward_loop)(functools.partial(_record, curvature.backward_loop, [0, 3]))
handles(curvature.forward_loop)(functools.partial(_record, curvature.forward_loop, [0]))


@handles(STEP)
def _step_in_translated_code(t: Any, optimizer: Variable, /, closure: Variable) -> Outcome:
    return t.inline(as_break, Constant(_step_translating), Constant(t.context), optimizer, closure)


def _step_translating(context: Context, optimizer: Any, closure: Callable[[], Any]) -> Any:
    return step_for(context)(optimizer, lambda: call(context, closure, (), {}))
