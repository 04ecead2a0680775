"""Gradients that can be differentiated again, to any order.

Each is a function in IR, from the inputs and the seeds to the gradients that are wanted, and is one
autograd node. So none needs Paddle to have a gradient of a gradient, and no ``paddle.grad`` is
nested in another, which would corrupt the outer one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from sot_compiler.ir import Function, topological
from sot_compiler.ir.symbols import Symbol, evaluate, recording
from sot_compiler.passes import autodiff
from sot_core.backends import interpreter
from sot_core.backends.bridge import autograd
from sot_core.ops import quirks

GradientFunction = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
"""From a function's tensors and its symbols' values to its outputs, which have no history."""
Accelerator = Callable[[Function, Sequence[Any], GradientFunction], GradientFunction]
"""Gives a quicker runner for a function that was made under some assumptions."""


class Derivatives:
    def __init__(
        self, function: Function, symbols: Sequence[Symbol], accelerate: Accelerator | None = None
    ) -> None:
        self.function, self.symbols, self.accelerate = function, symbols, accelerate
        self._known: dict[tuple[tuple[int, ...], ...], _Derivative] = {}

    def __call__(
        self,
        tape: InputTape,
        seeds: Mapping[int, Any],
        places: Sequence[int],
        *,
        create_graph: bool,
    ) -> list[Any]:
        """For the running node, whose inputs are those at ``places``. Seeds go by their outputs."""
        flags = autograd.wanted(len(places))
        key = tuple(seeds), tuple(place for place, flag in zip(places, flags) if flag)
        derivative = self._known.get(key) or self._known.setdefault(key, _Derivative(self, *key))
        if any(map(tape.has_changed, derivative.read)):
            raise autograd.StaleTensor
        values = dict(zip(map(repr, self.symbols), tape.numbers))
        inputs = [tape.inputs[place] for place in derivative.read]
        for place, seed in seeds.items():
            # An output may have been reshaped through `detach()`, of which autograd knows nothing.
            shape = [evaluate(size, values) for size in self.function.outputs[place].shape]
            inputs.append(seed if list(seed.shape) == shape else seed.reshape(shape))
        found = dict(zip(derivative.reached, derivative(inputs, tape.numbers, create_graph)))
        return [found.get(place) for place in places]


class InputTape(autograd.Tape):
    """It keeps all that the gradients can be computed from."""

    __slots__ = ("_versions", "inputs", "numbers")

    def __init__(self, inputs: Sequence[Any], numbers: Sequence[Any]) -> None:
        self.inputs, self.numbers, self._versions = inputs, numbers, [*map(version_of, inputs)]

    def has_changed(self, place: int) -> bool:
        return bool(version_of(self.inputs[place]) != self._versions[place])


version_of = paddle.Tensor._inplace_version


class _Derivative:
    def __init__(self, of: Derivatives, seeded: Sequence[int], wanted: Sequence[int]) -> None:
        with recording() as assumed:
            whole, self.reached = autodiff.derivative(
                of.function, seeded, wanted, quirks.conventions()
            )
        used, count = set(topological(whole.outputs)), len(of.function.inputs)
        self.read = [place for place in range(count) if whole.inputs[place] in used]
        inputs = *(whole.inputs[place] for place in self.read), *whole.inputs[count:]
        function = dataclasses.replace(whole, inputs=inputs)
        sources = autodiff.sources_of(function.outputs)
        self._sources = [place for place, node in enumerate(inputs) if node in sources]
        self.next = Derivatives(function, of.symbols, of.accelerate)
        self._run: GradientFunction = self._interpret
        if of.accelerate and self.reached:
            self._run = of.accelerate(function, [*assumed.values()], self._interpret)

    def __call__(
        self, inputs: Sequence[Any], numbers: Sequence[Any], create_graph: bool
    ) -> Sequence[Any]:
        outputs = self._run(inputs, numbers)
        places = [place for place in self._sources if not inputs[place].stop_gradient]
        if create_graph and places:
            trained = [inputs[place] for place in places]
            return autograd.join(_Tape(self, inputs, numbers, places), trained, tuple(outputs))
        return outputs

    def _interpret(self, inputs: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
        function, values = self.next.function, dict(zip(map(repr, self.next.symbols), numbers))
        with paddle.no_grad():
            found = interpreter.evaluate(
                function.outputs, dict(zip(function.inputs, inputs)), values
            )
            # An output may be an input, or another output.
            outputs = [each.detach().clone() for each in found]
        for output in outputs:
            output.stop_gradient = False  # As eager's operators leave a gradient.
        return outputs


class _Tape(InputTape):
    __slots__ = ("_owner", "_places")
    takes_missing_seeds = True

    def __init__(
        self, owner: _Derivative, inputs: Sequence[Any], numbers: Sequence[Any], places: list[int]
    ) -> None:
        super().__init__(inputs, numbers)
        self._owner, self._places = owner, places

    def gradients(self, seeds: Sequence[Any], *, create_graph: bool) -> Sequence[Any]:
        given = {place: seed for place, seed in enumerate(seeds) if seed is not None}
        return self._owner.next(self, given, self._places, create_graph=create_graph)
