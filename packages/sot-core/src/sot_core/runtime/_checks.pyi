from collections.abc import Callable, Sequence
from typing import Any

class Evaluator:
    def __init__(
        self,
        steps: bytes,
        operands: bytes,
        constants: tuple[Any, ...],
        registers: int,
        outputs: int,
        prefetch: Callable[..., None],
    ) -> None: ...
    def __call__(self, arguments: Sequence[Any], /) -> tuple[Any, ...] | None: ...
    def statistics(self) -> tuple[int, int]:
        """How often it has taken a shortcut, and the steps that the present one leaves."""
