"""What the compiler makes. It holds no address and no Python, and serves any target."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sot_compiler.kernels.routines import Routine
from sot_compiler.passes.autodiff import Gradient
from sot_compiler.runtime.formulas import Parameter

FORMAT = 2
"""As ``SOT_FORMAT`` in executable.h."""


class Step(NamedTuple):
    """The C function of one or more steps."""

    title: str
    code: str
    routines: tuple[Routine, ...]
    is_light: bool = False
    """It does so little that optimising it would take longer than it could ever save."""

    @property
    def name(self) -> str:
        """Its symbol, which profilers show."""
        words = "_".join(self.title.split()[:6])
        digest = hashlib.sha256(f"{self.is_light:d}{self.code}".encode()).hexdigest()
        return f"sot_{words}_{digest[:16]}"


class Constant(NamedTuple):
    """A tensor that follows from frozen inputs alone, and so is computed once."""

    program: str
    """Its name is a digest of what it computes, so it is the same in every executable."""
    sources: Sequence[int]


class Executable(NamedTuple):
    """The program "forward" takes the function's inputs and then the ``constants``.

    With a ``gradient``, its last output is a block. The program "backward" takes that block, the
    inputs that it reads, and the seeds.
    """

    programs: dict[str, bytes]
    steps: Sequence[Step]
    parameters: Sequence[Parameter]
    """What "forward" and "backward" take after their tensors."""
    assumptions: Sequence[str]
    """The conditions on the symbols under which they apply, as Python."""
    gradient: Gradient | None = None
    constants: Sequence[Constant] = ()
    rounding: Sequence[tuple[int, Any]] = ()
    """The frozen inputs that are stored in a narrow format, and how."""

    def to_bytes(self) -> bytes:
        programs = {name: base64.b64encode(words).decode() for name, words in self.programs.items()}
        steps = [*map(_step_to_json, self.steps)]
        fields = {**self._asdict(), "programs": programs, "steps": steps}
        return json.dumps({"format": FORMAT, **fields}).encode()

    @classmethod
    def from_bytes(cls, contents: bytes) -> Executable:
        fields = json.loads(contents)
        if fields.get("format") != FORMAT:
            raise ValueError(f"the executable has format {fields.get('format')}, not {FORMAT}")
        return cls(
            {name: base64.b64decode(text) for name, text in fields["programs"].items()},
            [_step_from_json(*each) for each in fields["steps"]],
            [Parameter(*each) for each in fields["parameters"]],
            fields["assumptions"],
            fields["gradient"] and Gradient(*fields["gradient"]),
            [Constant(*each) for each in fields["constants"]],
            fields["rounding"],
        )


def _step_to_json(step: Step) -> list[Any]:
    return [step.title, step.code, [*map(routine_to_json, step.routines)], step.is_light]


def _step_from_json(title: str, code: str, routines: Sequence[Any], is_light: bool) -> Step:
    return Step(title, code, tuple(map(routine_from_json, routines)), is_light)


def routine_to_json(routine: Routine) -> list[Any]:
    return [routine.file, routine.variants, [*map(routine_to_json, routine.needs)]]


def routine_from_json(fields: Sequence[Any]) -> Routine:
    file, variants, needs = fields
    return Routine(file, tuple(variants), tuple(map(routine_from_json, needs)))


def executor_source() -> str:
    header, body = (
        Path(__file__).with_name(name).read_text("utf-8") for name in ("executable.h", "executor.c")
    )
    return body.replace('#include "executable.h"', header)
