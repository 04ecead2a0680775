"""A cold start compiles in a worker, and a warm one runs compiled code in its first call."""

import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import paddle
import pytest

import sot_core
from sot_compiler import builds
from sot_compiler.toolchain import BuildError, builder, targets, wait_all
from sot_core import events
from sot_core.backends.native import graphs, pacing
from sot_core.runtime.persistence import keys, translations

pytestmark = pytest.mark.once

SERVICE = """
    import paddle, sot_core
    from sot_core.backends.native import checking
    paddle.seed(SEED)
    model, x = paddle.nn.Sequential(paddle.nn.Linear(9, 9), paddle.nn.GELU()), paddle.randn([2, 9])
    checks, observe = [], checking.Comparison._observe
    checking.Comparison._observe = lambda *args: checks.append(0) or observe(*args)
    with paddle.no_grad():
        found = sot_core.symbolic_translate(lambda x: model(x) * FACTOR, wait=WAIT)(x)
        assert paddle.allclose(found, model(x) * FACTOR, atol=1e-5)
    print(sot_core.stats().native_ops, bool(checks))
"""


@pytest.fixture
def cold(monkeypatch, tmp_path, fresh_translator):
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path / "cache"))


def call_until_compiled(function, *args):
    for _ in range(100):
        function(*args)
        wait_all()
        if sot_core.stats().native_ops or sot_core.stats().demotions:
            break


def test_a_cache_built_for_an_older_level_serves_with_no_compiler(run_script, tmp_path):
    def serve(wait=False, factor=3, seed=0, **environment):
        source = SERVICE.replace("WAIT", str(wait)).replace("FACTOR", str(factor))
        cache = str(tmp_path / "cache")
        done = run_script(source.replace("SEED", str(seed)), SOT_CACHE_DIR=cache, **environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert serve(wait=True, SOT_TARGET=targets.supported()[-1].name) == ["3", "True"]
    assert not any(
        each.read_bytes()[32:34] == b"\x80\x04" for each in (tmp_path / "cache").iterdir()
    )
    assert serve(seed=1, PATH=str(tmp_path)) == ["3", "False"]
    assert serve(factor=4, PATH=str(tmp_path)) == ["0", "False"]


def test_the_passes_run_in_the_worker_and_lowering_is_spread_over_calls(cold, monkeypatch):
    def function(x):
        for _ in range(10):
            x = x.sin() * 2
        return x

    monkeypatch.setattr(builds, "compile_function", None)
    monkeypatch.setattr(pacing, "_LEAST_SECONDS", 1e-4)
    monkeypatch.setattr(pacing, "_SHARE", 1e-9)
    started, build = [], builds.build
    monkeypatch.setattr(builds, "build", lambda *a, **k: started.append(0) or build(*a, **k))
    fast, x = sot_core.symbolic_translate(function), paddle.rand([4])
    fast(x), fast(x)
    assert not started
    call_until_compiled(fast, x)
    assert (sot_core.stats().native_ops, sot_core.stats().demotions) == (20, 0)
    assert paddle.allclose(fast(x), function(x), atol=1e-3)


def test_a_failing_worker_is_one_warning(cold, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    x = paddle.rand([4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (lambda x: x.exp() + 1, lambda x: x.cos() + 1):
            sot_core.reset()
            call_until_compiled(fast := sot_core.symbolic_translate(function), x)
            assert paddle.equal_all(fast(x), function(x))
    assert ["worker" in str(each.message) for each in caught] == [True]


def test_a_graph_is_built_again_after_a_passing_fault(cold, monkeypatch):
    def refuse(*arguments):
        raise BuildError(f"the disk is full in {os.environ['SOT_CACHE_DIR']}")

    monkeypatch.setattr(graphs, "_SECONDS_TO_RETRY", 1e-9)
    fast, x = sot_core.symbolic_translate(lambda x: x.tan() + 1, wait=True), paddle.rand([4])
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="disk is full"):
        patch.setattr(builder, "find_compiler", refuse)
        fast(x)
    fast(x)
    sot_core.wait_until_compiled()
    assert sot_core.stats().native_ops == 2


def test_a_killed_process_leaves_no_worker(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "slow").write_text(f'#!/bin/sh\necho $$ > "{tmp_path}/pid"\nexec sleep 300\n')
    (tmp_path / "slow").chmod(0o700)
    source = f"""
import sys
from sot_compiler import worker
sys.executable = {str(tmp_path / "slow")!r}
worker.compile_elsewhere(b"")
"""
    environment = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen([sys.executable, "-c", source], env=environment) as process:
        deadline = time.monotonic() + 60
        while not (tmp_path / "pid").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        process.kill()
    command = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")

    def is_gone():
        return not (command.exists() and command.read_bytes()) and not any(
            (tmp_path / "tmp").iterdir()
        )

    while not is_gone() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert is_gone()


@pytest.mark.parametrize("trains", [False, True])
def test_after_a_long_trace_only_training_is_lowered_at_once(trains, cold, monkeypatch):
    monkeypatch.setattr(pacing, "_rested_at", 0.0)
    started, build = [], builds.build
    monkeypatch.setattr(builds, "build", lambda *a, **k: started.append(0) or build(*a, **k))
    monkeypatch.setattr(pacing, "_LEAST_SECONDS", 1e3)
    fast, x = sot_core.symbolic_translate(lambda x: x.sinh() + 1), paddle.rand([4])
    x.stop_gradient = not trains
    pacing.note_trace(1e3)
    fast(x), fast(x), fast(x)
    assert bool(started) == trains
    sot_core.wait_until_compiled()
    assert sot_core.stats().native_ops == 2


def long_chain(x):
    for _ in range(40):
        x = x.cosh() * 0.25
    return x


def test_calls_that_wait_for_the_compiler_lower_other_graphs_with_free_sizes(cold, monkeypatch):
    monkeypatch.setattr(pacing, "_LEAST_SECONDS", 1e3)
    monkeypatch.setattr(pacing, "is_resting", lambda: False)
    with sot_core.listen(lambda e: isinstance(e, events.Compiled) and names.append(e.graph.name)):
        names, x = [], paddle.rand([4])
        free = sot_core.symbolic_translate(long_chain, dynamic=True)
        free(x), sot_core.symbolic_translate(lambda x: x.atan() - 1)(x)
        call_until_compiled(sot_core.symbolic_translate(lambda x: x.asinh() - 1), x)
        assert paddle.allclose(free(x), long_chain(x))
    assert names == ["<lambda>", "long_chain"]


def test_code_is_used_before_its_translation_has_been_kept(cold, monkeypatch):
    monkeypatch.setattr(keys, "_is_on", True)
    monkeypatch.setattr(pacing, "is_resting", lambda: False)
    steps = []

    def keep(*arguments):
        for _ in range(200):
            yield steps.append(time.sleep(0.001))

    monkeypatch.setattr(translations.TranslationStore, "keep", keep)
    fast, x = sot_core.symbolic_translate(long_chain), paddle.rand([4])
    call_until_compiled(fast, x)
    assert sot_core.stats().native_ops == 80 and len(steps) < 200
    monkeypatch.setattr(pacing, "_SPARE_SHARE", 1e6)
    for _ in range(200):
        assert paddle.allclose(fast(x), long_chain(x))
    assert len(steps) == 200
