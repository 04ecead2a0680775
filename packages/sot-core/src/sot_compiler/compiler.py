"""From a function in IR to an executable."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sot_compiler.codegen import render
from sot_compiler.codegen.calls import Call
from sot_compiler.ir import Function, rewrite, show, topological
from sot_compiler.ir.symbols import Expr, Symbol, hint, recording, symbols_in
from sot_compiler.options import Options
from sot_compiler.passes.equalities import respell
from sot_compiler.passes.freeze import freeze
from sot_compiler.passes.pipeline import optimize
from sot_compiler.runtime.executable import Constant, Executable, Step
from sot_compiler.runtime.formulas import Parameter
from sot_compiler.runtime.programs import encode
from sot_compiler.schedule.procedures import Procedure, schedule, schedule_both
from sot_compiler.schedule.verifier import verify

_REPEATED = "forward", "backward"
"""The other procedures compute a frozen constant, once."""
_FEW_CYCLES = 500_000


class Request(NamedTuple):
    function: Function
    symbols: Sequence[Symbol] = ()
    """In the order in which the programs take their values."""
    differentiable: Sequence[int] = ()
    """The outputs to which a gradient can come."""
    assumptions: Sequence[Expr] = ()
    """What the function's maker took for granted, which the programs are to check."""
    options: Options = Options()

    def key(self) -> str:
        """Equal keys mean that one executable serves both, whatever the symbols were at first."""
        symbols = [(each.name, type(each.hint).__name__, each.minimum) for each in self.symbols]
        facts = own_digest(), symbols, [*self.differentiable], [*self.assumptions], self.options
        return hashlib.sha256(f"{facts!r}\n{show(self.function)}".encode()).hexdigest()


def compile_function(request: Request) -> Executable:
    return compile_with_procedure(request)[0]


def compile_with_procedure(request: Request) -> tuple[Executable, Procedure]:
    """And what the program "forward" was written from."""
    given = {symbol.name for symbol in request.symbols}

    def is_known_at_first(condition: Expr) -> bool:
        return all(symbol.name in given for symbol in symbols_in(condition))

    later = tuple(itertools.filterfalse(is_known_at_first, request.assumptions))
    function = dataclasses.replace(_without_known_measures(request), assumptions=later)
    function = respell(function, filter(is_known_at_first, request.assumptions))
    with recording() as assumed:
        forward, backward, gradient, saved, rounding = optimize(
            function, request.differentiable, request.options
        )
        procedures: dict[str, Procedure] = {}
        constants = []
        if any(node.attrs.get("frozen") for node in forward.inputs):
            forward, hoisted = freeze(forward)
            for part, sources in hoisted:
                name = hashlib.sha256(show(part).encode()).hexdigest()
                procedures[name] = procedures.get(name) or schedule(part)[0]
                constants.append(Constant(name, sources))
        if backward:
            procedures["forward"], procedures["backward"] = schedule_both(forward, backward, saved)
        else:
            procedures["forward"], _ = schedule(forward)
        if os.environ.get("SOT_VERIFY_IR"):
            for procedure in procedures.values():
                verify(procedure)
        calls = {step: render(step) for each in procedures.values() for step in each.steps}

    cycles: dict[str, float] = collections.defaultdict(float)
    for name, procedure in procedures.items():
        for call in map(calls.__getitem__, procedure.steps):
            cycles[call.code] += math.inf if name in _REPEATED else hint(call.cycles)
    steps = {call.code: _step_of(call, cycles[call.code]) for call in calls.values()}
    functions = {code: number for number, code in enumerate(steps)}
    parameters = [Parameter(each.name, type(each.hint) is float) for each in request.symbols]
    conditions = [*filter(is_known_at_first, request.assumptions), *assumed.values()]
    programs = {
        name: encode(procedure, calls, functions, parameters, conditions)
        if name in _REPEATED
        else encode(procedure, calls, functions, [], ())
        for name, procedure in procedures.items()
    }
    texts = [each.text for each in conditions if is_known_at_first(each)]
    parts = programs, [*steps.values()], parameters, texts, gradient, constants, rounding
    return Executable(*parts), procedures["forward"]


def _step_of(call: Call, cycles: float) -> Step:
    """A kernel's call only fills in a struct."""
    is_light = bool(call.routines) or cycles < _FEW_CYCLES
    return Step(call.name, call.code, tuple(sorted(call.routines, key=repr)), is_light)


def _without_known_measures(request: Request) -> Function:
    """A mask's count may have been measured before the function, and then is a parameter."""
    given, roots = {symbol.name for symbol in request.symbols}, request.function.roots
    known = [n for n in topological(roots) if any(each.name in given for each in n.measures)]
    return request.function.with_roots(rewrite(roots, {node: node.inputs[0] for node in known}))


def own_digest() -> str:
    return digest_of_package(__file__)


@functools.cache
def digest_of_package(file: str) -> str:
    """Changes whenever the package with that file does, released or not."""
    digest = hashlib.sha256()
    for path in sorted(Path(file).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
