"""``python -m sot_core script.py args...`` runs a program as if it began with ``install()``.

Paddle is not imported before the program imports it, so the program can still set the variables
that Paddle reads once, such as ``CUDA_VISIBLE_DEVICES``.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import multiprocessing
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from typing import Any, NoReturn

USAGE = """\
usage: python -m sot_core script.py [args...]
       python -m sot_core -m module [args...]

Runs a program with paddle.jit.to_static(full_graph=False) sent to this translator."""

_HOME_OF_TO_STATIC = "paddle.jit.dy2static.program_translator"


def main(arguments: list[str]) -> None:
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
    _install_on_first_use()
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


def _install_on_first_use() -> None:
    if "install" not in vars(sys.modules["sot_core"]):
        # The package has left out its imports for our sake. The program gets a whole one.
        del sys.modules["sot_core"]
    if module := sys.modules.get(_HOME_OF_TO_STATIC):
        _redirect(module)
    else:
        sys.meta_path.insert(0, _Watcher())
    # Each child process is sent a copy of this dictionary.
    multiprocessing.current_process()._config["sot_core"] = _Installer()  # type: ignore[attr-defined]


def _redirect(module: types.ModuleType) -> None:
    def install_and_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        importlib.import_module("sot_core").install()
        return self(*args, **kwargs)

    module.SymbolicStaticFunction.__call__ = install_and_call


class _Watcher:
    """An import hook that waits for Paddle."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != _HOME_OF_TO_STATIC:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_redirect(module: types.ModuleType) -> None:
            execute(module)
            _redirect(module)

        spec.loader.exec_module = execute_and_redirect
        return spec


class _Installer:
    """Calls ``install()`` when it is unpickled, as by the ranks of ``paddle.distributed.spawn``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module("sot_core").install, ()


if __name__ == "__main__":
    main(sys.argv[1:])
