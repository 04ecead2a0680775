"""What ``SOT_LOG_LEVEL``, ``SOT_COLLECT_INFO`` and ``SOT_EXPORT`` ask for, done by listening."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import logging
import sys
from collections.abc import Callable

from sot_core import events, settings
from sot_core.plugins import entry_point
from sot_core.reasons import Location

shows_cache = False
"""Read on every call, for which the environment is too slow."""

_logger = logging.getLogger("sot_core")
_subscription = contextlib.ExitStack()
_is_listening = False
_summaries: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)


class _StandardError(logging.Handler):
    """Follows ``sys.stderr`` when a program replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def refresh() -> None:
    """Reads the settings again, and raises if one of them is wrong."""
    global shows_cache, _is_listening
    settings.check_all()
    level = settings.LOG_LEVEL.get()
    shows_cache = level >= 2
    if level and not _logger.handlers:
        _logger.addHandler(_StandardError())
        _logger.propagate = False
    if level and not _logger.level:
        _logger.setLevel(logging.DEBUG)
    is_wanted = bool(level or settings.COLLECT_INFO.get() or settings.EXPORT.get())
    if is_wanted != _is_listening:
        _is_listening = is_wanted
        _subscription.close()
        if is_wanted:
            _subscription.enter_context(events.listen(_on_event))


def hit(location: Location) -> None:
    _logger.debug("[Cache] Cache hit: %s", location)


def tracing() -> Callable[[str], None] | None:
    """What the tracer gives each instruction to, if anything."""
    return functools.partial(_logger.debug, "[Trace] %s") if settings.LOG_LEVEL.get() >= 3 else None


def _on_event(event: events.Event) -> None:
    _log(event, settings.LOG_LEVEL.get())
    _collect(event, settings.COLLECT_INFO.get())
    if isinstance(event, events.Translated) and event.graph and (folder := settings.EXPORT.get()):
        exporter = entry_point("sot_core.exporters", "python")
        if exporter is None:
            raise ImportError("SOT_EXPORT needs an exporter: install sot-export")
        exporter(event.graph, event.example_inputs, folder)


def _log(event: events.Event, level: int) -> None:
    if level >= 1 and isinstance(event, events.Broke):
        _logger.info("[Break] %s\nHint: %s", event.reason, event.reason.hint)
    elif level >= 1 and isinstance(event, events.FellBack):
        _logger.info("[Fallback] %s: %s", event.location, event.message)
    elif level == 1 and isinstance(event, events.Missed):
        _logger.info("[Recompile] %s: %s", event.location, "".join(event.guards[:1]))
    elif level >= 2 and isinstance(event, events.Missed):
        failures = "".join(f"\n    {guard}" for guard in event.guards)
        _logger.info("[Cache] Cache miss: %s%s", event.location, failures)
    elif level >= 3 and isinstance(event, events.Translated) and event.graph:
        _logger.debug("[SIR] %s", event.graph)


def _collect(event: events.Event, wanted: tuple[str, ...]) -> None:
    for name in wanted:
        summary = _summaries[name]
        if name == "breakgraph_reason" and isinstance(event, events.Broke):
            root = event.reason.root
            summary[f"{type(root).__name__}: {root.message} ({root.location})"] += 1
        elif name == "subgraph_info" and isinstance(event, events.Translated) and event.graph:
            summary[f"{len(event.graph.statements)} statements from {event.location}"] += 1


@atexit.register
def _print_summaries() -> None:
    for name, summary in _summaries.items():
        lines = [f"    {count} x {line}" for line, count in summary.most_common()]
        print(f"{name}: {sum(summary.values())} in all", *lines, sep="\n", file=sys.stderr)
