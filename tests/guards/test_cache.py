import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from sot_guards import Cache, Check, argument, equals, has_type, is_object

MODE, OPTIONS = argument(0, "mode"), argument(1, "options")


def filled(*modes, limit=64):
    cache = Cache(limit)
    for mode in modes:
        cache.add(Check([equals(MODE, mode)], [OPTIONS]), mode.upper())
    return cache


def test_a_hit_gives_the_value_and_the_outputs():
    cache = filled("mean", "sum")
    assert cache.lookup(["mean", 3]) == ("MEAN", (3,))
    assert cache.lookup(["max", 3]) is None


def test_the_entry_that_hit_last_is_tried_first():
    cache = filled("a", "b", "c")
    cache.lookup(["a", None])
    assert [entry.value for entry in cache.entries] == ["A", "C", "B"]


def test_a_miss_is_explained_in_the_users_names():
    [miss] = filled("mean").explain(["sum", None])
    assert str(miss) == "mode == 'mean' (found 'sum')"


def test_a_guard_that_raises_is_a_miss_with_its_error():
    cache = Cache()
    cache.add(Check([has_type(OPTIONS, dict), equals(OPTIONS.item("eps"), 1)]), "value")
    assert cache.lookup([None, {}]) is None
    assert "options['eps'] == 1 (raised KeyError" in str(cache.explain([None, {}])[0])


def test_a_full_cache_names_the_guard_that_keeps_failing():
    cache = filled("a", "b", limit=3)
    assert not cache.is_full
    cache.add(Check([equals(OPTIONS, 1)]), "other")
    assert cache.is_full
    assert str(cache.commonest_miss(["z", 2])).startswith("mode == ")


def test_dead_entries_make_room_but_not_for_ever():
    cache, added = Cache(limit=2), 0
    while not cache.is_full:
        cache.add(Check([is_object(MODE, lambda: None)]), added)
        added += 1
    assert 2 < added < 100
    assert len(cache.entries) == 1


def test_a_limit_must_be_positive():
    with pytest.raises(ValueError, match="limit"):
        Cache(0)


def test_threads_lose_no_entry():
    cache = Cache(1000)

    def work(start):
        for mode in range(start, start + 50):
            cache.add(Check([equals(MODE, mode)]), mode)
            cache.lookup([start])

    threads = [threading.Thread(target=work, args=(50 * index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(entry.value for entry in cache.entries) == list(range(200))


def test_the_readmes_example_prints_what_it_says_without_paddle():
    readme = (Path(__file__).parents[2] / "packages" / "sot-guards" / "README.md").read_text()
    example, printed = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", readme, re.S).groups()
    script = example + "import sys; assert 'paddle' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (printed, "")
