"""A run as a function: built and checked against replay at first, then one autograd node."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from sot_core.backends.bridge import autograd
from sot_core.backends.custom import is_close
from sot_core.backends.static.building import StaticFunction, exact_passes
from sot_core.backends.static.derivatives import StaticDerivatives
from sot_core.backends.verification import Disagreement, Verification, eager_side
from sot_core.ops.shapes.probe import silenced_warnings
from sot_core.sir.aliases import Aliases
from sot_core.sir.graph import Graph
from sot_core.sir.tapes import tape_of


class StaticRun:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        flags = [value.meta.stop_gradient for value in graph.outputs]
        self.output = flags.index(False) if graph.grad_enabled else None
        """The place of the output that needs a gradient."""
        self.trained = [] if self.output is None else _reached(graph, self.output)
        """The places of the inputs that get one."""
        self.unreached: set[int] = set()
        """Those among them that eager's kernels leave without one."""
        self.program: StaticFunction | None = None
        self._verification = Verification(graph, "paddle")
        self._backward_check = Verification(graph, "paddle")

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self._verification.attempt(self._check, inputs)
        if not self._verification.passed or self._backward_check.passed is False:
            return self.graph.replay(*inputs)
        return self._verification.watch(self._run, inputs)

    @functools.cached_property
    def derivatives(self) -> StaticDerivatives:
        assert self.output is not None
        return StaticDerivatives(self.graph, self.output)

    def _run(self, *inputs: Any) -> Sequence[Any]:
        assert self.program
        attempt = _Attempt(self, self.program, inputs)
        outputs = [output.detach() for output in attempt.outputs]
        if self.output is not None:
            output = outputs[self.output]
            if self.trained:
                trained = [inputs[place] for place in self.trained]
                autograd.join(_Tape(self, attempt, inputs), trained, (output,))
            output.stop_gradient = False
        return outputs

    def _check(self, inputs: Sequence[Any]) -> None:
        with eager_side():
            expected = _Attempt(self, self.graph.replay, inputs)
        program = StaticFunction(self.graph, expected.leaves)
        with silenced_warnings():
            found = _Attempt(self, program, inputs)
        if len(found.outputs) != len(expected.outputs) or not all(
            map(is_close, found.outputs, expected.outputs)
        ):
            raise Disagreement("its first result disagreed with replay")
        self.program = program

    def has_right_gradients(self, inputs: Sequence[Any]) -> bool:
        """Asked in the program's own backward pass, since some of eager's kernels crash in one."""
        self._backward_check.attempt(self._check_backward, inputs)
        return bool(self._backward_check.passed)

    def _check_backward(self, inputs: Sequence[Any]) -> None:
        assert self.program and self.output is not None
        with eager_side():
            expected = _Attempt(self, self.graph.replay, inputs)
            wanted = expected.gradients(seed := _varied_like(expected.outputs[self.output]))
        got = _Attempt(self, self.program, inputs).gradients(seed)
        self.unreached = {place for place in self.trained if wanted[place] is None}
        if not all(is_close(got[at], wanted[at]) for at in {*self.trained} - self.unreached):
            raise Disagreement("its first gradient disagreed with replay")


def _reached(graph: Graph, output: int) -> list[int]:
    tape = tape_of([graph.outputs[output]], graph.statements, Aliases(graph.statements))
    return [place for place, value in enumerate(graph.inputs) if value in tape.sources]


def _varied_like(tensor: Any) -> Any:
    """Not random, which would use up the generator; and not constant, which a softmax cancels."""
    waves = paddle.arange(math.prod(tensor.shape), dtype="float32").cos()
    return waves.reshape(tensor.shape).astype(tensor.dtype)


class _Attempt:
    """One forward pass, on leaves of its own, so that its backward pass reaches nobody else."""

    def __init__(self, run: StaticRun, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._output = run.output
        self.leaves = [tensor.detach() for tensor in inputs]
        for leaf, tensor in zip(self.leaves, inputs):
            leaf.stop_gradient = tensor.stop_gradient or run.output is None
        with paddle.set_grad_enabled(run.graph.grad_enabled):
            self.outputs = function(*self.leaves)

    def gradients(self, seed: Any) -> list[Any]:
        # Unlike paddle.grad, this may be called during another backward pass.
        with exact_passes():
            paddle.autograd.backward([self.outputs[self._output]], [seed.contiguous()])
        return [leaf._grad_ivar() for leaf in self.leaves]


class _Tape(autograd.Tape):
    __slots__ = ("attempt", "inputs", "result", "run", "versions")

    def __init__(self, run: StaticRun, attempt: _Attempt, inputs: Sequence[Any]) -> None:
        self.run, self.inputs, self.result = run, inputs, attempt.outputs[run.output]
        self.attempt: _Attempt | None = attempt
        self.versions = self._versions()

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        run, (seed,) = self.run, seeds
        assert run.program and run.output is not None
        changed = [now != then for now, then in zip(self._versions(), self.versions)]
        if any(changed):
            self._raise_if_eager_would(changed, seed)
        if any(changed[:-1]) and (create_graph or not self.attempt):
            raise RuntimeError(
                f"An input of {run.graph.name} has been modified by an inplace operation, and the "
                "paddle backend needs it for create_graph or a second backward pass."
            )
        if create_graph:
            return run.derivatives(self.inputs, run.trained, seed)
        # A program's backward pass frees what it read, so a retained graph runs forward again.
        attempt, self.attempt = self.attempt or _Attempt(run, run.program, self.inputs), None
        if not (any(changed[:-1]) or run.has_right_gradients(self.inputs)):
            attempt = _Attempt(run, run.graph.replay, self.inputs)
        found = attempt.gradients(seed)
        gradients = [None if place in run.unreached else found[place] for place in run.trained]
        for gradient in (each for each in gradients if each is not None):
            gradient.stop_gradient = False  # As eager's operators leave it.
        return gradients

    def _versions(self) -> list[int]:
        return [tensor.inplace_version for tensor in (*self.inputs, self.result)]

    def _raise_if_eager_would(self, changed: Sequence[bool], seed: Any) -> None:
        """Only eager's operators know which of the tensors changed in place they still need."""
        with paddle.enable_grad():
            copies = [tensor.clone() for tensor in self.inputs]
        rehearsal = _Attempt(self.run, self.run.graph.replay, copies)
        tensors = (*rehearsal.leaves, rehearsal.outputs[self.run.output])
        for tensor in itertools.compress(tensors, changed):
            tensor._bump_inplace_version()
        try:
            rehearsal.gradients(seed)
        except RuntimeError:
            raise autograd.StaleTensor from None
