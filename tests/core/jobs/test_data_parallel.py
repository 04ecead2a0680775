"""Two gloo ranks on loopback, in a network namespace of their own, with one compile cache."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import interop_harness
import numpy as np
import pytest

from sot_compiler.toolchain.cache import DiskCache

pytestmark = pytest.mark.once

# Rank 0 listens on every interface, so there must be none but loopback.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else []), "sh", "-ec"]
LAUNCH = """
    ip link set lo up
    export PADDLE_DISTRI_BACKEND=gloo GLOO_SOCKET_IFNAME=lo PADDLE_TRAINERS_NUM=2
    export PADDLE_TRAINER_ENDPOINTS=127.0.0.1:29611,127.0.0.1:29612
    for rank in 0 1; do
        PADDLE_TRAINER_ID=$rank PADDLE_CURRENT_ENDPOINT=127.0.0.1:$((29611 + rank)) "$@" || kill 0 &
    done
    wait
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    probe = subprocess.run(["env", *ISOLATED, "ip link set lo up"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"no private network namespace: {probe.stderr.strip()}")
    program = [sys.executable, Path(__file__).with_name("data_parallel_rank.py"), folder]
    variables = {"SOT_CACHE_DIR": str(folder / "cache"), "MIN_GRAPH_SIZE": "0"}
    paths = [str(Path(interop_harness.__file__).parent), os.environ.get("PYTHONPATH", "")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with subprocess.Popen(
        [*ISOLATED, LAUNCH, "sh", *program],
        env={**os.environ, **variables},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    assert launcher.returncode == 0, output
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def assert_compiled_and_equal(got, want):
    np.testing.assert_allclose(got["values"], want["values"], rtol=1e-4, atol=1e-5)
    assert got["native_ops"] > 0
    assert (got["fallbacks"], got["demotions"]) == (0, 0)


@pytest.mark.parametrize("case", ["", ", unused"])
@pytest.mark.parametrize("translated", ["inside", "outside"])
def test_gradients_equal_eagers_on_both_ranks(ranks, translated, case):
    for rank in ranks:
        assert_compiled_and_equal(rank[translated + case], rank["eager" + case])
    assert ranks[0][translated + case]["values"] == ranks[1][translated + case]["values"]


def test_collectives_keep_their_order(ranks):
    translated, eager = (
        [rank[f"{name}, collectives"] for rank in ranks] for name in ("rank 0", "eager")
    )
    assert_compiled_and_equal(translated[0], eager[0])
    np.testing.assert_allclose(translated[1]["values"], eager[1]["values"], rtol=1e-4, atol=1e-5)


def test_the_ranks_leave_one_cache_of_whole_entries(ranks, folder):
    entries = list((folder / "cache").iterdir())
    assert {entry.suffix for entry in entries} == {".sot"}
    assert None not in [DiskCache(str(folder / "cache")).read(entry.stem) for entry in entries]
