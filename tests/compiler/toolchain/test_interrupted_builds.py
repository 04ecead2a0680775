"""A process that exits in mid-build leaves the next one better off."""

import pytest
from build_harness import Workshop, finish

pytestmark = pytest.mark.once

PROGRAM = """
    from sot_compiler import builds, ir
    from sot_compiler.compiler import Request

    x = ir.placeholder([64], "float32")
    request = Request(ir.Function((x,), (x * x + 3,)))
"""


def test_the_executable_is_kept_before_the_c_compiler_has_finished(tmp_path):
    shop = Workshop(tmp_path)
    shop.compile_with(always=f"[ ! -e unit.c ] || {{ touch '{tmp_path}/busy'; sleep 600; }}")
    start = "    build = builds.build({request.key(): request}, in_worker=True)\n"
    assert finish(shop.start(f"{PROGRAM}{start}    wait_for('busy')")) == (0, "", "")
    shop.compile_with()
    again = f"{PROGRAM}    builds.compile_elsewhere = None\n{start}    print(len(build.result()))"
    assert finish(shop.start(again)) == (0, "1", "")
