"""Tells the package's ``__init__`` why it is being imported. It must not import Paddle."""

import sys
import traceback


def is_launching() -> bool:
    """Whether ``python -m sot_core`` is importing the package only to get at ``__main__``."""
    return sys.argv[:1] == ["-m"] and any(
        frame.f_globals.get("__name__") == "runpy"
        and frame.f_locals.get("mod_name") == "sot_core.__main__"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
