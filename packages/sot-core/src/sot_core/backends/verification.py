"""A backend's code is used once it has agreed with replay, and is demoted when it fails."""

from __future__ import annotations

import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sot_core import events, settings
from sot_core.errors import InnerError, SotError
from sot_core.ops.shapes.probe import summary
from sot_core.signals import is_from_signal
from sot_core.sir.graph import Graph
from sot_core.sir.names import private_names


class Disagreement(Exception):
    """A check raises it, with what differs."""


class Inconclusive(Exception):
    """Eager raises on these inputs, so they prove nothing."""


@contextmanager
def eager_side() -> Iterator[None]:
    """Marks the part of a check whose errors are the program's own."""
    try:
        yield
    except Exception as error:
        if is_from_signal(error):
            raise
        raise Inconclusive from error


class Verification:
    """``passed`` is ``None`` until a check has decided. Once false, it stays so."""

    def __init__(
        self, graph: Graph, backend: str, on_verdict: Callable[[bool], None] = lambda passed: None
    ) -> None:
        self.passed: bool | None = None
        self._graph, self._backend, self._on_verdict = graph, backend, on_verdict
        self._checking_in = 0
        """A process's number, so that a fork does not wait for a check in its parent."""

    def attempt(self, check: Callable[..., Any], *arguments: Any) -> Any:
        """What the check returns, if it is made now and passes; else ``None``.

        It never waits for a check in progress, which a signal's handler may have interrupted.
        """
        if self.passed is not None or self._checking_in == os.getpid():
            return None
        try:
            self._checking_in = os.getpid()
            with private_names:
                result = check(*arguments)
        except Inconclusive:
            return None
        except Exception as error:
            if isinstance(error, SotError) or is_from_signal(error):
                raise
            self.fail(describe(error))
            return None
        finally:
            self._checking_in = 0
        if self.passed is None:
            self.passed = True
            self._on_verdict(True)
        return result

    def watch(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        may_repeat: Callable[[], bool] = lambda: True,
    ) -> Any:
        """``function(*inputs)``. If that raises and replay does not, the fault is the backend's."""
        try:
            return function(*inputs)
        except Exception as error:
            if isinstance(error, SotError) or is_from_signal(error) or not may_repeat():
                raise
            cause = describe(error)
        outputs = self._graph.replay(*inputs)
        self.fail(cause)
        return outputs

    def fail(self, cause: str) -> None:
        if self.passed is not False:
            self.passed = False
            self._on_verdict(False)
            demote(self._graph, self._backend, cause)


def describe(error: Exception) -> str:
    """With the place that a bug report needs."""
    if isinstance(error, Disagreement):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{summary(error)} ({os.path.basename(place.filename)}:{place.lineno})"


def demote(graph: Graph, backend: str, cause: str, *, warn: bool = True) -> None:
    """Reports that the graph is replayed from now on. Call it on the user's thread."""
    message = f"{graph.name} is replayed, because the {backend} backend failed: {cause}"
    events.count(demotions=1)
    events.emit(events.Demoted(graph, backend, cause))
    if settings.STRICT_MODE.get():
        raise InnerError(message)
    if warn:
        warnings.warn(message, stacklevel=2)
