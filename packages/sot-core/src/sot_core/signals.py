"""Tells an exception that a signal handler raised, which is the user's, from a fault of ours."""

from __future__ import annotations

import inspect
import traceback


def is_from_signal(error: BaseException) -> bool:
    """A handler is the one function that is given the frame which it has interrupted."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names, rest, _keywords, values = inspect.getargvalues(frame)
        given = [*(values.get(name) for name in names), *(values.get(rest or "") or ())]
        if frame.f_back is not None and any(each is frame.f_back for each in given):
            return True
    return False
