import io
import sys
import threading

import pytest

from sot_compiler.toolchain import progress
from sot_compiler.toolchain.jobs import Job

pytestmark = pytest.mark.once


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_wait_is_shown_only_on_a_terminal_and_then_erased(monkeypatch, is_terminal):
    shown = threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal or shown.set()

        def flush(self):
            shown.set()

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert Job(lambda: shown.wait(60)).result()
    text = screen.getvalue()
    assert ("SOT is compiling" in text and text.endswith("\r\x1b[K")) if is_terminal else not text
