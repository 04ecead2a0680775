"""A report, and its versioned JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sot_core import reasons
from sot_psdb import page, terminal
from sot_psdb.findings import (
    Advice,
    Break,
    CapturedGraph,
    CompiledStep,
    Fallback,
    Operator,
    Recompile,
    Replayed,
    Timing,
    Uncaptured,
)

REPORT_VERSION = 1
"""It goes up when a field changes its meaning or goes away. New fields leave it as it is."""

_FORMAT = "sot-psdb report"
_EMBEDDED = re.compile(r'<script type="application/json" id="report">(.*?)</script>', re.DOTALL)
_JSON_TYPES: dict[str, Any] = {"str": str, "int": int, "float": (int, float), "list[str]": list}
_JSON_TYPES |= {"list[int]": list, "float | None": (int, float, type(None))}
_JSON_TYPES |= {"bool": bool, "str | None": (str, type(None))}


@dataclass(repr=False)
class Report:
    """What the translator did. Each list has its costliest entry first."""

    title: str
    graphs: list[CapturedGraph]
    breaks: list[Break]
    fallbacks: list[Fallback]
    recompiles: list[Recompile]
    sources: dict[str, str]
    """The text of the files that the findings point into."""
    result: Any = field(default=None, compare=False)
    """What the explained call returned. It is not saved."""
    timing: Timing | None = None
    """Where the time went, if any graph ran."""
    uncaptured: list[Uncaptured] = field(default_factory=list)
    """The work that ran outside the graphs."""
    advice: list[Advice] = field(default_factory=list)

    @property
    def replayed(self) -> list[Replayed]:
        """The operators that were replayed instead of compiled."""
        found: dict[tuple[str, int, str, str], Replayed] = {}
        for graph in self.graphs:
            for each in graph.statements:
                if each.replayed:
                    key = each.filename, each.lineno, each.name, each.replayed
                    total = found.setdefault(key, Replayed(*key, runs=0, seconds=0.0))
                    total.runs += graph.runs
                    total.seconds += graph.runs * each.seconds
        return sorted(found.values(), key=lambda each: -each.seconds)

    def source_line(self, filename: str, lineno: int) -> str:
        return "".join(self.sources.get(filename, "").split("\n")[lineno - 1 : lineno]).strip()

    def __repr__(self) -> str:
        names = ("graphs", "breaks", "fallbacks", "recompiles")
        counts = ", ".join(f"{name}: {len(getattr(self, name))}" for name in names)
        return f"<Report on {self.title}, {counts}>"

    def __str__(self) -> str:
        return terminal.text_of(self).plain

    def __rich__(self) -> Any:
        return terminal.text_of(self)

    def show(self) -> None:
        """Prints the report, in colour if standard output is a terminal."""
        terminal.show(self)

    def to_json(self) -> str:
        document = {
            "format": _FORMAT,
            "version": REPORT_VERSION,
            "title": self.title,
            "graphs": [dataclasses.asdict(each) for each in self.graphs],
            "breaks": [self._break_as_json(each) for each in self.breaks],
            "fallbacks": [vars(each) for each in self.fallbacks],
            "recompiles": [vars(each) for each in self.recompiles],
            "replayed": [vars(each) for each in self.replayed],
            "timing": self.timing and vars(self.timing),
            "uncaptured": [vars(each) for each in self.uncaptured],
            "advice": [vars(each) for each in self.advice],
            "sources": self.sources,
        }
        return json.dumps(document, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Report:
        """Raises ``ValueError`` for anything but a report of this or an earlier version."""
        try:
            document = json.loads(text)
        except ValueError:
            document = None
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError("it is not a report of sot-psdb")
        if (version := document.get("version")) not in range(1, REPORT_VERSION + 1):
            raise ValueError(
                f"the report has version {version!r}, and this sot-psdb reads up to "
                f"{REPORT_VERSION}: upgrade it"
            )
        try:
            return cls(
                document["title"],
                [_graph_from_json(each) for each in document["graphs"]],
                [_break_from_json(each) for each in document["breaks"]],
                [_build(Fallback, each) for each in document["fallbacks"]],
                [_build(Recompile, each) for each in document["recompiles"]],
                dict(document["sources"]),
                timing=_timing_from_json(document.get("timing")),
                uncaptured=[_build(Uncaptured, each) for each in document.get("uncaptured", ())],
                advice=[_build(Advice, each) for each in document.get("advice", ())],
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the report is damaged: {error!r}") from error

    def save_json(self, path: str | os.PathLike[str]) -> None:
        _save(Path(path), self.to_json() + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file, and no network."""
        _save(Path(path), page.page_of(self))

    def _break_as_json(self, found: Break) -> dict[str, Any]:
        reason = found.reason
        return vars(found) | {
            "reason": type(reason.root).__name__,
            "wrapper": None if reason is reason.root else type(reason).__name__,
            "message": reason.message,
            "hint": reason.hint,
            "chain": [each._asdict() for each in reason.chain],
            "source": self.source_line(found.filename, found.lineno),
        }


def load_report(path: str | os.PathLike[str]) -> Report:
    """Opens a report that was saved as JSON or as HTML."""
    text = Path(path).read_text("utf-8", errors="replace")
    embedded = None if text.lstrip().startswith("{") else _EMBEDDED.search(text)
    try:
        return Report.from_json(embedded[1] if embedded else text)
    except ValueError as error:
        raise ValueError(f"cannot open {path}: {error}") from None


def _build(kind: Any, entries: dict[str, Any]) -> Any:
    # A field with a default is newer than some reports.
    fields = [
        each
        for each in dataclasses.fields(kind)
        if each.name in entries or each.default is dataclasses.MISSING
    ]
    for each in fields:
        if not isinstance(entries[each.name], _JSON_TYPES.get(str(each.type), object)):
            raise TypeError(f"{each.name} is no {each.type}")
    return kind(**{each.name: entries[each.name] for each in fields})


def _timing_from_json(entries: dict[str, Any] | None) -> Timing | None:
    timing: Timing | None = _build(Timing, entries) if entries else None
    if timing and not timing.translated > 0:
        raise TypeError("its timing has no time")
    return timing


def _graph_from_json(entries: dict[str, Any]) -> CapturedGraph:
    statements = [_build(Operator, each) for each in entries["statements"]]
    steps = [_build(CompiledStep, each) for each in entries.get("steps", ())]
    if not all(place in range(len(statements)) for each in steps for place in each.statements):
        raise TypeError("a step has a statement that its graph lacks")
    graph: CapturedGraph = _build(
        CapturedGraph, entries | {"statements": statements, "steps": steps}
    )
    return graph


def _break_from_json(entries: dict[str, Any]) -> Break:
    calls = [reasons.Location(**each) for each in entries["chain"]]
    location = calls.pop() if calls else None
    reason = _reason_class(entries["reason"])(entries["message"])
    reason.location, reason.hint = location, entries["hint"]
    if entries["wrapper"]:
        reason = _reason_class(entries["wrapper"])(reason, calls)
    elif isinstance(reason, reasons.InlineCallBreak):
        reason.calls = tuple(calls)
    found: Break = _build(Break, entries | {"reason": reason})
    return found


def _reason_class(name: str) -> Any:
    """An extension's own reason keeps its name, even where the extension is missing."""
    if name in reasons.__all__:
        return getattr(reasons, name)
    return type(name, (reasons.BreakGraphReasonBase,), {})


def _save(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text, "utf-8", errors="backslashreplace")
        scratch.replace(path)
    except OSError as error:
        is_file = path.parent.is_file()
        cause = f"{path.parent} is not a folder" if is_file else error.strerror
        raise OSError(error.errno, f"cannot write {path}: {cause}") from None
    finally:
        if os.path.exists(scratch):
            scratch.unlink()
