"""A compiled run as a function: its inputs, then its symbols' values, give its outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle.base import core

from sot_compiler.ir import topological
from sot_compiler.ir.symbols import Expr, Symbol, evaluate, symbols_in
from sot_compiler.schedule import memory as arena
from sot_compiler.schedule.steps import Call
from sot_compiler.toolchain.units import Build
from sot_core.backends.native import _call, autograd, interpreter
from sot_core.backends.native.draws import Draws
from sot_core.backends.native.partition import Run
from sot_core.backends.native.passes import Plan
from sot_core.backends.native.programs import Template
from sot_core.backends.native.tensors import from_array
from sot_core.sir.graph import Graph, Statement, leaves

_MOST_BINDINGS = 128
_version, _detach = core.eager.Tensor._inplace_version, core.eager.Tensor.detach
_is_contiguous = core.eager.Tensor.is_contiguous
_generator = core.default_cpu_generator()


def subgraph(run: Run, whole: Graph) -> Graph:
    """The run's statements as a graph, whose replay does what the compiled run does."""
    mentioned = [(each.args, each.kwargs, each.shapes) for each in run.statements]
    mentioned_sizes = [value.meta.shape for value in run.inputs]
    symbols = {s.name: s for leaf in leaves((mentioned, mentioned_sizes)) for s in symbols_in(leaf)}
    needs_gradient = not all(value.meta.stop_gradient for value in run.outputs)
    return dataclasses.replace(
        whole,
        inputs=(*run.inputs, *symbols.values()),
        statements=tuple(run.statements),
        outputs=tuple(run.outputs),
        grad_enabled=whole.grad_enabled or needs_gradient,
    )


def statement_for(run: Run, graph: Graph, function: Callable[..., Any]) -> Statement:
    """What stands for the run among the replayed statements."""
    return Statement(
        "native",
        function,
        graph.inputs,
        {},
        graph.outputs,
        graph.grad_enabled,
        updates=tuple(run.aliases),
    )


def calls_of(plan: Plan) -> list[Call]:
    return [*plan.forward.calls, *(plan.backward.calls if plan.backward else ())]


class _Binding(NamedTuple):
    """The programs for some values of the symbols."""

    symbols: dict[str, Any]
    forward: _call.Program | None
    backward: _call.Program | None


class CompiledRun:
    def __init__(
        self, run: Run, graph: Graph, plan: Plan, assumptions: Sequence[Expr], build: Build
    ) -> None:
        self.sources, self.derivative = plan.sources, plan.derivative
        self.is_differentiated_twice = False
        """Then replay is the quicker way, since eager autograd needs every intermediate tensor."""
        self._replay, self._assumptions = graph.replay, assumptions
        self._draws = Draws(run.draws) if run.draws else None
        self._count = len(run.inputs)
        symbols = [each for each in graph.inputs if isinstance(each, Symbol)]
        self._names = [symbol.name for symbol in symbols]
        self._has_floats = any(type(symbol.hint) is float for symbol in symbols)
        # No rule reads a tensor that has no storage yet, but a program wants one in its place.
        self._blanks = {
            place: from_array(np.zeros((), value.meta.dtype))
            for place, value in enumerate(run.inputs)
            if value.meta.place == "unset"
        }
        self._is_plain = not (plan.derivative or run.draws or self._blanks)
        buffers = (b for call in calls_of(plan) for b, _ in call.pointers if b.home == "saved")
        saved = arena.side_by_side(buffers) if plan.backward else None
        self._forward = Template(plan.forward, build, saved, is_backward=False)
        self._backward = plan.backward and Template(plan.backward, build, saved, is_backward=True)
        self._bindings: dict[object, _Binding] = {}

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The quickest way to call the run."""
        if self._is_plain and not self._names:
            return self._bind(()).forward or self._replay
        return self.__call__

    def __call__(self, *arguments: Any) -> Any:
        numbers = arguments[self._count :]
        # As text, because 0.0 == -0.0.
        key = repr(numbers) if self._has_floats else numbers
        binding = self._bindings.get(key)
        if binding is None:
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[key] = self._bind(numbers)
        if binding.forward is None or self.is_differentiated_twice:
            return self._replay(*arguments)
        if self._is_plain:
            return binding.forward(*arguments)
        inputs = arguments[: self._count]
        if self._blanks:
            inputs = tuple(self._blanks.get(place, given) for place, given in enumerate(inputs))
        if self._draws:
            undrawn = _generator.get_state()
            inputs += self._draws.make(binding.symbols)
        outputs = binding.forward(*inputs)
        if outputs is None:
            if self._draws:
                _generator.set_state(undrawn)
            return self._replay(*arguments)
        if (derivative := self.derivative) is None:
            return outputs
        # Detached, since `tensor.data = other` must not reach what the backward pass reads.
        read = [_detach(inputs[place]) for place in derivative.read]
        if not all(map(_is_contiguous, read)):
            # Eager keeps a copy of a strided view, so what it is a view of may change.
            read = [each if _is_contiguous(each) else each.clone() for each in read]
        tape = _Tape(self, binding, inputs, read, outputs[-1])
        trained = [inputs[place] for place in derivative.inputs]
        autograd.join(tape, trained, tuple([outputs[place] for place in derivative.outputs]))
        return outputs[:-1]

    def _bind(self, numbers: Sequence[Any]) -> _Binding:
        symbols = dict(zip(self._names, numbers))
        if all(evaluate(condition, symbols) for condition in self._assumptions):
            forward = self._forward.program(symbols, self._replay if self._is_plain else None)
            backward = self._backward.program(symbols, None) if self._backward else None
            if backward or not self._backward:
                return _Binding(symbols, forward, backward)
        return _Binding(symbols, None, None)


class _Tape(autograd.Tape):
    __slots__ = ("binding", "input_versions", "inputs", "owner", "read", "saved", "versions")

    def __init__(
        self, owner: CompiledRun, binding: _Binding, inputs: Any, read: list[Any], saved: Any
    ) -> None:
        self.owner, self.binding, self.inputs = owner, binding, inputs
        self.read, self.versions, self.saved = read, list(map(_version, read)), saved
        self.input_versions = list(map(_version, inputs))

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        if list(map(_version, self.read)) != self.versions:
            raise autograd.StaleTensor
        program, owner = self.binding.backward, self.owner
        if program and not create_graph and (found := program(self.saved, *self.read, *seeds)):
            return found
        owner.is_differentiated_twice |= create_graph
        return self._from_the_inputs(seeds)

    def _from_the_inputs(self, seeds: Sequence[Any]) -> Sequence[Any]:
        """Both passes with Paddle's operators, so the inputs have to be as they were."""
        derivative, symbols = self.owner.derivative, self.binding.symbols
        assert derivative
        given = dict(zip(self.owner.sources, self.inputs))
        needed = set(topological(derivative.gradients))
        for source, version in zip(self.owner.sources, self.input_versions):
            if source in needed and _version(given[source]) != version:
                raise autograd.StaleTensor
        for node, seed in zip(derivative.seeds, seeds):
            # An output may have been reshaped through `detach()`, of which autograd knows nothing.
            given[node] = seed.reshape([evaluate(size, symbols) for size in node.shape])
        return interpreter.evaluate(derivative.gradients, given, symbols)
