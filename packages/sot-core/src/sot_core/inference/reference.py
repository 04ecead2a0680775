"""Paddle's own predictor, which answers until the code is compiled, and then vouches for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_core.inference import configs


class Reference:
    """Any number of threads may call it. It takes and gives arrays."""

    def __init__(self, config: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._first = configs.paddles_predictor(configs.without_onednn(config))
        self._idle, self._inputs = [self._first], inputs
        known = self._first.get_output_names()
        self._outputs = outputs if set(outputs) <= set(known) else known

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        try:
            predictor = self._idle.pop()
        except IndexError:
            predictor = self._first.clone()
        try:
            for name, array in zip(self._inputs, arrays):
                predictor.get_input_handle(name).copy_from_cpu(array)
            predictor.run()
            return [predictor.get_output_handle(name).copy_to_cpu() for name in self._outputs]
        finally:
            predictor.try_shrink_memory()
            self._idle.append(predictor)
