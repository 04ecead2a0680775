"""Each configuration of the matrix really runs in the mode that it is named after."""

import os

import paddle

from sot_core.backends.static.mode import static_program


def test_paddle_is_in_the_requested_mode():
    by_flag = "legacy" if os.environ.get("FLAGS_enable_pir_api") == "0" else "pir"  # noqa: SIM112
    is_pir = os.environ.get("SOT_TEST_MODE", by_flag) == "pir"
    with static_program() as program:
        assert isinstance(program, paddle.base.libpaddle.pir.Program) == is_pir
    assert type(paddle.ones([1]).dtype).__name__ == ("DataType" if is_pir else "VarType")
