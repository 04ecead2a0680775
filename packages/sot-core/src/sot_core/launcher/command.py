"""``python -m sot_core script.py args...`` runs a program as if it began with ``install()``."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from typing import Any, NoReturn

from sot_core.launcher.startup import Installer
from sot_core.options import PRECISIONS, WEIGHT_FORMATS

USAGE = f"""\
usage: python -m sot_core [options] script.py [args...]
       python -m sot_core [options] -m module [args...]

Runs a program with paddle.jit.to_static(full_graph=False) sent to this translator.

  --all          also translate its training steps, Layers, optimizers and predictors
  --freeze       promise that weights change only through Paddle's loaders and optimizers
  --weights W    store frozen weights as {", ".join(WEIGHT_FORMATS)}
  --precision P  let products round their operands to {", ".join(PRECISIONS)}

Predictors are always frozen. Without --freeze, --weights and int8 apply to them alone."""

_SWITCHES = {"--all": "everything", "--freeze": "freeze"}
_CHOICES = {"--weights": WEIGHT_FORMATS, "--precision": PRECISIONS}


def main(arguments: list[str]) -> None:
    options = _take_options(arguments)
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        _refuse(f"a script or module is needed\n{USAGE}")
    target = sys.argv[0]
    Installer(options).arm().report_idleness_at_exit()
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(program).update(__annotations__={}, __builtins__=builtins)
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


def _take_options(arguments: list[str]) -> dict[str, Any]:
    """Removes ours from the front, and returns them as arguments of ``install``."""
    options: dict[str, Any] = {"everything": False, "freeze": False}
    while arguments and arguments[0].startswith("-") and arguments[0] != "-m":
        argument = arguments.pop(0)
        flag, _, value = argument.partition("=")
        if argument in ("-h", "--help"):
            print(USAGE)
            sys.exit()
        elif argument in _SWITCHES:
            options[_SWITCHES[argument]] = True
        elif flag in _CHOICES:
            if argument == flag and arguments:
                value = arguments.pop(0)
            if value not in _CHOICES[flag]:
                _refuse(f"{flag} must be one of {', '.join(_CHOICES[flag])}, not {value!r}")
            options[flag.lstrip("-")] = value
        else:
            _refuse(f"unknown option {argument}\n{USAGE}")
    needs_frozen = "weights" in options or options.get("precision") == "int8"
    if needs_frozen and not (options["freeze"] or options["everything"]):
        _refuse("--weights and --precision int8 need --freeze, or --all for predictors")
    return options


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
    launcher = sys._getframe(2).f_code.co_filename
    ours = (launcher, main.__code__.co_filename, runpy.run_module.__code__.co_filename)

    def report_from_program(kind: Any, error: BaseException, trace: Any) -> None:
        while trace and trace.tb_frame.f_code.co_filename in ours:
            trace = trace.tb_next
        if transfer := sys.modules.get("sot_core.bytecode.transfer"):
            trace = transfer.drop_own_frames(error.with_traceback(trace))
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = report_from_program
