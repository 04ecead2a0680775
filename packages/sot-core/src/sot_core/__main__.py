"""``python -m sot_core script.py args...`` runs a program as if it began with ``install()``.

Paddle is not imported before the program imports it, so the program can still set the variables
that Paddle reads once, such as ``CUDA_VISIBLE_DEVICES``.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import importlib.machinery
import multiprocessing
import os
import pkgutil
import runpy
import sys
import types
from typing import Any, NoReturn

from sot_core.launching import after_import

USAGE = """\
usage: python -m sot_core [--all] script.py [args...]
       python -m sot_core [--all] -m module [args...]

Runs a program with paddle.jit.to_static(full_graph=False) sent to this translator.
With --all, each outermost Layer call and each optimizer step is translated too."""


def main(arguments: list[str]) -> None:
    everything = arguments[:1] == ["--all"]
    arguments = arguments[everything:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        _refuse(f"a script or module is needed\n{USAGE}")
    target = sys.argv[0]
    if target.startswith("-"):
        _refuse(f"unknown option {target}\n{USAGE}")
    _install_with_paddle(everything)
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(program)["__builtins__"] = builtins
    try:
        if is_module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif pkgutil.get_importer(target):
            _put_first_on_path(os.path.abspath(target), always=True)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _run_file(target, vars(program))
    except BaseException:
        _hide_own_frames()
        raise


def _run_file(script: str, namespace: dict[str, Any]) -> None:
    path = os.path.abspath(script)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        _refuse(f"cannot open {script!r}: {error.strerror}")
    _put_first_on_path(os.path.dirname(os.path.realpath(script)))
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(source, path, "exec", dont_inherit=True), namespace)


def _put_first_on_path(folder: str, always: bool = False) -> None:
    """In place of the working directory, which ``-m`` has put there unless it was told not to."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _refuse(message: str) -> NoReturn:
    print(f"python -m sot_core: {message}", file=sys.stderr)
    sys.exit(2)


def _hide_own_frames() -> None:
    report = sys.excepthook
    ours = (main.__code__.co_filename, runpy.run_module.__code__.co_filename)

    def report_from_program(kind: Any, error: BaseException, trace: Any) -> None:
        while trace and trace.tb_frame.f_code.co_filename in ours:
            trace = trace.tb_next
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = report_from_program


def _install_with_paddle(everything: bool) -> None:
    if "install" not in vars(sys.modules["sot_core"]):
        # The package has left out its imports for our sake. The program gets a whole one.
        del sys.modules["sot_core"]
    installer = _Installer(everything)
    # Each imports the other, so whichever the program asks for first is complete last.
    after_import("sot_core", installer.install)
    after_import("paddle", lambda _: importlib.import_module("sot_core"))
    # Each child process is sent a copy of this dictionary.
    multiprocessing.current_process()._config["sot_core"] = installer  # type: ignore[attr-defined]
    atexit.register(installer.report_idleness, os.getpid())


class _Installer:
    def __init__(self, everything: bool) -> None:
        self._everything, self._is_idle = everything, False

    def install(self, package: Any) -> None:
        package.install(everything=self._everything)
        self._is_idle = True

        def hear(event: Any) -> None:
            self._is_idle = False
            subscription.close()

        subscription = package.listen(hear)

    def report_idleness(self, launcher: int) -> None:
        # After a crash, the traceback is the last word.
        has_crashed = hasattr(sys, "last_value")
        if not self._is_idle or has_crashed or os.getpid() != launcher:
            return
        cause = "it calls no to_static function. With --all, its Layers and optimizers would be"
        cause = "it calls no Layer and no optimizer" if self._everything else cause
        print(
            f"python -m sot_core: nothing was translated in this process: {cause}.", file=sys.stderr
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Installs when it is unpickled, as by the ranks of ``paddle.distributed.spawn``."""
        install = importlib.import_module("sot_core").install
        return functools.partial(install, everything=self._everything), ()


if __name__ == "__main__":
    main(sys.argv[1:])
