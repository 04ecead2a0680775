"""What a report says, in a form that the terminal and the page both lay out."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sot_core.reasons import FallbackInlineCallBreak
from sot_psdb.findings import CapturedGraph, Finding, Timing

if TYPE_CHECKING:
    from sot_psdb.report import Report

_GUARDS_SHOWN = 3
_PARTS = {
    "compiled": "compiled code",
    "replayed": "replayed operators",
    "backward": "backward pass",
    "optimizer": "optimizer",
    "python": "Python and eager operators",
}
_REMEDIES = {
    "replayed": "Most of the time goes to replayed operators, which are listed with their reasons.",
    "backward": "Most of the time goes to the backward pass. In a translated function that holds "
    "the whole step, it is compiled with the forward pass and the optimizer.",
    "optimizer": "Most of the time goes to the optimizer: translate it too, or the whole step.",
    "python": "Most of the time is spent outside the graphs, where compiling cannot help: in "
    "Python, in loading data, or in operators that are not translated.",
}
# The first that matches a failed guard fits it.
_RECOMPILE_HINTS = {
    r", since \S+ at ": "That operator needs the size as a constant. Pad to a few sizes.",
    r", since ": "That line needs the value as a constant, as range(), a subscript or == does. "
    "Keep it to a few values, or do that work with tensors.",
    r"\.shape\b": "A size that changes becomes a symbol, so this settles by itself. "
    "dynamic=True makes it one from the start. Sizes 0 and 1 are always translated apart.",
    r"\.dtype\b": "Cast the tensor to one dtype before the call.",
    r"stop_gradient|grad_enabled|\.training\b": "Training and evaluation are translated apart.",
    r"^len\(": "Keep the container's length the same, or stack its items into one tensor.",
    r"^type\(| is (not )?None": "Pass the same kind of object in each call.",
    r"== -?[\d.e+-]+ \(": "A number that changes becomes a symbol, so this settles by itself. "
    "dynamic=True makes an argument one from the start.",
    "": "Each value needs a translation of its own. Keep it to a few.",
}


@dataclass
class Entry:
    finding: Finding
    cost: str
    headline: str
    details: list[str] = field(default_factory=list)
    hint: str = ""


@dataclass
class Section:
    kind: str
    title: str
    entries: list[Entry]


def totals(report: Report) -> list[tuple[str, str, str]]:
    """The kind, figure and label of each number in the report's heading."""
    operators = [each for graph in report.graphs for each in graph.statements]
    compiled = sum(not each.replayed for each in operators)
    counts: dict[str, Sized] = {
        "graph": report.graphs,
        "break": report.breaks,
        "fallback": report.fallbacks,
        "recompile": report.recompiles,
    }
    found = [(kind, str(len(of)), kind + "s" * (len(of) != 1)) for kind, of in counts.items()]
    return [*found, ("compiled", f"{compiled} of {len(operators)}", "operators compiled")]


def speed(timing: Timing) -> str:
    times = f"{duration(timing.translated)} against {duration(timing.eager)}"
    return f"{timing.speed_up:.2f}x the speed of eager: {times}, without warming up"


def split(timing: Timing) -> list[tuple[str, str, float, float]]:
    """The kind, label, seconds and share of each part of the time."""
    seconds = {kind: getattr(timing, kind) for kind in _PARTS}
    return [(k, _PARTS[k], s, s / timing.translated) for k, s in seconds.items() if s > 0]


def verdict(report: Report) -> str:
    """What is left to gain, unless the sections say so."""
    parts = split(report.timing) if report.timing else []
    remedy = next((_REMEDIES.get(kind, "") for kind, _, _, share in parts if share > 0.5), "")
    if sections(report):
        return remedy
    if report.graphs:
        return f"All that was translated was captured and compiled. {remedy}".strip()
    return "No tensor work was translated."


def sections(report: Report) -> list[Section]:
    """The kinds of trouble that there are, the kind that tends to cost most first."""
    found = [
        Section("fallback", "Fallbacks", list(_fallbacks(report))),
        Section("break", "Graph breaks", list(_breaks(report))),
        Section("recompile", "Recompiles", list(_recompiles(report))),
        Section("replayed", "Replayed, not compiled", list(_replayed(report))),
    ]
    return [each for each in found if each.entries]


def graph_entry(graph: CapturedGraph) -> Entry:
    compiled = sum(not each.replayed for each in graph.statements)
    operators = f"{compiled} of {counted(len(graph.statements), 'operator')} compiled"
    cost = f"{counted(graph.runs, 'run')}, {duration(graph.seconds)} in eager"
    return Entry(graph, cost, f"{graph.name}: {operators} ({graph.backend})")


def step_entries(graphs: Sequence[CapturedGraph]) -> list[tuple[Entry, float, float]]:
    """Like steps of a line as one, slowest first, with their shares of the time and the peak."""
    groups = collections.defaultdict(list)
    for graph in graphs:
        for step in graph.steps:
            operators = [graph.statements[each] for each in step.statements]
            lines = tuple(dict.fromkeys((each.filename, each.lineno) for each in operators))
            groups[step.name, lines].append((step, max(graph.runs, 1)))
    total = sum(step.seconds * runs for group in groups.values() for step, runs in group) or 1.0
    found = []
    for (name, lines), group in groups.items():
        seconds = sum(step.seconds * runs for step, runs in group)
        at_peak = sum(step.seconds * runs * (step.peak_share or 0) for step, runs in group)
        peak = at_peak / seconds if seconds else 0.0
        cost = f"{duration(seconds)}, {seconds / total:.0%} of compiled code"
        cost += f", at {peak:.0%} of the processor's peak" if peak else ""
        others = [f"fused with {place(*each)}" for each in lines[1:]]
        found.append((Entry(group[0][0], cost, name, others), seconds / total, peak))
    return sorted(found, key=lambda each: -each[1])


def _fallbacks(report: Report) -> Iterator[Entry]:
    for each in report.fallbacks:
        headline = f"CPython runs the rest of {each.name}: {each.message}"
        yield Entry(each, counted(each.runs, "run"), headline, hint=FallbackInlineCallBreak.hint)


def _breaks(report: Report) -> Iterator[Entry]:
    for each in report.breaks:
        reason = each.reason
        headline = f"{type(reason.root).__name__}: {reason.message}"
        calls = [
            f"called from {place(call.filename, call.lineno)}, in {call.name}"
            for call in reversed(reason.chain[:-1])
        ]
        yield Entry(each, counted(each.runs, "run"), headline, calls, reason.hint)


def _recompiles(report: Report) -> Iterator[Entry]:
    groups = collections.defaultdict(list)
    for each in report.recompiles:
        groups[each.filename, each.lineno].append(each)
    for group in sorted(groups.values(), key=lambda group: -sum(each.seconds for each in group)):
        failures = collections.Counter(guard for each in group for guard in each.guards)
        # Those that name a cause say most.
        ranked = sorted(failures, key=lambda guard: (", since " not in guard, -failures[guard]))
        guards = [f"failed guard: {guard}" for guard in ranked[:_GUARDS_SHOWN]]
        cost = f"{counted(len(group), 'time')}, {duration(sum(each.seconds for each in group))}"
        headline = f"{group[0].name} was translated again"
        hint = next(
            hint for sign, hint in _RECOMPILE_HINTS.items() if re.search(sign, "".join(ranked[:1]))
        )
        yield Entry(group[0], cost, headline, guards, hint)


def _replayed(report: Report) -> Iterator[Entry]:
    for each in report.replayed:
        cost = f"{counted(each.runs, 'run')}, {duration(each.seconds)}"
        yield Entry(each, cost, f"{each.name}: {each.reason}")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def place(filename: str, lineno: int) -> str:
    return f"{filename.removeprefix(os.getcwd() + os.sep)}:{lineno}"
