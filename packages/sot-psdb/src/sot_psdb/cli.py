"""The command ``sot-psdb``."""

from __future__ import annotations

import argparse
import functools
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import paddle

import sot_core
from sot_psdb.markers import fallback
from sot_psdb.recording import Recording
from sot_psdb.report import Report, load_report


def main(arguments: Sequence[str] | None = None) -> int:
    own = list(sys.argv[1:] if arguments is None else arguments)
    split = own.index("--") if "--" in own else len(own)
    parser = _parser()
    options = parser.parse_args(own[:split])
    # Absolute, since the script may change the working directory.
    source, outputs = options.file.absolute(), {}
    if not source.is_file():
        parser.error(f"cannot open {options.file}: there is no such file")
    for kind in ("html", "json"):
        if path := getattr(options, kind):
            outputs[kind] = path.absolute()
            if problem := _problem_with(outputs[kind], source):
                parser.error(f"cannot write {path}: {problem}")
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        parser.error("--html and --json name the same file")
    try:
        if options.command == "show":
            report, status = load_report(source), 0
        else:
            report, status = _explain_script(source, own[split + 1 :], options)
        report.show()
        for kind, path in outputs.items():
            getattr(report, f"save_{kind}")(path)
    except (OSError, ValueError) as error:
        print(f"sot-psdb: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sot-psdb", description="Shows what SOT did.")
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser(
        "explain",
        prog="sot-psdb explain",
        usage="%(prog)s SCRIPT [options] [-- script arguments]",
        help="run a script, and report its graphs, breaks, fallbacks and recompiles",
    )
    explain.add_argument("file", metavar="SCRIPT", type=Path, help="a Python file, unchanged")
    scope = explain.add_mutually_exclusive_group()
    for name, meaning in (
        ("all", "also translate its training steps, Layers, optimizers and predictors"),
        ("as-is", "translate only what the script asks for"),
    ):
        scope.add_argument(
            f"--{name}", dest="scope", action="store_const", const=name, help=meaning
        )
    explain.add_argument("--freeze", action="store_true", help="as for python -m sot_core")
    for name in ("weights", "precision"):
        explain.add_argument(f"--{name}", help="as for python -m sot_core")
    show = commands.add_parser("show", help="print a saved report, or convert it")
    show.add_argument("file", metavar="REPORT", type=Path, help="a report, as JSON or HTML")
    for command in (explain, show):
        command.add_argument("--html", metavar="FILE", type=Path, help="save the report as a page")
        command.add_argument("--json", metavar="FILE", type=Path, help="save the report as JSON")
    return parser


def _problem_with(output: Path, source: Path) -> str | None:
    """Found before the script runs, which may take hours."""
    if output.is_dir():
        return "it is a folder"
    if output.exists() and output.samefile(source):
        return "it is the input"
    folder = next(each for each in output.parents if each.exists())
    if not folder.is_dir():
        return f"{folder} is not a folder"
    return None if os.access(folder, os.W_OK | os.X_OK) else f"{folder} is read-only"


def _explain_script(
    script: Path, arguments: Sequence[str], options: argparse.Namespace
) -> tuple[Report, int]:
    """The report, also of a script that fails, and the script's exit status."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    scope = options.scope
    chosen = {name: getattr(options, name) for name in ("freeze", "weights", "precision")}
    if any(chosen.values()) and not scope:
        raise ValueError("--freeze, --weights and --precision need --all or --as-is")
    # Without `wait`, the time that measuring takes would count against translating.
    sot_core.install(everything=scope == "all", wait=True, **chosen)
    if not scope:
        paddle.inference.create_predictor = functools.partial(sot_core.create_predictor, wait=True)
    recording = Recording(script.name)
    run = _run if scope else sot_core.translate_afresh(_run_hooked, provisional=True)
    with recording.listening():
        status = run(str(script))
        sot_core.wait_until_compiled()
    report = recording.report()
    report.fallbacks = [each for each in report.fallbacks if each.filename != __file__]
    report.sources.pop(__file__, None)
    return report, status


def _run_hooked(script: str) -> int:
    # After a fallback, every function that is called with tensors or Layers is translated, until
    # the script asks for a translation itself.
    fallback()
    return _run(script)


def _run(script: str) -> int:
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
