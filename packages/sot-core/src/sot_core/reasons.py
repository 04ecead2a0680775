"""Why a graph ends. Each reason says where and what, and its ``hint`` says what to do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

__all__ = [
    "BreakGraphInlineCallBreak",
    "BreakGraphReasonBase",
    "BuiltinFunctionBreak",
    "DataDependencyBreak",
    "DataDependencyControlFlowBreak",
    "DataDependencyDynamicShapeBreak",
    "DataDependencyOperationBreak",
    "DygraphInconsistentWithStaticBreak",
    "FallbackInlineCallBreak",
    "InferMetaBreak",
    "InlineCallBreak",
    "Location",
    "OtherInlineCallBreak",
    "PsdbBreakReason",
    "SideEffectBreak",
    "UnsupportedIteratorBreak",
    "UnsupportedOperationBreak",
    "UnsupportedPaddleAPIBreak",
]


class Location(NamedTuple):
    filename: str
    lineno: int
    name: str

    def __str__(self) -> str:
        return f'File "{self.filename}", line {self.lineno}, in {self.name}'


class BreakGraphReasonBase:
    hint = "Move this out of the translated function, or accept the break."

    def __init__(self, message: str = "") -> None:
        self.message = message or "the graph ends here"
        self.location: Location | None = None
        """Where the break happened. The translator fills it in."""

    @property
    def root(self) -> BreakGraphReasonBase:
        """The innermost reason."""
        return self

    @property
    def chain(self) -> tuple[Location, ...]:
        """The calls that led to the break, outermost first."""
        return (self.location,) if self.location else ()

    def __str__(self) -> str:
        return "\n".join([*map(str, self.chain), f"{type(self.root).__name__}: {self.message}"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.message!r})"


class DataDependencyBreak(BreakGraphReasonBase):
    hint = "Keep the value in a tensor."


class DataDependencyControlFlowBreak(DataDependencyBreak):
    hint = "paddle.where keeps both branches in one graph."


class DataDependencyDynamicShapeBreak(DataDependencyBreak):
    hint = "Use a mask of fixed shape instead of selecting, and give sizes as ints, not tensors."


class DataDependencyOperationBreak(DataDependencyBreak):
    hint = "Keep the value in a tensor, or read it after the translated function has returned."


class UnsupportedOperationBreak(BreakGraphReasonBase):
    hint = "Move the call out of the hot path; if it only computes tensors, try allow_in_graph."


class UnsupportedPaddleAPIBreak(UnsupportedOperationBreak):
    hint = "This part of Paddle runs only eagerly. Call it before or after the translated code."


class BuiltinFunctionBreak(UnsupportedOperationBreak):
    hint = "Compiled functions cannot be simulated. Call it outside, and pass its result in."


class SideEffectBreak(BreakGraphReasonBase):
    hint = "Do it outside the translated function. sot_psdb.print prints without a break."


class UnsupportedIteratorBreak(SideEffectBreak):
    hint = "Make a list of the items outside the translated function, and pass that in."


class DygraphInconsistentWithStaticBreak(BreakGraphReasonBase):
    hint = "Only a real tensor can answer this. Ask it outside the translated function."


class PsdbBreakReason(BreakGraphReasonBase):
    hint = "Remove the call to sot_psdb when you have finished debugging."


class InferMetaBreak(BreakGraphReasonBase):
    hint = "Check the arguments, and pass options such as an axis as ints, not tensors."


class InlineCallBreak(BreakGraphReasonBase):
    """Something went wrong in a callee; ``calls`` lead to it, outermost first."""

    def __init__(self, cause: BreakGraphReasonBase | str = "", calls: Sequence[Location] = ()):
        super().__init__(cause if isinstance(cause, str) else cause.message)
        self.cause = None if isinstance(cause, str) else cause
        self.calls = tuple(calls)
        if self.cause:
            self.hint, self.location = self.cause.hint, self.cause.location

    @property
    def root(self) -> BreakGraphReasonBase:
        return self.cause.root if self.cause else self

    @property
    def chain(self) -> tuple[Location, ...]:
        return self.calls + (self.cause.chain if self.cause else super().chain)


class BreakGraphInlineCallBreak(InlineCallBreak):
    """A callee broke the graph."""


class FallbackInlineCallBreak(InlineCallBreak):
    """CPython runs the rest of a callee."""

    hint = "Move what the message names into a small function of its own."


class OtherInlineCallBreak(InlineCallBreak):
    """The translator itself failed in a callee, which CPython then runs."""

    hint = "Results are still right. Please report this, and mark the callee with disable."
