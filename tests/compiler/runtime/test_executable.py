"""An executable is saved and loaded, computes its own sizes, and changes its state in place."""

import math
import subprocess
import sys

import numpy as np
import pytest

from sot_compiler import ir
from sot_compiler.arrays import ArrayRunner, Declined
from sot_compiler.compiler import Request, compile_function
from sot_compiler.ir.symbols import Symbol, apply, evaluate, recording
from sot_compiler.runtime.executable import Executable
from sot_compiler.schedule import memory
from sot_compiler.schedule.procedures import schedule

pytestmark = pytest.mark.once


def runner(function, *symbols, **request):
    return ArrayRunner(compile_function(Request(function, symbols, **request)))


def test_a_saved_executable_runs_where_paddle_cannot_be_imported(tmp_path):
    rows = Symbol("rows", 4, 2)
    x, weight = ir.placeholder([rows, 3], "float32"), ir.placeholder([3, 2], "float32")
    with recording():
        function = ir.Function((x, weight), (ir.elementwise("tanh", x @ weight) / rows,))
    (tmp_path / "saved").write_bytes(compile_function(Request(function, [rows])).to_bytes())
    source = """
import pathlib, sys, numpy as np
sys.modules.update(paddle=None, sot_core=None)
from sot_compiler.arrays import ArrayRunner
from sot_compiler.runtime.executable import Executable
x, weight = np.linspace(0, 1, 21, dtype="f").reshape(7, 3), np.ones([3, 2], "f")
(found,) = ArrayRunner(Executable.from_bytes(pathlib.Path("saved").read_bytes()))(x, weight, rows=7)
np.testing.assert_allclose(found, np.tanh(x @ weight) / 7, rtol=1e-5)
"""
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)


def test_another_format_is_refused():
    x = ir.placeholder([3], "float32")
    saved = compile_function(Request(ir.Function((x,), (-x,)))).to_bytes()
    with pytest.raises(ValueError, match="format 99"):
        Executable.from_bytes(saved.replace(b'"format": 2', b'"format": 99'))


def test_the_executor_computes_numbers_as_python_does():
    n, r = Symbol("n", 5), Symbol("r", 0.5)
    with recording():
        numbers = [
            *((n - 9) // 4, (n - 9) % 4, 7 // n, 7 % n, apply("max", n, 3), n * n - 2 * n),
            *(n / 2, -r, r * n + 1, apply("abs", r) ** 0.5, apply("math.ceil", n * 1.3)),
            *(apply("int", r * n), n < 3, r >= 0.25, n != 4, apply("math.cos", r)),
        ]
    outputs = tuple(ir.constant(number, "float64") for number in numbers)
    executable = compile_function(Request(ir.Function((), outputs), [n, r]))
    assert [each.text for each in executable.parameters] == ["n", "r", "abs(r)", "math.cos(r)"]
    run = ArrayRunner(executable)
    for values in ({"n": 5, "r": 0.5}, {"n": -3, "r": -2.5}, {"n": 4, "r": 0.25}):
        assert run(**values) == [evaluate(number, values) for number in numbers]
    for values in ({"n": 0, "r": 1.0}, {"n": 2**40, "r": 1.0}):
        with pytest.raises(Declined):
            run(**values)
    assert math.isfinite(sum(run(n=2**20, r=1.0)))


def test_bfloat16_is_stored_narrow_and_rounded_to_even():
    x = ir.placeholder([20], "float32")
    narrow = ir.cast(x, "bfloat16")
    given = np.array([1 + 2**-8, 1 + 3 * 2**-8, np.nan, np.inf, *range(16)], "float32")
    stored, doubled = runner(ir.Function((x,), (narrow, ir.cast(narrow + narrow, "float32"))))(
        given
    )
    assert stored.dtype == np.uint16
    np.testing.assert_array_equal(doubled, [2, 2 + 2**-5, np.nan, np.inf, *range(0, 32, 2)])


class TestUpdates:
    @staticmethod
    def state(count):
        nodes = [ir.placeholder([50, 50], "float32") for _ in range(count)]
        return nodes, [np.random.default_rng(n).random([50, 50], "float32") for n in range(count)]

    def test_an_optimizers_step_is_one_loop_with_no_scratch_memory(self):
        (weight, speed, grad), (w, s, g) = self.state(3)
        faster = speed * 0.9 + grad
        updates = (weight, weight - faster), (speed, faster), (grad, ir.zeros_like(grad))
        function = ir.Function((weight, speed, grad), (), updates)
        calls = schedule(function)[0].commands
        assert len(calls) == 1 and not memory.shared(calls)
        wanted = w - (s * np.float32(0.9) + g), s * np.float32(0.9) + g, 0 * g
        runner(function)(w, s, g)
        np.testing.assert_array_equal([w, s, g], wanted)

    @pytest.mark.parametrize(
        "change",
        [
            lambda a, b, swap: (b, a),
            lambda a, b, swap: (swap(a) + b, a * b),
            lambda a, b, swap: (a + b, a @ b),
            lambda a, b, swap: ((a + 1) @ b, a + 1),
            lambda a, b, swap: (a * 0 + 1, swap(a) - swap(b)),
        ],
    )
    def test_every_update_reads_the_old_contents(self, change):
        nodes, arrays = self.state(2)
        wanted = [np.array(each) for each in change(*arrays, np.transpose)]
        updates = tuple(zip(nodes, change(*nodes, ir.swap_last)))
        runner(ir.Function(tuple(nodes), (), updates))(*arrays)
        np.testing.assert_allclose(arrays, wanted, rtol=1e-5)

    def test_a_failed_check_changes_nothing(self):
        (x,), (array,) = self.state(1)
        index, before = ir.placeholder([1], "int64"), array.copy()
        function = ir.Function((x, index), (ir.gather((x + 1) @ x, [index]),), ((x, x + 1),))
        with pytest.raises(Declined):
            runner(function)(array, np.array([50]))
        np.testing.assert_array_equal(array, before)
