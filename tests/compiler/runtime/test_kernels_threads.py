import ctypes
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from sot_compiler import toolchain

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
"""


@pytest.fixture
def pool():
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
