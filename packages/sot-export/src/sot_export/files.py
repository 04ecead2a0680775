"""Files appear whole or not at all, and never in place of others."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Union

from sot_export.errors import ExportError

PathLike = Union[str, "os.PathLike[str]"]


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder inside ``folder``, so that its files can be moved there in one step."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".sot-export-", dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        is_file = folder.exists() and not folder.is_dir()
        cause = "it is not a folder" if is_file else error.strerror or error
        raise ExportError(f"cannot write to {folder}: {cause}") from error


def publish(moves: Mapping[Path, Path]) -> bool:
    """Gives staged files their final names, in order. If one is taken, none is used."""
    with contextlib.ExitStack() as undo:
        for staged, final in moves.items():
            if not _claim(staged, final):
                return False
            undo.callback(_withdraw, staged, final)
        undo.pop_all()
    return True


def refuse_existing(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise ExportError(f"{path} exists. Choose another name, or pass overwrite=True.")


def install(moves: Mapping[Path, Path], *, overwrite: bool) -> None:
    """Like ``publish``, for names that the user has chosen."""
    if overwrite:
        for staged, final in moves.items():
            staged.replace(final)
    else:
        while not publish(moves):
            refuse_existing(*moves.values())


def _claim(staged: Path, final: Path) -> bool:
    try:
        # Unlike a rename, a link fails if another process has just taken the name.
        os.link(staged, final)
    except FileExistsError:
        return False
    except OSError:
        if os.path.lexists(final):
            return False
        # Some file systems have no links.
        staged.rename(final)
    return True


def _withdraw(staged: Path, final: Path) -> None:
    """Leaves the file staged, so that it can be offered under another name."""
    if staged.exists():
        final.unlink()
    else:
        final.rename(staged)
