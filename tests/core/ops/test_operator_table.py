"""docs/operators.md lists the rules. Running this file writes the lists afresh."""

import collections
from pathlib import Path

import pytest

from sot_core.ops.rules import table
from sot_core.sir.facts import facts_of

_PAGE = Path(__file__).parents[3] / "docs" / "operators.md"
_MARK = "-->\n"


def _rows(paths):
    names = collections.defaultdict(list)
    for path in sorted(paths):
        namespace, _, name = path.rpartition(".")
        names[namespace].append(f"`{name}`")
    rows = [f"| `{namespace}` | {', '.join(names[namespace])} |" for namespace in sorted(names)]
    return ["| In | Operators |", "|---|---|", *rows]


def current_page():
    replayed = {path for path, rule in table._RULES.items() if rule.__module__.endswith("_only")}
    replayed |= {path for path in table._RULES if facts_of(path).is_uninitialised}
    lines = ["", "## Compiled", "", *_rows(table._RULES.keys() - replayed)]
    lines += ["", "## Replayed, with symbolic sizes", "", *_rows(replayed), ""]
    return _PAGE.read_text().partition(_MARK)[0] + _MARK + "\n".join(lines)


@pytest.mark.once
def test_the_page_lists_the_rules_that_exist():
    assert _PAGE.read_text() == current_page(), f"run {__file__}"


if __name__ == "__main__":
    _PAGE.write_text(current_page())
