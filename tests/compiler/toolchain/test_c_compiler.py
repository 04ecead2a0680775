import os
import shlex
import shutil
import signal
import types
from pathlib import Path
from unittest import mock

import paddle
import pytest
from build_harness import REAL_COMPILER, SOURCE, Workshop, eventually, finish

from sot_compiler.toolchain import BuildError, compiler
from sot_core import symbolic_translate

pytestmark = pytest.mark.once


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


def hang(shop):
    """Shell code that never ends, in a grandchild whose id it leaves in the file ``pid``."""
    folder = shlex.quote(str(shop.folder))
    return f"sleep 600 & echo $! > {folder}/new; mv {folder}/new {folder}/pid; wait"


def has_ended(shop):
    pid = int((shop.folder / "pid").read_text())
    try:
        os.kill(pid, 0)
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()  # Nobody has reaped it yet.
    except ProcessLookupError:
        return True
    except FileNotFoundError:
        return False


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler -O3", "CC names 'no-such-compiler', which was not found"),
        ("cc 'unclosed", "is not a command"),
        ("false", "ended with status 1"),
        ("true", "could not build"),
        (f"{REAL_COMPILER} -ffast-math", "fast math"),
        (f"{REAL_COMPILER} --no-such-flag", "no-such-flag"),
    ],
)
def test_a_bad_cc_is_named(shop, command, message):
    shop.command = command
    with pytest.raises(BuildError, match=message):
        shop.answer()


def test_a_machine_without_a_compiler_is_told_to_install_one(shop, monkeypatch):
    shop.command = ""
    monkeypatch.setenv("PATH", str(shop.temporary))
    with pytest.raises(BuildError, match=r"no C compiler was found\. Install gcc or clang"):
        shop.answer()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("echo out of luck >&2; exit 3", "status 3: out of luck"),
        ("kill -KILL $$", "status 137"),
        ("echo garbage > unit.so; exit", "could not be loaded"),
    ],
)
def test_a_failed_build_is_reported_and_not_kept(shop, fault, message):
    shop.compile_with(fault)
    with pytest.raises(BuildError, match=message):
        shop.submit().result()
    shop.compile_with()
    assert shop.submit().result().answer() == 42


@pytest.mark.parametrize(("when", "limit"), [("before", "COMPILE"), ("always", "PROBE")])
def test_a_hanging_compiler_is_stopped(shop, monkeypatch, when, limit):
    monkeypatch.setattr(compiler, f"{limit}_SECONDS", 1.0)
    shop.compile_with(**{when: hang(shop)})
    with pytest.raises(BuildError, match="did not finish in 1 seconds"):
        shop.answer()
    assert not (shop.folder / "pid").exists() or eventually(lambda: has_ended(shop))


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_working_compiler_a_user_gets_eagers_results_and_one_warning(command):
    def first(x):
        return (x * 2).sin() + 1

    def second(x):
        return (x + 3).cos() * 2

    x = paddle.rand([5])
    with mock.patch.dict(os.environ, CC=command), pytest.warns(Warning, match=command) as caught:
        for function in (first, second, first):
            function = types.FunctionType(function.__code__.replace(), globals())
            assert symbolic_translate(function, wait=True)(x).equal_all(function(x))
    assert len(caught) == 1


def test_cc_may_have_a_launcher_arguments_and_spaces(shop):
    shop.command = f"env {shlex.quote(shop.command)} -O0 '-DANSWER=40 + 3'"
    assert shop.answer(SOURCE.replace("42", "ANSWER")) == 43


@pytest.mark.parametrize(
    ("macros", "name"),
    [("-U__clang__ -D__GNUC__=8", "gcc 8"), ("-D__clang__ -D__clang_major__=9", "clang 9")],
)
def test_an_old_compiler_is_refused_in_one_line(shop, macros, name):
    shop.compile_with(always=f'set -- -w {macros} "$@"')
    with pytest.raises(BuildError, match=rf"^{name} is too old\. Set CC to gcc 9 or clang 10.*$"):
        shop.answer()


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_serves(shop):
    shop.command = "clang"
    assert shop.answer(SOURCE.replace("42", "__clang__")) == 1


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(5)", 5),
        ("os._exit(5)", 5),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(600)", -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    ],
)
def test_exit_during_a_compilation_leaves_no_process_and_no_file(shop, ending, status):
    shop.compile_with(hang(shop))
    program = f"""
        toolchain.submit("").result()
        toolchain.submit(SOURCE)
        wait_for("pid")
        {ending}
    """
    assert finish(shop.start(program)) == (status, "", "")
    assert eventually(lambda: has_ended(shop) and not list(shop.temporary.iterdir()))


def test_ctrl_c_interrupts_the_wait_and_stops_the_compiler(shop):
    shop.compile_with(hang(shop))
    process = shop.start("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        toolchain.submit(SOURCE)
        toolchain.wait_all()
    """)
    assert eventually((shop.folder / "pid").exists)
    process.send_signal(signal.SIGINT)
    assert finish(process)[2].endswith("KeyboardInterrupt\n")
    assert eventually(lambda: has_ended(shop))


@pytest.mark.parametrize("in_child", ["print(job.result().answer())", "print(42)"])
def test_parent_and_child_both_go_on_after_a_fork_during_a_compilation(shop, in_child):
    folder = shlex.quote(str(shop.folder))
    shop.compile_with(f"touch {folder}/busy; until [ -e {folder}/forked ]; do sleep 0.01; done")
    program = f"""
        job = toolchain.submit(SOURCE)
        wait_for("busy")
        if not (child := os.fork()):
            open("forked", "w").close()
            {in_child}
            sys.exit()
        print(os.waitpid(child, 0)[1], job.result().answer())
    """
    assert finish(shop.start(program))[:2] == (0, "42\n0 42")
