"""What a report says, in a form that the terminal and the page both lay out."""

from __future__ import annotations

import collections
import math
import os
import re
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sot_core.reasons import FallbackInlineCallBreak
from sot_psdb.findings import CapturedGraph, CompiledStep, Finding, Timing, Uncaptured
from sot_psdb.places import library_of

if TYPE_CHECKING:
    from sot_psdb.report import Report

_DETAILS_SHOWN = 3
_NEGLIGIBLE = 0.005
_RARE = 0.02
"""What happens this often, for each run of the busiest graph, belongs to warming up."""
_PARTS = {
    "compiled": "compiled code",
    "replayed": "replayed operators",
    "backward": "backward pass",
    "optimizer": "optimizer",
    "python": "Python and eager operators",
}
_HINTS = {
    "layer": "Wrap it in sot_core.symbolic_translate, or run with --all.",
    "operators": "Move it into a function under sot_core.symbolic_translate.",
    "backward": "In a translated function that holds the whole step, it is compiled with the "
    "forward pass and the optimizer. --all finds such steps.",
    "optimizer": "Translate the optimizer or the whole step, or run with --all.",
    "predictor": "Use sot_core.create_predictor, or run with --all.",
}
"""For work that nobody has asked to translate."""
_SECONDS_A_BREAK = 2e-5
"""Roughly what another segment costs a call. It serves only to order the findings."""
# The first that matches a failed guard fits it.
_RECOMPILE_HINTS = {
    r", since \S+ at ": "That operator needs the size as a constant. Pad to a few sizes.",
    r", since ": "That line needs the value as a constant, as range(), a subscript or == does. "
    "Keep it to a few values, or do that work with tensors.",
    r"\.shape\b": "A size that changes becomes a symbol, so this settles by itself.",
    r"\.dtype\b": "Cast the tensor to one dtype before the call.",
    r"stop_gradient|grad_enabled|\.training\b": "Training and evaluation are translated apart.",
    r"^len\(": "Keep the container's length the same, or stack its items into one tensor.",
    r"^type\(| is (not )?None": "Pass the same kind of object in each call.",
    r"== -?[\d.e+-]+ \(": "A number that changes becomes a symbol, so this settles by itself.",
    "": "Each value needs a translation of its own. Keep it to a few.",
}


@dataclass
class Entry:
    finding: Finding
    cost: str
    headline: str
    details: list[str] = field(default_factory=list)
    hint: str = ""
    seconds: float = 0.0
    """What it loses."""
    times: float = math.inf
    """How often it happened."""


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
    found = [(kind, str(len(of)), _plural(kind, len(of))) for kind, of in counts.items()]
    return [*found, ("compiled", f"{compiled} of {len(operators)}", "operators compiled")]


def speed(timing: Timing) -> str:
    times = f"{duration(timing.translated)} against {duration(timing.eager)}"
    text = f"{timing.speed_up:.2f}x the speed of eager: {times}, without warming up"
    if timing.is_busy:
        text += (
            f". The machine was busy, and the program waited {1 - 1 / timing.load:.0%} of the "
            "time. These are processor times, so measure again when it is idle."
        )
    return text


def split(timing: Timing) -> list[tuple[str, str, float, float]]:
    """The kind, label, seconds and share of each part of the time."""
    seconds = {kind: getattr(timing, kind) for kind in _PARTS}
    return [
        (k, _PARTS[k], s, s / timing.translated)
        for k, s in seconds.items()
        if s > _NEGLIGIBLE * timing.translated
    ]


def verdict(report: Report) -> str:
    """What the sections would otherwise leave unsaid."""
    eager = [each for each in report.uncaptured if each.cause != "no tensors"]
    if eager:
        share = sum(each.share for each in eager)
        return f"{share:.0%} of the time is tensor work outside the graphs."
    if not report.graphs:
        return "No tensor work was translated."
    has_trouble = report.fallbacks or report.breaks or report.recompiles or report.replayed
    return "" if has_trouble else "All that was translated was captured and compiled."


def sections(report: Report) -> list[Section]:
    """The kinds of trouble that there are. The first entry is the largest loss."""
    found = _all_sections(report)
    for section in found:
        section.entries = [each for each in section.entries if not _is_warming_up(each, report)]
    return sorted((each for each in found if each.entries), key=lambda s: -s.entries[0].seconds)


def left_out(report: Report) -> str:
    """A note on the findings that `sections` leaves out, if there are any."""
    entries = [entry for section in _all_sections(report) for entry in section.entries]
    if count := sum(_is_warming_up(each, report) for each in entries):
        return (
            f"The JSON has {counted(count, 'more finding')}, which cost little and only at first."
        )
    return ""


def _is_warming_up(entry: Entry, report: Report) -> bool:
    is_rare = entry.times <= _RARE * max((graph.runs for graph in report.graphs), default=0)
    timing = report.timing
    return is_rare and timing is not None and entry.seconds < _RARE * timing.translated


def _all_sections(report: Report) -> list[Section]:
    found = [
        Section("uncaptured", "Outside the graphs", list(_uncaptured(report))),
        Section("fallback", "Fallbacks", list(_fallbacks(report))),
        Section("break", "Graph breaks", list(_breaks(report))),
        Section("recompile", "Recompiles", list(_recompiles(report))),
        Section("replayed", "Replayed, not compiled", list(_replayed(report))),
    ]
    for entry in (entry for section in found for entry in section.entries):
        if library := library_of(entry.finding.filename):
            entry.details.append(f"This line is in the library {library}.")
            # Only a launcher's option or a wrapper around the call is in the user's hands.
            is_unasked = getattr(entry.finding, "cause", "") == "not asked"
            entry.hint = "Run with --all." if is_unasked else ""
    return found


def graph_entry(graph: CapturedGraph) -> Entry:
    compiled = sum(not each.replayed for each in graph.statements)
    operators = f"{compiled} of {counted(len(graph.statements), 'operator')} compiled"
    cost = f"{counted(graph.runs, 'run')}, {duration(graph.seconds)} in eager"
    return Entry(graph, cost, f"{graph.name}: {operators} ({graph.backend})")


def step_entries(graphs: Sequence[CapturedGraph]) -> list[tuple[Entry, float, float]]:
    """Like steps of a line as one, slowest first, with their shares of the time and the peak."""
    groups = collections.defaultdict(list)
    for graph in graphs:
        runs = graph.profiled_runs or max(graph.runs, 1)
        for step in graph.steps:
            operators = [graph.statements[each] for each in step.statements]
            lines = tuple(dict.fromkeys((each.filename, each.lineno) for each in operators))
            groups[step.name, lines].append((step, runs))
    total = sum(step.seconds * runs for group in groups.values() for step, runs in group) or 1.0
    found = []
    for (name, lines), group in groups.items():
        seconds = sum(step.seconds * runs for step, runs in group)
        at_peak = sum(step.seconds * runs * (step.peak_share or 0) for step, runs in group)
        peak = at_peak / seconds if seconds else 0.0
        cost = f"{duration(seconds)}, {seconds / total:.0%} of compiled code"
        cost += f", at {peak:.0%} of the processor's peak" if peak else ""
        others = [f"fused with {place(*each)}" for each in lines[1:]]
        others += _rounding([step for step, _ in group])
        found.append((Entry(group[0][0], cost, name, others), seconds / total, peak))
    return sorted(found, key=lambda each: -each[1])


def _rounding(steps: Sequence[CompiledStep]) -> list[str]:
    parts = {f"{step.arithmetic} arithmetic" for step in steps if step.arithmetic}
    parts |= {f"{step.weights} weights" for step in steps if step.weights}
    error = max(step.error or 0 for step in steps)
    cost = f", which changes its result by up to {error:.2%}" if error else ""
    return [f"with {' and '.join(sorted(parts))}{cost}"] if parts else []


def advice(report: Report) -> list[tuple[str, str]]:
    """Each option, and what it does and is likely to gain."""
    return [
        (each.option, f"about {each.speed_up:.1f}x: it {each.effect}") for each in report.advice
    ]


def _uncaptured(report: Report) -> Iterator[Entry]:
    for each in report.uncaptured:
        cost = f"{each.share:.0%} of the time, {duration(each.seconds)}"
        details = [f"reason: {each.reason}"]
        if each.other_lines:
            details.append(f"also at {', '.join(map(_relative, each.other_lines))}")
        if each.caller:
            details.append(f"called from {_relative(each.caller)}")
        yield Entry(each, cost, each.work, details, _hint_for(each, report), each.seconds)


def _hint_for(work: Uncaptured, report: Report) -> str:
    if work.cause == "break":
        reasons = [each.reason for each in report.breaks]
        return next((each.hint for each in reasons if work.reason.endswith(each.message)), "")
    is_plain_work = work.cause == "outside" and work.kind == "operators"
    return _HINTS[work.kind] if work.cause == "not asked" or is_plain_work else ""


def _fallbacks(report: Report) -> Iterator[Entry]:
    for each in report.fallbacks:
        headline = f"CPython runs the rest of {each.name}: {each.message}"
        hint, seconds = FallbackInlineCallBreak.hint, each.runs * _SECONDS_A_BREAK
        yield Entry(each, counted(each.runs, "run"), headline, [], hint, seconds)


def _breaks(report: Report) -> Iterator[Entry]:
    groups = collections.defaultdict(list)
    for each in report.breaks:
        groups[each.filename, each.lineno].append(each)
    for first, *others in groups.values():
        reason = first.reason
        headline = f"{type(reason.root).__name__}: {reason.message}"
        calls = [
            f"called from {place(call.filename, call.lineno)}, in {call.name}"
            for call in reversed(reason.chain[:-1])
        ]
        messages = dict.fromkeys(each.reason.message for each in others)
        more = [each for each in messages if each != reason.message]
        calls += [f"also breaks here: {each}" for each in more[:_DETAILS_SHOWN]]
        runs = first.runs + sum(each.runs for each in others)
        cost, seconds = counted(runs, "run"), runs * _SECONDS_A_BREAK
        yield Entry(first, cost, headline, calls, reason.hint, seconds, runs)


def _recompiles(report: Report) -> Iterator[Entry]:
    groups = collections.defaultdict(list)
    for each in report.recompiles:
        groups[each.filename, each.lineno].append(each)
    for group in sorted(groups.values(), key=lambda group: -sum(each.seconds for each in group)):
        failures = collections.Counter(guard for each in group for guard in each.guards)
        # Those that name a cause say most.
        ranked = sorted(failures, key=lambda guard: (", since " not in guard, -failures[guard]))
        guards = [f"failed guard: {guard}" for guard in ranked[:_DETAILS_SHOWN]]
        seconds = sum(each.seconds for each in group)
        cost = f"{counted(len(group), 'time')}, {duration(seconds)}"
        headline = f"{group[0].name} was translated again"
        hint = next(
            hint for sign, hint in _RECOMPILE_HINTS.items() if re.search(sign, "".join(ranked[:1]))
        )
        yield Entry(group[0], cost, headline, guards, hint, seconds, len(group))


def _replayed(report: Report) -> Iterator[Entry]:
    for each in report.replayed:
        cost = f"{counted(each.runs, 'run')}, {duration(each.seconds)}"
        headline = each.reason if each.name in each.reason else f"{each.name}: {each.reason}"
        yield Entry(each, cost, headline, seconds=each.seconds, times=each.runs)


def counted(count: int, noun: str) -> str:
    return f"{count} {_plural(noun, count)}"


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def place(filename: str, lineno: int) -> str:
    return _relative(f"{filename}:{lineno}")


def _relative(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
