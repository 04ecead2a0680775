"""The small programs of tests/suites/cases, each translated against eager."""

import importlib.util
import re
import sys
from pathlib import Path

import paddle
import pytest

pytestmark = pytest.mark.usefixtures("fresh_translator")

SUITES = Path(__file__).parents[1] / "suites"
spec = importlib.util.spec_from_file_location("case_runner", SUITES / "run.py")
runner = importlib.util.module_from_spec(spec)
spec.loader.exec_module(runner)

CASES = [
    pytest.param(file, name, id=f"{file.stem[6:]}.{name[5:]}")
    for file in runner.find_files([SUITES / "cases"])
    for name in re.findall(r"(?m)^def (case_\w+)", file.read_text())
]
# The oldest Paddle on which a case runs eagerly. Any other that does not is a broken case.
NEEDS_PADDLE = {"case_empty_and_zero_dimensional_tensors": (3, 3)}
PADDLE = int(paddle.version.major), int(paddle.version.minor)
BACKENDS = [
    "replay",
    pytest.param("native", marks=pytest.mark.once),
    pytest.param("paddle", marks=pytest.mark.once),
]


def observe(case, translator):
    """What the case saw. Whatever it patched in Paddle is put back."""
    owners = (paddle, paddle.nn.functional, paddle.Tensor)
    saved = [dict(vars(owner)) for owner in owners]
    try:
        return runner.observe(case, translator)
    finally:
        paddle.set_default_dtype("float32")
        for owner, members in zip(owners, saved):
            for name, member in members.items():
                if vars(owner)[name] is not member:
                    setattr(owner, name, member)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("file", "name"), CASES)
def test_case(file, name, backend, monkeypatch):
    monkeypatch.setitem(sys.modules, file.stem, None)
    # Each side gets a module of its own, as cases change their globals.
    want = observe(getattr(runner.load(file), name), "none")
    if want[0][0] == "raised":
        assert NEEDS_PADDLE.get(name, ()) > PADDLE, want[0][1]
        pytest.skip(f"does not run eagerly on this Paddle: {want[0][1]}")
    case = getattr(runner.load(file), name)
    assert runner.verdict(case, observe(case, f"sot:{backend}"), want) == ("ok", "")
