"""Snippets of Python and its standard library, translated against eager.

Each paragraph of a file in snippets/ is the body of a function of the tensor `x`, which returns
its last line. A line `# then: ...` changes something, after which the function is called again.
"""

import ast
import builtins
import importlib
import os
import random
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from program_harness import assert_as_eager

HERE = Path(__file__).parent
PROPS = compile((HERE / "language_props.py").read_text(), "language_props.py", "exec")
MODULES = """bisect builtins copy decimal fractions heapq importlib inspect io itertools json
    logging math numbers operator os random re statistics string sys traceback warnings weakref"""
THEN = "# then: "
USUAL_CHANGES = ["n, r = 3, 2.5", "n, r = 4, 0.5"]


def setting():
    from program_props import Mode, Oops, opaque, vector

    namespace = {name: importlib.import_module(name) for name in MODULES.split()}
    namespace.update(Mode=Mode, Oops=Oops, opaque=opaque, vector=vector, __name__=__name__)
    exec(PROPS, namespace)
    sys.modules["fake"] = namespace["module"]
    random.seed(0), np.random.seed(0), paddle.seed(0)
    return namespace


def program_of(snippet):
    lines = snippet.splitlines()
    changes = [line[len(THEN) :] for line in lines if line.startswith(THEN)]
    body = [line for line in lines if not line.startswith("#")]
    if isinstance(ast.parse(f"def f():\n{indent(body)}").body[0].body[-1], ast.Expr):
        body[-1] = f"return {body[-1]}"
    calls = [
        f"{change}\ncall(main, vector(3, 1))" for change in ["", "", *(changes or USUAL_CHANGES)]
    ]
    return "\n".join(["def main(x):", indent(body), *calls])


def indent(lines):
    return textwrap.indent("\n".join(lines), "    ")


def snippets(name):
    paragraphs = (HERE / "snippets" / name).read_text().strip().split("\n\n")
    return [pytest.param(text, id=" ".join(text.split())[:60]) for text in paragraphs]


def run(snippet):
    if snippet.startswith("# since: 3.") and sys.version_info.minor < int(snippet[11:13]):
        pytest.skip("needs a newer Python")
    with mock.patch.dict(os.environ):
        try:
            return assert_as_eager(program_of(snippet), setting=setting)
        finally:
            sys.modules.pop("fake", None)
            vars(builtins).pop("zork", None)


@pytest.mark.parametrize("snippet", snippets("whole.txt"))
def test_runs_without_a_break(snippet):
    stats = run(snippet)
    assert (stats.breaks, stats.fallbacks) == (0, 0)


@pytest.mark.parametrize("snippet", snippets("exact.txt"))
def test_does_what_eager_does(snippet):
    run(snippet)
