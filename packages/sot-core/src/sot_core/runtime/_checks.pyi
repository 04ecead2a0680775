from collections.abc import Sequence
from typing import Any

class Evaluator:
    def __init__(
        self,
        steps: bytes,
        operands: bytes,
        constants: tuple[Any, ...],
        registers: int,
        outputs: int,
    ) -> None: ...
    def __call__(self, arguments: Sequence[Any], /) -> tuple[Any, ...] | None: ...
