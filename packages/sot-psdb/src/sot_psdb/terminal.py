"""A report as text. It is built from ``Text`` alone, so a user's brackets are never markup."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from sot_psdb import wording

if TYPE_CHECKING:
    from sot_psdb.report import Report

_COLOURS = {
    "graph": "cyan", "compiled": "green", "replayed": "yellow",
    "break": "red", "fallback": "magenta", "recompile": "blue",
    "backward": "blue", "optimizer": "magenta", "python": "dim", "uncaptured": "red",
}  # fmt: skip
_ENTRIES_SHOWN = 20
_BAR_WIDTH = 30
_STEPS_SHOWN = 5


def show(report: Report) -> None:
    text, encoding = text_of(report), getattr(sys.stdout, "encoding", None) or "utf-8"
    text.plain = text.plain.encode(encoding, "replace").decode(encoding)
    # The terminal wraps long lines itself, and a path that is split cannot be clicked.
    Console(soft_wrap=True).print(text)


def text_of(report: Report) -> Text:
    totals = [
        Text(f"{figure} {label}", "dim" if figure == "0" else _COLOURS[kind])
        for kind, figure, label in wording.totals(report)
    ]
    lines = [Text(f"SOT report on {_safe(report.title)}", "bold")]
    if report.timing:
        lines.append(Text(wording.speed(report.timing), "bold"))
        for kind, label, seconds, share in wording.split(report.timing):
            bar = Text("#" * round(share * _BAR_WIDTH), _COLOURS[kind])
            lines.append(Text(f"  {label:27}{wording.duration(seconds):>9} {share:4.0%} ") + bar)
    lines.append(Text(", ").join(totals))
    if verdict := wording.verdict(report):
        lines.append(Text(verdict))
    if note := wording.left_out(report):
        lines.append(Text(note, "dim"))
    graphs = wording.Section("graph", "Graphs", [*map(wording.graph_entry, report.graphs)])
    slowest = [entry for entry, _, _ in wording.step_entries(report.graphs)[:_STEPS_SHOWN]]
    steps = wording.Section("compiled", "Slowest compiled steps", slowest)
    for section in [*wording.sections(report), steps, graphs]:
        colour = _COLOURS[section.kind]
        if section.entries:
            lines += [Text(), Text(section.title, f"bold {colour}")]
        for entry in section.entries[:_ENTRIES_SHOWN]:
            lines += _lines_of(entry, colour, None if section is graphs else report)
        if rest := section.entries[_ENTRIES_SHOWN:]:
            lines.append(Text(f"  and {len(rest)} more, which the JSON and the HTML list", "dim"))
    if report.advice:
        lines += [Text(), Text("What to try next, with python -m sot_core", "bold")]
    for option, gain in wording.advice(report):
        lines.append(Text.assemble("  ", (_safe(option), "bold"), f"  {_safe(gain)}"))
    return Text("\n").join(lines)


def _lines_of(entry: wording.Entry, colour: str, quoted: Report | None) -> list[Text]:
    where = entry.finding.filename, entry.finding.lineno
    lines = [
        Text.assemble("  ", (_safe(wording.place(*where)), "bold"), (f"  {entry.cost}", "dim")),
        Text(f"    {_safe(entry.headline)}", colour),
    ]
    if quoted and (source := quoted.source_line(*where)):
        lines.append(Text(f"    | {_safe(source)}"))
    lines += [Text(f"    {_safe(detail)}") for detail in entry.details]
    if entry.hint:
        lines.append(Text(f"    Hint: {_safe(entry.hint)}", "italic"))
    return lines


def _safe(text: str) -> str:
    """A control character in a user's text must not reach the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
