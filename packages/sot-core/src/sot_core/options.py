"""The options of ``symbolic_translate``, as one record that travels down to the backends."""

from __future__ import annotations

from typing import Any, NamedTuple

WEIGHT_FORMATS = ("bfloat16", "int8", "int4")
PRECISIONS = ("bfloat16", "int8")


class Options(NamedTuple):
    backend: Any = "auto"
    """The name of a built-in backend, or a callable."""
    full_graph: bool = False
    dynamic: bool | None = None
    wait: bool = False
    freeze: bool = False
    weights: str | None = None
    exact: bool = False
    precision: str | None = None

    @property
    def runs_here(self) -> bool:
        """Whether graphs stay in this process, behind their guards, and may call our functions."""
        return self.backend in ("auto", "native", "replay")

    def validated(self) -> Options:
        """The options with all that they imply. A wrong one raises ``ValueError``."""
        for name in ("full_graph", "wait", "freeze", "exact"):
            _check_choice(name, getattr(self, name), (True, False))
        _check_choice("dynamic", self.dynamic, (None, True, False))
        _check_choice("weights", self.weights, (None, *WEIGHT_FORMATS))
        _check_choice("precision", self.precision, (None, *PRECISIONS))
        if self.weights and not self.freeze:
            raise ValueError(f"weights={self.weights!r} needs freeze=True")
        if self.precision == "int8" and not self.freeze:
            raise ValueError("precision='int8' needs freeze=True")
        if not (self.weights or self.precision):
            return self
        # Replaying meanwhile would make results switch from one precision to another.
        return self._replace(wait=True)


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
