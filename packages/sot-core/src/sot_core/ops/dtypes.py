"""Paddle's dtypes by name, and its rules for mixing them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
from paddle.base import core

_SPELLINGS = {
    "fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16",
    "fp8_e4m3fn": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2",
}  # fmt: skip


def dtype_name(dtype: Any) -> str:
    """The name of a dtype in any of the forms that Paddle accepts."""
    if isinstance(dtype, (core.DataType, core.VarDesc.VarType)):
        return _name_of_member(dtype)
    name = dtype if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name
    return "bfloat16" if name == "uint16" else name


@functools.lru_cache(maxsize=None, typed=True)
def _name_of_member(dtype: Any) -> str:
    name: str = dtype.name.lower()
    return _SPELLINGS.get(name, name)


def is_floating(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def category(dtype: str) -> int:
    """Bool, then integers, then floats: a scalar widens a tensor only from a higher category."""
    return 2 if is_floating(dtype) else int(dtype != "bool")


def default_float() -> str:
    return str(paddle.get_default_dtype())
