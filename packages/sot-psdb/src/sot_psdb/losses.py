"""Says of the work outside the graphs why it is there."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from sot_core.reasons import Location
from sot_psdb.findings import Break, Fallback, Uncaptured
from sot_psdb.places import title_of
from sot_psdb.sampling import Activity

_Lines = list[tuple[Activity, float]]

_LEAST_SHARE, _LEAST_SECONDS = 0.02, 0.02
"""Less than that is a few samples, and so may be chance."""
_OTHER_LINES = 2
_WORK = {
    "layer": "the Layer {name} runs eagerly",
    "operators": "operators in {function} run eagerly",
    "backward": "the backward pass runs outside the graphs",
    "optimizer": "{name} runs eagerly",
    "predictor": "Paddle's own predictor runs a model",
    "data": "loading data",
    "python": "Python and other libraries, in {function}",
}


def uncaptured(
    activities: Mapping[Activity, float],
    total: float,
    breaks: Sequence[Break],
    fallbacks: Sequence[Fallback],
    *,
    translates_all: bool,
) -> list[Uncaptured]:
    """Like work of one function is one finding, at its costliest line."""
    groups: dict[tuple[str, ...], _Lines] = collections.defaultdict(list)
    for activity, seconds in activities.items():
        kind, name, line = activity[:3]
        work = _WORK[kind].format(name=name or "an optimizer", function=title_of(line))
        cause, reason = _cause(activity, breaks, fallbacks, translates_all)
        groups[kind, work, cause, reason, line.filename].append((activity, seconds))
    found = []
    rests: dict[tuple[str, str], _Lines] = collections.defaultdict(list)
    least = max(_LEAST_SHARE * total, _LEAST_SECONDS)
    for (kind, work, cause, reason, _), lines in groups.items():
        if _seconds(lines) >= least:
            found.append(_finding(lines, total, kind, work, cause, reason))
        elif cause != "no tensors":
            rests[cause, reason] += lines
    for why, lines in rests.items():
        if _seconds(lines) >= least:
            found.append(
                _finding(lines, total, "operators", "other tensor work runs eagerly", *why)
            )
    return sorted(found, key=lambda each: -each.seconds)


def _seconds(lines: _Lines) -> float:
    return sum(seconds for _, seconds in lines)


def _finding(lines: _Lines, total: float, *texts: str) -> Uncaptured:
    by_line: dict[Location, _Lines] = collections.defaultdict(list)
    for each in lines:
        by_line[each[0].line].append(each)
    line, *others = sorted(by_line, key=lambda at: -_seconds(by_line[at]))
    users_line, seconds = (
        max(by_line[line], key=lambda each: each[1])[0].users_line,
        _seconds(lines),
    )
    kind, work, cause, reason = texts
    caller = users_line if users_line and users_line.filename != line.filename else None
    return Uncaptured(
        *line[:2],
        *(kind, work, cause, reason),
        seconds=seconds,
        share=seconds / total,
        other_lines=[f"{at.filename}:{at.lineno}" for at in others[:_OTHER_LINES]],
        caller=f"{caller.filename}:{caller.lineno}" if caller else "",
    )


def _cause(
    activity: Activity, breaks: Sequence[Break], fallbacks: Sequence[Fallback], translates_all: bool
) -> tuple[str, str]:
    if activity.kind in ("data", "python"):
        return "no tensors", "it is no tensor work, so compiling cannot help"
    for filename, lineno, function in activity.stack:
        for each in breaks:
            if (each.filename, each.lineno) == (filename, lineno):
                return "break", f"the graph breaks at this call: {each.reason.message}"
        for fallback in fallbacks:
            if (fallback.filename, fallback.name) == (filename, function):
                return "fallback", f"CPython runs the rest of {function}: {fallback.message}"
    if activity.kind == "predictor":
        left = [each.message for each in fallbacks if each.name == "predictor"]
        if left:
            return "fallback", left[0]
    if translates_all and activity.name == "LBFGS.step":
        return "outside", "its line search branches on tensors at each turn, so CPython runs it"
    if translates_all:
        return "outside", "it lies outside every step, Layer call and optimizer that was translated"
    return "not asked", "it is in no translated function"
