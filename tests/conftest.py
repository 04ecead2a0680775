import os
import subprocess
import sys
import textwrap

import pytest

os.environ["SOT_VERIFY_IR"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless SOT_CACHE_DIR asks for one."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("SOT_CACHE_DIR"):
            patch.setenv("SOT_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        yield


@pytest.fixture
def run_script(tmp_path):
    """Runs source text as a program of its own, and returns the finished process."""

    def run(source, *launcher, input=None, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, *launcher, str(script)],
            env={**os.environ, **environment},
            cwd=tmp_path,
            input=input,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture
def fresh_translator():
    """Empty caches and counters, and every graph compiled however small."""
    import sot_core

    sot_core.reset()
    with sot_core.min_graph_size_guard(0):
        yield
