"""A compiled run as a function: its inputs, then its symbols' values, give its outputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_compiler.builds import Loaded
from sot_compiler.compiler import Request
from sot_compiler.rounding import rounded
from sot_core.backends.bridge import autograd
from sot_core.backends.bridge.tensors import from_array
from sot_core.backends.derivatives import Derivatives, GradientFunction, InputTape, version_of
from sot_core.backends.native.callables import CompiledGradient, program
from sot_core.backends.native.checking import Comparison
from sot_core.backends.native.draws import Draws
from sot_core.backends.native.frozen import FrozenCopies
from sot_core.backends.native.partition import Run
from sot_core.backends.rounding import FLOAT32, rounding_under
from sot_core.backends.verification import Verification
from sot_core.sir.custom import ATTACH
from sot_core.sir.graph import Graph, Statement
from sot_core.sir.names import private_names
from sot_core.sir.tapes import GRAD

_detach, _is_contiguous = core.eager.Tensor.detach, core.eager.Tensor.is_contiguous
_generator = core.default_cpu_generator()


class CompiledRun:
    """``function`` is the best way to call it. ``on_verdict`` hears when that changes."""

    def __init__(
        self,
        run: Run,
        graph: Graph,
        request: Request,
        loaded: Loaded,
        on_verdict: Callable[[CompiledRun, bool], None],
        *,
        whole: Graph,
        wait: bool,
    ) -> None:
        self.run, self.graph, self._loaded, self._on_verdict = run, graph, loaded, on_verdict
        executable = loaded.executable
        self.gradient, self._count = executable.gradient, len(run.inputs)
        self.request, self.assumptions = request, executable.assumptions
        self._rounding = rounding_under(request.options)
        # Replaying `paddle.grad` inside the program's own would corrupt that one.
        self._checks_backward_early = any(each.name == GRAD for each in run.statements)
        self._names = [symbol.name for symbol in request.symbols]
        self._draws = Draws(run.draws) if run.draws else None
        self._constants = FrozenCopies(loaded) if executable.constants else None
        # No rule reads a tensor that has no storage yet, but a program wants one in its place.
        self._blanks = {
            place: from_array(np.zeros((), value.meta.dtype))
            for place, value in enumerate(run.inputs)
            if value.meta.place == "unset"
        }
        seeded = self.gradient.seeded if self.gradient else ()
        leaves = [not v.meta.stop_gradient and p not in seeded for p, v in enumerate(run.outputs)]
        self._is_plain = not (self.gradient or self._draws or self._blanks or self._constants)
        # Replay is written out only if it is needed, which a warm start hopes to avoid.
        replay = (lambda *arguments: graph.replay(*arguments)) if self._is_plain else None
        leaves += [False] if self.gradient else []
        self._forward = program(loaded, "forward", request.symbols, leaves, replay)
        self.forward_check = Verification(
            whole, "native", functools.partial(self._settle, "forward")
        )
        self.backward_check = Verification(
            whole, "native", functools.partial(self._settle, "backward")
        )
        if self.gradient:
            # Eager's operators leave a gradient with `stop_gradient=False`, but a PyLayer does not.
            custom = {v for each in run.statements if each.name == ATTACH for v in each.args[1]}
            flags = [value not in custom for value in run.inputs]
            flags = [flags[place] for place in self.gradient.reached]
            self.backward = program(loaded, "backward", request.symbols, flags)

            def accelerate(
                function: Any, assumed: Sequence[Any], interpret: GradientFunction
            ) -> GradientFunction:
                higher = Request(function, request.symbols, (), assumed, request.options)
                return CompiledGradient(higher, interpret, Verification(whole, "native"), wait=wait)

            self.derivatives = Derivatives(request.function, request.symbols, accelerate)
            self.backward_check.passed = loaded.has_passed(self._name_of("backward")) or None
        self.forward_check.passed = loaded.has_passed(self._name_of("forward")) or None

    @property
    def is_demoted(self) -> bool:
        return False in (self.forward_check.passed, self.backward_check.passed)

    @property
    def function(self) -> Callable[..., Any]:
        if self.is_demoted:
            return self.graph.replay
        if not self.forward_check.passed:
            return self._check_and_run
        return self._forward if self._is_plain else self.call

    def _name_of(self, check: str) -> str:
        """The same IR may stand for other statements, and another Paddle may compute otherwise."""
        statements = [each.name for each in self.run.statements]
        return repr((check, paddle.__version__, paddle.version.commit, statements))

    def _settle(self, check: str, passed: bool) -> None:
        if passed:
            self._loaded.note_passed(self._name_of(check))
        self._on_verdict(self, passed)

    def _check_and_run(self, *arguments: Any) -> Any:
        outputs = self.forward_check.attempt(self._check_forward, arguments)
        if self.gradient and self._checks_backward_early and self.forward_check.passed:
            self.check_backward(arguments)
        has_effects = self.run.writes or self._draws
        if outputs is not None and not has_effects and all(each.stop_gradient for each in outputs):
            return outputs
        if self.forward_check.passed is not None:
            return self.function(*arguments)
        # While another thread checks, results must not switch from one precision to another.
        return (self.graph.replay if self._rounding is FLOAT32 else self.call)(*arguments)

    def _check_forward(self, arguments: Sequence[Any]) -> Sequence[Any]:
        as_stored = list(arguments)
        for place, how in self._loaded.executable.rounding:
            as_stored[place] = from_array(rounded(arguments[place].numpy(), *how))
        check = Comparison(self.run, self.graph, False, self._rounding)
        return check(functools.partial(self.call, weights=arguments), arguments, as_stored)

    def check_backward(self, arguments: Sequence[Any]) -> None:
        trusting = functools.partial(self.call, is_trusted=True)
        check = Comparison(self.run, self.graph, True, self._rounding)
        self.backward_check.attempt(check, trusting, arguments)

    def call(self, *arguments: Any, weights: Sequence[Any] = (), is_trusted: bool = False) -> Any:
        inputs, numbers = arguments[: self._count], arguments[self._count :]
        if self._blanks:
            inputs = tuple(self._blanks.get(place, given) for place, given in enumerate(inputs))
        constants = self._constants(weights or inputs) if self._constants else ()
        if constants is None:
            return self.graph.replay(*arguments)
        undrawn = None
        if self._draws:
            undrawn = _generator.get_state()
            inputs += self._draws.make(dict(zip(self._names, numbers)))
        outputs = self._forward(*inputs, *constants, *numbers)
        if outputs is None:
            if undrawn is not None:
                _generator.set_state(undrawn)
            return self.graph.replay(*arguments)
        if (gradient := self.gradient) is None:
            return outputs
        tape = _Tape(self, inputs, numbers, outputs[-1])
        if not (self.backward_check.passed or is_trusted or self._checks_backward_early):
            tape.call = arguments, undrawn
        trained = [inputs[place] for place in gradient.reached]
        seeded = tuple([outputs[place] for place in gradient.seeded])
        if (joined := autograd.join(tape, trained, seeded)) is seeded:
            return outputs[:-1]
        replaced = dict(zip(gradient.seeded, joined))
        return tuple(replaced.get(place, output) for place, output in enumerate(outputs[:-1]))


def call_of(run: CompiledRun, function: Callable[..., Any]) -> Statement:
    """What stands for the run among the replayed statements."""
    own, aliases = run.graph, tuple(run.run.aliases)
    call = Statement("native", function, own.inputs, {}, own.outputs, own.grad_enabled)
    sizes = {repr(size) for value in own.outputs for size in value.meta.shape}
    call.updates, call.measures = aliases, tuple(s for s in run.run.measures if s.name in sizes)
    return call


class _Tape(InputTape):
    __slots__ = ("call", "owner", "read", "saved", "versions")

    def __init__(
        self, owner: CompiledRun, inputs: Sequence[Any], numbers: Sequence[Any], saved: Any
    ) -> None:
        super().__init__(inputs, numbers)
        assert owner.gradient
        # Detached, since `tensor.data = other` must not reach what the backward pass reads.
        with private_names:
            read = [_detach(inputs[place]) for place in owner.gradient.read]
        if not all(map(_is_contiguous, read)):
            # Eager keeps a copy of a strided view, so what it is a view of may change.
            read = [each if _is_contiguous(each) else each.clone() for each in read]
        self.owner, self.saved, self.read = owner, saved, read
        self.versions = list(map(version_of, read))
        self.call: tuple[Sequence[Any], Any] | None = None
        """While the backward pass is unchecked: the arguments, and the generator's state."""

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        owner, gradient = self.owner, self.owner.gradient
        assert gradient
        if list(map(version_of, self.read)) != self.versions:
            raise autograd.StaleTensor
        if self.call:
            owner.check_backward(self.call[0])
            if owner.backward_check.passed is False and not create_graph:
                return self._eagers_gradients(seeds, *self.call)
        if not create_graph and (
            found := owner.backward(self.saved, *self.read, *seeds, *self.numbers)
        ):
            return found
        given = dict(zip(gradient.seeded, seeds))
        return owner.derivatives(self, given, gradient.reached, create_graph=create_graph)

    def _eagers_gradients(
        self, seeds: Sequence[Any], arguments: Sequence[Any], undrawn: Any
    ) -> Sequence[Any]:
        graph, gradient = self.owner.graph, self.owner.gradient
        assert gradient
        with _drawing_from(undrawn), graph.rehearsal(arguments) as stand_ins:
            outputs = graph.replay(*stand_ins)
        paddle.autograd.backward([outputs[place] for place in gradient.seeded], list(seeds))
        return [stand_ins[place]._grad_ivar() for place in gradient.reached]


@contextlib.contextmanager
def _drawing_from(state: Any) -> Iterator[None]:
    now = _generator.get_state()
    _generator.set_state(now if state is None else state)
    try:
        yield
    finally:
        _generator.set_state(now)
