"""Calls ``install()`` once the program has imported Paddle, here and in the processes it starts.

Paddle is not imported any earlier, so the program can still set the variables that Paddle reads
once, such as ``CUDA_VISIBLE_DEVICES``.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from typing import Any

from sot_core.launcher.children import hide_own_children
from sot_core.launcher.imports import STARTING_CHILD, after_import

_IN_CHILD = f"__import__({__name__!r}, fromlist='*').Installer(options).arm()"


class Installer:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._stats: Any = None

    def arm(self) -> Installer:
        if "install" not in vars(sys.modules["sot_core"]):
            # The package has left out its imports for our sake. The program gets a whole one.
            del sys.modules["sot_core"]
        hide_own_children()
        # Each imports the other, so whichever the program asks for first is complete last.
        after_import("sot_core", self._install)
        after_import("paddle", lambda _: importlib.import_module("sot_core"))
        # Not imported here: it would take the launcher for the program's main module.
        after_import("multiprocessing.process", self._pass_to_children)
        return self

    def report_idleness_at_exit(self) -> None:
        atexit.register(self._report_idleness, os.getpid())

    def _install(self, package: Any) -> None:
        package.install(**self._options)
        self._stats = package.stats

    def _pass_to_children(self, process: Any) -> None:
        # Each child process is sent a copy of this dictionary.
        process.current_process()._config["sot_core"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Arms itself when it is unpickled, as by the ranks of ``paddle.distributed.spawn``.

        Pickled by name, the class would import the whole package there, and with it Paddle.
        """
        return eval, (_IN_CHILD, {"__name__": STARTING_CHILD, "options": self._options})

    def _report_idleness(self, launcher: int) -> None:
        # After a crash, the traceback is the last word.
        has_crashed = hasattr(sys, "last_value")
        # A listener would tell too, but kept translations are not used while there is one.
        is_idle = self._stats and not any(vars(self._stats()).values())
        if not is_idle or has_crashed or os.getpid() != launcher:
            return
        cause = "it calls no to_static function. With --all, its Layers and optimizers would be"
        if self._options["everything"]:
            cause = "it calls no Layer, optimizer or predictor"
            if sys.modules["sot_core.launcher.prospects"].are_all_waiting():
                cause = "its Layers ran too briefly to earn a translation back"
        print(
            f"python -m sot_core: nothing was translated in this process: {cause}.", file=sys.stderr
        )
