"""Keeps the sampler from freeing the program's tensors while a backward pass runs.

Paddle makes sure that a leaf is alive, and only then takes hold of it. It has let go of the GIL, so
if another thread frees the leaf in between, it crashes. A sample may be a frame's last owner.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class Custody:
    """It has no lock, which a forked child might find taken."""

    def __init__(self) -> None:
        self._passes = 0
        self._held: list[object] = []

    def hold(self, sample: object) -> None:
        self._held.append(sample)

    def release(self) -> None:
        """Unless a pass is running, whose end then does it."""
        if not self._passes:
            self._held.clear()

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._passes += 1
        try:
            yield
        finally:
            self._passes -= 1
            self.release()
