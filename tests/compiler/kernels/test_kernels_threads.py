import ctypes
import mmap
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest

from sot_compiler import toolchain
from sot_compiler.kernels.routines import THREADS
from sot_compiler.toolchain import cores, loader
from sot_compiler.toolchain.compiler import find_compiler

pytestmark = pytest.mark.once

SOURCE = """
#include <sched.h>
#include <time.h>

static void count(void *counts, int64_t begin, int64_t end) {
    for (; begin < end; begin++) __atomic_fetch_add((int *)counts + begin, 1, __ATOMIC_RELAXED);
}

SOT_EXPORT void count_each(int *counts, int size) {
    sot_parallel(size, SOT_PARALLEL_CYCLES, count, counts);
}

static void wait_for_all(void *missing, int64_t begin, int64_t end) {
    int *counts = missing;
    __atomic_fetch_sub(counts, 1, __ATOMIC_SEQ_CST);
    for (time_t start = time(0); __atomic_load_n(counts, __ATOMIC_SEQ_CST); sched_yield())
        if (time(0) > start + 60) return count(counts, 1, 2);
}

/* Whether so many threads run at the same time. */
SOT_EXPORT int meet(int threads) {
    int missing_and_late[2] = {threads, 0};
    sot_parallel(threads, SOT_PARALLEL_CYCLES, wait_for_all, missing_and_late);
    return sot_threads() == threads && !missing_and_late[1];
}

SOT_EXPORT void set_threads(int count) { sot_runtime->set_threads(count); }
SOT_EXPORT int threads(void) { return sot_threads(); }

static void fill_scratch(void *missing_and_bytes, int64_t begin, int64_t end) {
    const int bytes = ((int *)missing_and_bytes)[2];
    __builtin_memset(sot_runtime->scratch(SOT_IMAGE, bytes), 1, bytes);
    wait_for_all(missing_and_bytes, begin, end);
}

/* One run, in which each thread uses so much scratch memory. */
SOT_EXPORT void use_scratch(int bytes) {
    int missing_and_bytes[3] = {sot_threads(), 0, bytes};
    sot_parallel(sot_threads(), SOT_PARALLEL_CYCLES, fill_scratch, missing_and_bytes);
    sot_runtime->trim();
}
"""


@pytest.fixture
def pool():
    if cores.core_count() < min(3, len(os.sched_getaffinity(0))):
        pytest.skip("the cgroup's quota allows fewer than three threads")
    yield toolchain.submit(SOURCE).result()
    paddle.base.core.set_num_threads(1)


def test_the_pool_follows_paddles_thread_count(pool):
    for threads in (3, 1, 2):
        paddle.base.core.set_num_threads(threads)
        assert pool.meet(threads)


def test_a_forked_child_starts_workers_of_its_own(pool):
    paddle.base.core.set_num_threads(2)
    assert pool.meet(2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        if not (child := os.fork()):
            paddle.base.core.set_num_threads(2)  # OpenMP forgets it in a child.
            os._exit(not pool.meet(2))
    assert os.waitpid(child, 0)[1] == 0


def test_each_index_runs_once_when_several_threads_call(pool):
    def counts_of(size):
        paddle.base.core.set_num_threads(3)
        counts = np.zeros(size, "int32")
        for _ in range(50):
            pool.count_each(ctypes.c_void_p(counts.ctypes.data), size)
        return set(counts.tolist())

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(counts_of, [1, 2, 7, 13, 1000, 65_537])) == [{50}] * 6


def test_the_scratch_memory_of_a_huge_call_is_given_back(pool):
    def resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

    paddle.base.core.set_num_threads(2)
    for _ in range(6):
        pool.use_scratch(64 << 20)
    while_needed = resident_megabytes()
    for _ in range(6):
        pool.use_scratch(1000)
    if "asan" not in os.environ.get("LD_PRELOAD", ""):  # It holds on to what is freed.
        assert while_needed - resident_megabytes() > 100


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"KMP_AFFINITY": "compact"}])
def test_workers_and_compilers_do_not_inherit_openmps_pin(run_script, setting):
    script = f"""
        import os, paddle
        from sot_compiler import toolchain
        from sot_compiler.toolchain import cores, processes

        paddle.base.core.set_num_threads(2)
        paddle.ones([300, 300]) @ paddle.ones([300, 300])
        pool = toolchain.submit({SOURCE!r}).result()
        toolchain.wait_all()
        others = set(os.listdir("/proc/self/task"))
        pool.set_threads(3)
        assert pool.meet(3)
        for worker in set(os.listdir("/proc/self/task")) - others:
            print(len(os.sched_getaffinity(int(worker))))
        count = "import os; open('n', 'w').write(str(len(os.sched_getaffinity(0))))"
        print(int(processes.run([os.sys.executable, "-c", count], {{}}, "n", 60)))
        pool.set_threads(0)
        assert pool.threads() == cores.core_count()
    """
    done = run_script(script, **setting)
    assert done.stdout.split() == [str(len(os.sched_getaffinity(0)))] * 3, done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("membership", "files", "want"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_a_cgroups_quota_limits_the_threads(tmp_path, membership, files, want):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    flags = (*THREADS.flags, f'-DSOT_ROOT="{tmp_path}"')
    source = f"{THREADS.source}\nSOT_EXPORT int count(void) {{ return thread_count(); }}"
    threads = loader.load(find_compiler("").compile(source, flags))
    ctypes.c_int.in_dll(threads, "sot_fixed_thread_count").value = 100
    assert threads.count() == (want or 100)
