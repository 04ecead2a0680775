"""DataLoader forks its workers whenever an epoch begins, also in the middle of a compilation."""

import shlex
import shutil
import time

import numpy as np
import paddle
import pytest
from interop_harness import assert_captured, assert_close

import sot_core

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

PATIENCE_SECONDS = 120


def standardise(x):
    return (x - x.mean()) / (x.std() + 0.375)


def score(x):
    return paddle.tanh(x * 0.625).sum(axis=1)


class Samples(paddle.io.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        sample = np.random.default_rng(index).normal(size=5).astype("float32")
        return self.transform(paddle.to_tensor(sample)).numpy()


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The C compiler notes that it has started, and then waits for the file ``open``."""
    folder, compiler = shlex.quote(str(tmp_path)), tmp_path / "cc"
    real = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    compiler.write_text(f"""#!/bin/sh
        if [ -s unit.c ] && grep -q . unit.c; then
            case " $* " in *" -E "*) ;; *)
                touch {folder}/started
                until [ -e {folder}/open ]; do sleep 0.05; done
            esac
        fi
        exec {shlex.quote(real)} "$@"
    """)
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", shlex.quote(str(compiler)))
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path / "cache"))
    sot_core.reset()
    with sot_core.min_graph_size_guard(0):
        yield tmp_path
    (tmp_path / "open").touch()


def test_workers_are_forked_while_the_compiler_runs(gate):
    model = sot_core.symbolic_translate(score)
    samples = Samples(sot_core.symbolic_translate(standardise))
    want = [score(each) for each in paddle.io.DataLoader(Samples(standardise), batch_size=4)]

    def run_an_epoch():
        loader = paddle.io.DataLoader(
            samples, batch_size=4, num_workers=2, use_shared_memory=False, timeout=PATIENCE_SECONDS
        )
        got = [model(each) for each in loader]
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_close(*pair)

    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (gate / "started").exists():
        assert time.monotonic() < deadline
        model(paddle.stack([paddle.to_tensor(samples[index]) for index in range(4)]))
        time.sleep(0.05)
    run_an_epoch()
    assert sot_core.stats().native_ops == 0
    (gate / "open").touch()
    sot_core.wait_until_compiled()
    run_an_epoch()
    assert sot_core.stats().native_ops > 0
    assert_captured()
