"""The parts of a report. They are plain data, and hold none of the user's tensors."""

from __future__ import annotations

from dataclasses import dataclass, field

from sot_core.reasons import BreakGraphReasonBase

BUSY = 1.3
"""The load from which the machine counts as busy with other work."""


@dataclass
class Finding:
    filename: str
    lineno: int


@dataclass
class Operator(Finding):
    """A statement of a graph."""

    name: str
    text: str
    seconds: float
    """What one call of it takes in eager mode."""
    replayed: str | None
    """Why it is replayed, unless it is compiled."""


@dataclass
class CompiledStep(Finding):
    """One fused loop or kernel, at the line of its first operator."""

    name: str
    seconds: float
    flops: float
    peak_share: float | None
    """For a product or a convolution, its rate as a share of the processor's peak."""
    statements: list[int]
    """The places, among its graph's statements, of those whose work it does."""
    arithmetic: str | None = None
    """To what it rounds its operands under ``precision=``, if it does."""
    weights: str | None = None
    """The format of its weights under ``weights=``."""
    error: float | None = None
    """What either of those costs this step alone, as a share of its result."""


@dataclass
class CapturedGraph(Finding):
    name: str
    runs: int
    backend: str
    inputs: list[str]
    statements: list[Operator]
    outputs: list[str]
    code: str
    """What the backend generated, if it has anything to show."""
    steps: list[CompiledStep] = field(default_factory=list)
    """The profile of one run of its compiled code."""
    trains: bool = False
    """Whether it records or takes gradients, or changes weights."""
    is_frozen: bool = False
    weight_bytes: int = 0
    translated_seconds: float = 0.0
    """What its runs after the first have taken."""

    @property
    def seconds(self) -> float:
        """What all its runs would take in eager mode."""
        return self.runs * sum(each.seconds for each in self.statements)

    @property
    def profiled_runs(self) -> float:
        """How many runs like the profiled one its time comes to. Most may have smaller inputs."""
        profiled = sum(step.seconds for step in self.steps)
        return self.translated_seconds / profiled if profiled else 0.0

    def __str__(self) -> str:
        inputs = [f"    {each}" for each in self.inputs]
        body = [f"    {each.text}" for each in self.statements]
        ending = f"    return {', '.join(self.outputs)}"
        return "\n".join([f"graph {self.name}(", *inputs, "):", *body, ending])


@dataclass
class Break(Finding):
    reason: BreakGraphReasonBase
    runs: int


@dataclass
class Fallback(Finding):
    name: str
    message: str
    runs: int


@dataclass
class Recompile(Finding):
    name: str
    guards: list[str]
    """For each earlier translation, the guard that failed and the value that it found."""
    seconds: float
    """What the new translation took, without compiling it."""


@dataclass
class Replayed(Finding):
    """All calls of one operator on one line that were left out of compiled code."""

    name: str
    reason: str
    runs: int
    seconds: float


@dataclass
class Uncaptured(Finding):
    """Work of one kind that one function does outside the graphs, at its costliest line."""

    kind: str
    """"layer", "operators", "backward", "optimizer", "predictor", "data" or "python"."""
    work: str
    cause: str
    """"not asked", "outside", "break", "fallback" or "no tensors"."""
    reason: str
    seconds: float
    share: float
    """Of the job's time, without setting up and translating."""
    other_lines: list[str]
    caller: str
    """The user's line, if this one is a library's."""


@dataclass
class Advice:
    """An option of ``python -m sot_core`` that is worth a try."""

    option: str
    effect: str
    speed_up: float
    """An estimate, for the whole job."""


@dataclass
class Timing:
    """Seconds, over all that was watched, with translating and warming up left out."""

    eager: float
    """What the same work takes in eager mode."""
    compiled: float
    replayed: float
    backward: float
    """Of backward passes that begin outside a graph, with any compiled code that they run."""
    optimizer: float
    python: float
    """All the rest, with the operators that are in no graph."""
    load: float = 1.0
    """How much longer the graphs took by the clock than they had the processor for."""

    @property
    def is_busy(self) -> bool:
        return self.load > BUSY

    @property
    def translated(self) -> float:
        return self.compiled + self.replayed + self.backward + self.optimizer + self.python

    @property
    def speed_up(self) -> float:
        return self.eager / self.translated
