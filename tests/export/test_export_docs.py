import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.once
@pytest.mark.parametrize("page", ["docs/export.md", "packages/sot-export/README.md"])
def test_the_examples_run_and_write_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("\n".join(blocks(page, "python")))
    written = runpy.run_path("net.py")["path"].read_text()
    for excerpt in blocks(page, "text"):
        assert excerpt in written
    assert list(Path("deploy").glob("*.pdiparams"))
