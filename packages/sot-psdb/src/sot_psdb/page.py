"""A report as one HTML page. All text enters it through ``_tag``, which escapes it."""

from __future__ import annotations

import collections
import html
import os
import string
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import TYPE_CHECKING

import pygments  # type: ignore[import-untyped]
from pygments.formatters import HtmlFormatter  # type: ignore[import-untyped]
from pygments.lexers import get_lexer_by_name  # type: ignore[import-untyped]

from sot_psdb import wording
from sot_psdb.findings import CapturedGraph, Finding
from sot_psdb.places import library_of

if TYPE_CHECKING:
    from sot_psdb.report import Report

_LEGEND = {
    "compiled": "compiled",
    "replayed": "replayed",
    "uncaptured": "outside",
    "break": "graph break",
    "fallback": "fallback",
}
"""The colours of a line, each of which gives way to those after it."""
_CONTEXT = 6
_LONGEST_HIGHLIGHTED = 200_000


class _Html(str):
    """Text that is markup already."""


def page_of(report: Report) -> str:
    page = _Page(report)
    parts = {name: _asset(f"page.{name}") for name in ("css", "js")}
    # Without "<", no text inside the data can end its script element.
    data = report.to_json().replace("<", "\\u003c")
    return string.Template(_asset("page.html")).substitute(
        parts,
        title=html.escape(report.title),
        totals=_joined(page.totals()),
        timing=_joined(page.timing()),
        findings=_joined(page.findings()),
        legend=_joined(_tag("span", text, class_=kind) for kind, text in _LEGEND.items()),
        sources=_joined(page.sources()),
        graphs=_joined(map(page.graph, range(len(report.graphs)))),
        data=data,
    )


class _Page:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._files = {name: number for number, name in enumerate(report.sources)}

    def totals(self) -> Iterator[_Html]:
        for kind, figure, label in wording.totals(self._report):
            style = "none" if figure == "0" else kind
            yield _tag("li", _tag("b", figure), " ", label, class_=style)

    def timing(self) -> Iterator[_Html]:
        """Two bars on one scale."""
        if not (timing := self._report.timing):
            return
        scale, parts = max(timing.eager, timing.translated), wording.split(timing)
        labels = [f"{label} {share:.0%}" for _, label, _, share in parts]
        pieces = [_bar(kind, s / scale, label) for (kind, _, s, _), label in zip(parts, labels)]
        eager = _bar("none", timing.eager / scale, wording.duration(timing.eager))
        legend = [_tag("span", label, class_=part[0]) for part, label in zip(parts, labels)]
        yield _tag("p", wording.speed(timing), class_="speed")
        yield _tag("div", _tag("i", "eager"), _tag("div", eager), class_="bars")
        yield _tag("div", _tag("i", "translated"), _tag("div", *pieces), class_="bars")
        yield _tag("p", *legend, class_="key")

    def findings(self) -> Iterator[_Html]:
        if verdict := wording.verdict(self._report):
            yield _tag("p", verdict, class_="verdict")
        for section in wording.sections(self._report):
            entries = _tag("ol", *map(self._entry, section.entries))
            yield _tag("section", _tag("h2", section.title), entries, class_=section.kind)
        if note := wording.left_out(self._report):
            yield _tag("p", note, class_="verdict")
        if advice := wording.advice(self._report):
            items = (_tag("li", _tag("b", option), " ", gain) for option, gain in advice)
            heading = _tag("h2", "What to try next, with python -m sot_core")
            yield _tag("section", heading, _tag("ol", *items), class_="compiled")

    def sources(self) -> Iterator[_Html]:
        marks = self._marks()
        for filename, text in self._report.sources.items():
            if marked := marks.get(filename):
                rows = _tag("div", *self._source_rows(filename, text, marked), class_="listing")
                library = library_of(filename)
                owner = [" ", _tag("small", f"in {library}")] if library else []
                name = _tag("summary", os.path.basename(filename), *owner, title=filename)
                yield _tag("details", name, rows, open="")

    def graph(self, index: int) -> _Html:
        graph = self._report.graphs[index]
        entry = wording.graph_entry(graph)
        where = f"{_short_place(graph)}, {entry.cost}"
        heading = _tag("summary", entry.headline, " ", _tag("small", where))
        sir = _tag("div", *self._sir_rows(graph), class_="listing sir")
        parts = [_tag("details", _tag("summary", "SIR"), sir, open="")]
        if graph.steps:
            key = _tag("small", "time, with the share at the processor's peak filled in")
            rows = _tag("div", *self._profile_rows(graph), class_="profile")
            parts.insert(0, _tag("details", _tag("summary", "Profile: ", key), rows, open=""))
        is_first = {"open": ""} if index == 0 else {}
        if graph.code:
            lines = _highlighted(graph.code, "c" if graph.backend == "native" else "text")
            code = _tag("pre", _Html("\n".join(lines)), class_="code")
            parts.append(_tag("details", _tag("summary", "Generated code"), code, **is_first))
        return _tag("details", heading, *parts, class_="graph", **is_first)

    def _anchor(self, filename: str, lineno: int) -> str:
        return f"f{self._files.get(filename)}-{lineno}"

    def _entry(self, entry: wording.Entry) -> _Html:
        where = entry.finding.filename, entry.finding.lineno
        link = _tag("a", _short_place(entry.finding), href=f"#{self._anchor(*where)}")
        rows = [
            _tag("p", link, " ", _tag("small", entry.cost)),
            _tag("p", entry.headline, class_="headline"),
            _tag("pre", self._report.source_line(*where)),
            *(_tag("p", detail, class_="detail") for detail in entry.details),
        ]
        if entry.hint:
            rows.append(_tag("p", f"Hint: {entry.hint}", class_="hint"))
        return _tag("li", *rows)

    def _marks(self) -> dict[str, dict[int, str]]:
        """The colour of each line that has one, by file."""
        report = self._report
        operators = [each for graph in report.graphs for each in graph.statements]
        kinds: dict[str, Iterable[Finding]] = {
            "": report.recompiles,
            "compiled": operators,
            "replayed": report.replayed,
            "uncaptured": report.uncaptured,
            "break": report.breaks,
            "fallback": report.fallbacks,
        }
        marks: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for kind, findings in kinds.items():
            for each in findings:
                marks[each.filename][each.lineno] = kind
        return marks

    def _source_rows(self, filename: str, text: str, marked: dict[int, str]) -> Iterator[_Html]:
        """The lines around those that are marked."""
        lines = _highlighted(text, "python")
        near = {n for each in marked for n in range(each - _CONTEXT, each + _CONTEXT + 1)}
        shown = sorted(near & {*range(1, len(lines) + 1), *marked})
        for previous, number in zip([0, *shown], shown):
            if number > previous + 1:
                yield _tag("div", _tag("i"), _tag("code", "..."), class_="gap")
            line = lines[number - 1] if text and 0 < number <= len(lines) else "(no source)"
            kind = marked.get(number, "")
            yield _tag(
                "div",
                _tag("i", str(number)),
                _tag("code", line),
                id=self._anchor(filename, number),
                class_=kind,
                title=_LEGEND.get(kind, ""),
            )

    def _profile_rows(self, graph: CapturedGraph) -> Iterator[_Html]:
        entries = wording.step_entries([graph])
        for entry, share, peak in entries:
            step, width = entry.finding, share / (entries[0][1] or 1)
            figures = f"{share:.0%}{f', {peak:.0%} of peak' if peak else ''}"
            yield _tag(
                "a",
                _tag("code", f"{step.lineno} {entry.headline}"),
                _tag("div", _tag("div", _bar("", min(peak, 1), ""), style=f"width: {width:.2%}")),
                _tag("small", figures),
                href=f"#{self._anchor(step.filename, step.lineno)}",
                title="; ".join([_short_place(step), entry.cost, *entry.details]),
            )

    def _sir_rows(self, graph: CapturedGraph) -> Iterator[_Html]:
        inputs = _tag("pre", "\n".join(graph.inputs))
        yield _tag("details", _tag("summary", wording.counted(len(graph.inputs), "input")), inputs)
        for each in graph.statements:
            yield _tag(
                "a",
                _tag("i", str(each.lineno)),
                _tag("code", each.text),
                href=f"#{self._anchor(each.filename, each.lineno)}",
                class_="replayed" if each.replayed else "compiled",
                title=f"{wording.duration(each.seconds)} in eager; {each.replayed or 'compiled'}",
            )
        yield _tag("div", _tag("i"), _tag("code", f"return {', '.join(graph.outputs)}"))


def _bar(kind: str, share: float, title: str) -> _Html:
    return _tag("span", class_=kind, style=f"width: {share:.2%}", title=title)


def _short_place(finding: Finding) -> str:
    return f"{os.path.basename(finding.filename)}:{finding.lineno}"


def _highlighted(text: str, language: str) -> list[_Html]:
    """One piece of markup for each line."""
    lexer = get_lexer_by_name(
        language if len(text) < _LONGEST_HIGHLIGHTED else "text", stripnl=False
    )
    markup = pygments.highlight(text, lexer, HtmlFormatter(nowrap=True))
    return [_Html(line) for line in markup.removesuffix("\n").split("\n")]


def _tag(name: str, /, *children: str, **attributes: str) -> _Html:
    pairs = [f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items()]
    inner = "".join(each if isinstance(each, _Html) else html.escape(each) for each in children)
    return _Html(f"<{name}{''.join(pairs)}>{inner}</{name}>")


def _joined(parts: Iterable[_Html]) -> str:
    return "\n".join(parts)


def _asset(name: str) -> str:
    return resources.files("sot_psdb").joinpath("assets").joinpath(name).read_text("utf-8")
