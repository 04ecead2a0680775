import dataclasses
import functools
import os
import pty
import subprocess
import sys
import textwrap

import paddle
import pytest
from pexpect.fdpexpect import fdspawn

import sot_psdb as psdb
from sot_core import FallbackError, InnerError, stats, strict_mode_guard, symbolic_translate

translate = functools.partial(symbolic_translate, backend="replay")
CHECKS = [(psdb.check_no_breakgraph, psdb.breakgraph), (psdb.check_no_fallback, psdb.fallback)]


def square_plus_one(x):
    return x * x + 1


def gives_up(x, recursive):
    psdb.fallback(recursive=recursive)
    return square_plus_one(x)


@pytest.mark.parametrize(
    ("true", "false"),
    [(True, False), (3, 0), ([1], []), (object(), None), (paddle.ones([1]), paddle.zeros([1]))],
    ids=lambda each: type(each).__name__,
)
def test_assert_true_is_checked_again_for_each_value(true, false):
    def check(flag):
        psdb.assert_true(flag)

    translate(check, full_graph=True)(true)
    with pytest.raises(InnerError, match=f"line {check.__code__.co_firstlineno + 1}, in check"):
        translate(check, full_graph=True)(false)
    translate(check, full_graph=True)(true)


def test_assert_true_leaves_a_size_symbolic():
    function = translate(lambda x: psdb.assert_true(x.shape[0] < 5), dynamic=True)
    for size in (2, 3, 4):
        function(paddle.ones([size]))
    assert stats().translations == 1
    with pytest.raises(InnerError):
        function(paddle.ones([5]))


def test_breakgraph_splits_the_function():
    def pauses(x):
        y = x * 2
        psdb.breakgraph()
        return y * 3

    assert translate(pauses)(paddle.ones([1])).item() == 6
    assert (stats().translations, stats().graphs, stats().breaks) == (2, 2, 1)


@pytest.mark.parametrize(("recursive", "translations"), [(False, 2), (True, 1)])
def test_fallback_spares_callees_unless_recursive(recursive, translations):
    assert translate(gives_up)(paddle.full([1], 3.0), recursive).item() == 10
    assert (stats().translations, stats().fallbacks) == (translations, 1)


def test_strict_mode_forbids_a_fallback():
    with strict_mode_guard(True), pytest.raises(FallbackError):
        translate(gives_up)(paddle.ones([1]), False)


@pytest.mark.parametrize(("check", "offence"), CHECKS)
def test_a_check_holds_wherever_the_offence_is(check, offence):
    def offends(x):
        offence()
        return x + 1

    class Offender(paddle.nn.Layer):
        def forward(self, x):
            return offends(x * 2)

    x, checked = paddle.ones([1]), check(offends)
    # The unchecked function is in the cache by now, and stays allowed.
    assert translate(offends)(x).item() == 2
    for function in (
        checked,
        lambda x: checked(x) * 2,
        check(lambda x: offends(x)),
        check(Offender()),
    ):
        for _ in range(2):
            with pytest.raises(InnerError, match=check.__name__):
                translate(function)(x)
    with pytest.raises(InnerError, match="Offender"):
        check(translate(Offender()))(x)
    assert translate(offends)(x).item() == 2


@pytest.mark.parametrize(("check", "offence"), CHECKS)
def test_a_check_ends_with_its_function(check, offence):
    @check
    def checked(x, y=1, *, z=2):
        return x + y + z

    def caller(x):
        y = checked(x)
        offence()
        return checked(y)

    assert translate(caller)(paddle.zeros([1])).item() == 6
    assert checked.__name__ == "checked"


def test_each_check_allows_what_the_other_forbids():
    x = paddle.ones([1])
    for function in (
        psdb.check_no_fallback(lambda x: psdb.breakgraph() or x + 1),
        psdb.check_no_breakgraph(lambda x: psdb.fallback() or x + 1),
    ):
        assert translate(function)(x).item() == 2
        assert translate(lambda x, callee: callee(x))(x, function).item() == 2


def test_a_check_still_holds_after_a_fallback():
    def pauses(x):
        psdb.breakgraph()
        return x

    @psdb.check_no_breakgraph
    def checked(x):
        psdb.fallback()
        return pauses(x)

    with pytest.raises(InnerError, match="checked"):
        translate(checked)(paddle.ones([1]))


def test_in_sot_is_true_in_translated_code_only():
    def function():
        before = psdb.in_sot()
        psdb.fallback()
        return before, psdb.in_sot()

    assert (function(), translate(function)()) == ((False, False), (True, False))


def test_outside_translation_all_are_harmless(capsys):
    @psdb.check_no_breakgraph
    @psdb.check_no_fallback
    def function():
        psdb.assert_true(False)
        psdb.breakgraph()
        psdb.fallback(recursive=True)
        psdb.print("a", 1, sep="-")
        return 5

    assert (function(), capsys.readouterr().out) == (5, "a-1\n")


@dataclasses.dataclass
class Label:
    text: str

    def __str__(self):
        return f"<{self.text}>"


def test_print_shows_what_eager_shows_without_a_break(capsys):
    def function(x, step):
        y = x * 2
        psdb.print("step", step, y, [x, {"rows": x.shape[0]}], sep=" | ")
        y.add_(x)
        psdb.print(Label("sum"), y, file=sys.stderr, end="!")
        return y

    printed = []
    for run in (function, translate(function, full_graph=True)):
        for step in range(4):
            run(paddle.full([2], 21.0 + step), step)
        printed.append(capsys.readouterr())
    assert printed[0] == printed[1]
    assert stats().translations == 2


def test_breakpoint_opens_pdb_on_the_users_variables(tmp_path):
    script = tmp_path / "script.py"
    source = """
        import paddle, sot_core, sot_psdb as psdb

        def inner(x, factor):
            doubled = x * factor
            never_read = [1, x + 1]
            psdb.breakpoint()
            return doubled + factor

        outer = sot_core.symbolic_translate(lambda x: inner(x + 1, 2) * 10, backend="replay")
        print("result", outer(paddle.full([1], 20.0)).item(), sot_core.stats().graphs)
    """
    script.write_text(textwrap.dedent(source))
    # Not pexpect.spawn, whose fork can deadlock in a process that has threads.
    ours, theirs = pty.openpty()
    process = subprocess.Popen([sys.executable, script], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    terminal = fdspawn(ours, encoding="utf-8", timeout=300)
    try:
        terminal.expect(r"script.py\([78]\)inner\(\)")
        for command, answer in [
            ("p doubled.item(), factor, never_read[1].item()", "(42.0, 2, 22.0)"),
            ("p sorted(locals())", "['doubled', 'factor', 'never_read', 'x']"),
            ("list", "return doubled + factor"),
            ("continue", "result 440.0 2"),
        ]:
            terminal.expect_exact("(Pdb) ")
            terminal.sendline(command)
            terminal.expect_exact(answer)
    finally:
        process.kill()
        process.wait()
        terminal.close()
