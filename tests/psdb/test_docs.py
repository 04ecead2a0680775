import re
from pathlib import Path

import paddle
import pytest

import sot_psdb as psdb

DOCS = Path(__file__).parents[2] / "docs"
README = DOCS.parent / "packages" / "sot-psdb" / "README.md"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run(source, folder):
    (script := folder / "train.py").write_text(source)
    namespace = {"__name__": "example"}
    exec(compile(source, script, "exec"), namespace)
    return namespace


def patched(source, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(each[1:] for each in lines if each[0] != sign) for sign in "+-")
    assert source.count(old) == 1
    return source.replace(old, new)


@pytest.mark.once
def test_the_walk_through_removes_the_breaks_that_it_shows(tmp_path):
    page = DOCS / "debugging.md"
    slow = fast = blocks(page, "python")[0]
    for diff in blocks(page, "diff"):
        fast = patched(fast, diff)
    histories = []
    for source, shown in zip((slow, fast), blocks(page, "text")):
        paddle.seed(0)
        namespace = run(source, tmp_path)
        histories.append(list(namespace["history"]))
        report = str(psdb.explain(namespace["model"])(paddle.randn([32, 64])))
        for line in shown.splitlines():
            # The script makes 20 calls, and this test one.
            if not re.search(r"\d+ runs?|SOT report|called from|^\.\.\.", line):
                assert line in report
    assert histories[0] == pytest.approx(histories[1], rel=1e-3)


@pytest.mark.once
@pytest.mark.parametrize(
    ("page", "first"), [(DOCS / "debugging.md", 1), (DOCS / "extending.md", 0), (README, 0)]
)
def test_the_examples_run(page, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "python")[first:]
    assert examples
    run("\n".join(examples), tmp_path)
