"""The one error of this package, and the checks that its entry points share."""

from __future__ import annotations

import linecache
from typing import Any

from sot_core import Statement


class ExportError(Exception):
    """Something cannot be written. The message names it and, if it has one, the user's line."""


def error_at(statement: Statement, problem: str) -> ExportError:
    line = linecache.getline(statement.filename, statement.lineno).strip()
    where = f'File "{statement.filename}", line {statement.lineno}'
    return ExportError(f"{where}: {problem}\n    {line}" if line else f"{where}: {problem}")


def summary(error: BaseException) -> str:
    """Paddle's errors begin with a C++ traceback, which says nothing to a user."""
    message = str(error).rpartition("Error Message Summary:\n" + "-" * 22)[2].strip()
    return f"{type(error).__name__}: {message.partition(chr(10))[0]}"


def check_arguments(args: Any) -> None:
    # A lone tensor would be taken apart along its first axis.
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple or list of arguments, not {type(args).__name__}")
