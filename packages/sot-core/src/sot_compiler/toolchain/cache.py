"""The disk cache of libraries, executables and notes on them. No fault in it stops a build."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from pathlib import Path

from sot_compiler.toolchain.interruptions import reraise_interruption

SIZE_LIMIT_BYTES = 256 << 20

# Other files in the folder are not ours to count or delete.
_OUR_NAME = re.compile(r"[0-9a-f]{64}\.(sot|\w+\.partial)")
_ABANDONED_AFTER_SECONDS = 3600
_SMALLEST_FILE = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size


class DiskCache:
    """Each entry is one file: a digest of the key and the contents, then the contents."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(os.path.abspath(os.path.expanduser(folder or _default_folder())))
        self._has_warned = False
        # Measuring the folder means listing it, so it is done once per so many bytes written.
        self._bytes_until_trim = 0

    def has(self, key: str) -> bool:
        """Quickly: the entry may still prove to be damaged."""
        return os.access(self._folder / f"{key}.sot", os.F_OK)

    def read(self, key: str) -> bytes | None:
        if not self._is_usable():
            return None
        path = self._folder / f"{key}.sot"
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
        except OSError as error:
            reraise_interruption(error)
            return None
        digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest != _digest(key, contents):
            return None
        try:
            os.utime(path)  # The least recently used entries go first.
        except OSError as error:
            reraise_interruption(error)
        return contents

    def write(self, key: str, contents: bytes) -> None:
        if not self._is_usable():
            return
        partial = ""
        try:
            descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", self._folder)
            with open(descriptor, "wb") as file:
                file.write(_digest(key, contents) + contents)
            os.replace(partial, self._folder / f"{key}.sot")
            self._bytes_until_trim -= max(len(contents), _SMALLEST_FILE)
            if self._bytes_until_trim < 0:
                self._trim()
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            reraise_interruption(error)
            self._warn(f"cannot be written ({error.strerror})")

    def _trim(self) -> None:
        self._bytes_until_trim = SIZE_LIMIT_BYTES // 16
        files = []
        for path in self._folder.iterdir():
            if _OUR_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    files.append((path.lstat(), path))
        room = SIZE_LIMIT_BYTES - self._bytes_until_trim
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if path.suffix == ".partial":
                unwanted = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            else:
                room -= max(status.st_size, _SMALLEST_FILE)
                unwanted = room < 0
            if unwanted:
                path.unlink(missing_ok=True)

    def _is_usable(self) -> bool:
        try:
            # `mkdir` and `exists` would swallow a handler's timeout.
            if not os.access(f"{self._folder}/", os.F_OK):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(self._folder.stat()):
                return True
            self._warn("is refused, because other users can write to it")
        except OSError as error:
            reraise_interruption(error)
            self._warn(f"cannot be made ({error.strerror})")
        return False

    def _warn(self, problem: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        # A filter that turns warnings into errors must not turn this one into a failed build.
        with contextlib.suppress(Warning):
            warnings.warn(
                f"The compile cache {self._folder} {problem}, so compiled code is not kept. "
                "Set SOT_CACHE_DIR to a folder that only you can write to.",
                stacklevel=1,
            )


def _default_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(base if os.path.isabs(base) else "~/.cache", "sot")


def _is_private(status: os.stat_result) -> bool:
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not shared


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
