"""Paddle's own predictor, which answers until the code is compiled, and then vouches for it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sot_core.backends.comparison import agrees, as_array
from sot_core.inference import configs
from sot_core.saved.operations import SavedProgram


class Answer(NamedTuple):
    inputs: Sequence[Any]
    outputs: dict[str, Any]
    seconds: float

    def seconds_for(self, inputs: Sequence[Any]) -> float:
        """An estimate for another request."""
        own = sum(each.size for each in self.inputs)
        return float(self.seconds * sum(each.size for each in inputs) / max(own, 1))


class Reference:
    """Any number of threads may call it. It takes and gives arrays."""

    def __init__(self, config: Any, program: SavedProgram) -> None:
        self._first = configs.paddles_predictor(configs.without_onednn(config))
        self._idle, self._program = [self._first], program
        self.last: Answer | None = None

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        try:
            predictor = self._idle.pop()
        except IndexError:
            predictor = self._first.clone()
        names = [slot.name for slot in self._program.outputs]
        try:
            for slot, array in zip(self._program.inputs, arrays):
                predictor.get_input_handle(slot.name).copy_from_cpu(array)
            started = time.perf_counter()
            predictor.run()
            seconds = time.perf_counter() - started
            outputs = {name: predictor.get_output_handle(name).copy_to_cpu() for name in names}
        finally:
            predictor.try_shrink_memory()
            self._idle.append(predictor)
        self.last = Answer(arrays, outputs, seconds)
        return [outputs[name] for name in names]

    def difference(self, answer: Answer, found: Sequence[Any], floor: float) -> str | None:
        """The name of an output that differs. Errors count as relative to at least ``floor``."""
        for slot, tensor in zip(self._program.outputs, found):
            ours, paddles = tensor.numpy(), answer.outputs[slot.name]
            if ours.dtype.name == "uint16":  # NumPy has no bfloat16.
                ours, paddles = as_array(tensor), (paddles.astype("uint32") << 16).view("float32")
            tolerance = 5e-2 if "16" in slot.dtype else 2e-3
            is_alike = agrees(ours, paddles, tolerance=tolerance, floor=floor, on_average=True)
            if not (is_alike or ours.size == paddles.size == 0):
                return slot.name
        return None
