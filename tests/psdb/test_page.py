import html
import json
import os
import re
import runpy
import shutil
import subprocess

import paddle
import pytest

import sot_psdb as psdb

MARKUP = "</script></title><img src=x onerror='document.title=1'><!--$css"
MODEL = f"""\
import paddle, sot_core, sot_psdb as psdb

opaque = sot_core.allow_in_graph(lambda x: x + 1)

def model(x):
    y = paddle.sin(x, name="{MARKUP}") * 2
    y = opaque(y)
    if y.sum() > 0:  # {MARKUP}
        y = paddle.tanh(y) + 1
    psdb.fallback()
    return y
"""
# Runs in the page, and leaves what it has seen in the document.
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const line = (number) => document.getElementById(`f0-${number}`);
const selected = () => all(".selected").filter((e) => e.checkVisibility()).map((e) => e.innerText);
const seen = {
  title: document.title,
  foreign: all("img, link, iframe, [src]").length + performance.getEntriesByType("resource").length,
  kinds: [5, 6, 7, 8, 10].map((number) => line(number).className),
  colours: [5, 6, 7, 8, 10].map((number) => getComputedStyle(line(number)).backgroundColor),
  comment: line(8).innerText,
  isBeside: sources.getBoundingClientRect().right <= graphs.getBoundingClientRect().left,
  overflows: document.documentElement.scrollWidth > innerWidth,
  bars: all(".bars span, .profile a > div > div").filter((each) => each.offsetWidth).length,
  steps: all(".profile a").map((each) => each.hash),
  code: all(".code").map((each) => each.textContent).join(),
};
all(".graph").forEach((each) => (each.open = false));
line(9).click();
seen.afterLine = selected();
document.querySelector("#findings .fallback a").click();
seen.afterFinding = selected();
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture
def chromium(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --window-size=1400,800"""
    command = [program, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    return lambda *arguments: (
        subprocess.run(
            [*command, *arguments], capture_output=True, encoding="utf-8", check=True, timeout=300
        ).stdout
    )


def page(tmp_path, backend):
    (script := tmp_path / "<b>model.py").write_text(MODEL)
    model = runpy.run_path(str(script))["model"]
    model.__qualname__ = MARKUP
    psdb.explain(model, backend)(paddle.ones([32])).save_html(path := tmp_path / "report.html")
    return path


def test_a_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = page(tmp_path, "replay").read_text("utf-8")
    assert "<img" not in text
    assert "<b>model" not in text
    assert text.count("</script>") == 2
    assert not re.search(r"https?:|url\(|@import", text)


@pytest.mark.once
def test_the_page_works_in_a_browser(chromium, tmp_path):
    path = page(tmp_path, "native")
    path.write_text(path.read_text("utf-8").replace("</body>", f"{PROBE}</body>"), "utf-8")
    body = re.search("<body>(.*)</body>", chromium("--dump-dom", path.as_uri()), re.DOTALL)[1]
    seen = json.loads(html.unescape(body))
    assert (seen["title"], seen["foreign"]) == (f"SOT report on {MARKUP}", 0)
    assert MARKUP in seen["comment"]
    assert seen["kinds"] == ["", "compiled", "replayed", "break", "fallback"]
    assert len(set(seen["colours"])) == 5
    assert (seen["isBeside"], seen["overflows"]) == (True, False)
    assert "tanh" in seen["code"]
    assert seen["bars"] >= 3
    assert "#f0-9" in seen["steps"]
    assert ["tanh" in each for each in seen["afterLine"]] == [True, True, False]
    assert ["psdb.fallback()" in each for each in seen["afterFinding"]] == [True]
