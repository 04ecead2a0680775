"""What a report says, in a form that the terminal and the page both lay out."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sot_core.reasons import FallbackInlineCallBreak
from sot_psdb.findings import CapturedGraph, Finding

if TYPE_CHECKING:
    from sot_psdb.report import Report

_RECOMPILE_HINT = "Keep what the guard reads the same from call to call, or pass it as a tensor."
_GUARDS_SHOWN = 3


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


def verdict(report: Report) -> str:
    """What to say if there is nothing to complain of."""
    if sections(report):
        return ""
    if report.graphs:
        return "Everything was captured and compiled."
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
        guards = [f"failed guard: {guard}" for guard, _ in failures.most_common(_GUARDS_SHOWN)]
        cost = f"{counted(len(group), 'time')}, {duration(sum(each.seconds for each in group))}"
        headline = f"{group[0].name} was translated again"
        yield Entry(group[0], cost, headline, guards, _RECOMPILE_HINT)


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
