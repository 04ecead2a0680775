"""The dtypes. How an element is stored is kept apart from the arithmetic that is done on it."""

from __future__ import annotations

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    bytes: int
    storage: str
    """The C type of an element in memory."""
    computed_as: str = ""
    """The dtype in which its arithmetic is done, if that is another one."""
    widen: str = ""
    """C that turns a vector of stored elements, one in each int32, into one of that dtype."""
    narrow: str = ""
    """C that rounds the other way."""


# The exponent's bias grows by 112, and that of an infinity or a NaN by twice as much.
_WIDEN_HALF = """(vf)(({0} & 0x8000) << 16 | vi_select(({0} & 0x7c00) == 0,
    (vi)(vf_from_vi({0} & 0x3ff) * 0x1p-24f),
    (({0} & 0x7fff) << 13) + (112 << 23) + ((({0} & 0x7c00) == 0x7c00) & 112 << 23)))"""
# Adding 0.5 rounds a subnormal number at its last bit.
_NARROW_HALF = """(((vi){0} >> 16 & 0x8000) | vi_select({0} != {0}, vi_splat(0x7e00),
    vi_select(vf_abs({0}) >= 65520, vi_splat(0x7c00),
    vi_select(vf_abs({0}) < 0x1p-14f, (vi)(vf_abs({0}) + 0.5f) - 0x3f000000,
    ((vi)vf_abs({0}) - (112 << 23) + 0xfff + ((vi){0} >> 13 & 1)) >> 13))))"""
_NARROW_BRAIN = """vi_select({0} != {0}, vi_splat(0x7fc0),
    ((vi){0} + 0x7fff + ((vi){0} >> 16 & 1)) >> 16)"""

TABLE = {
    each.name: each
    for each in (
        DType("float32", 4, "float"),
        DType("float64", 8, "double"),
        DType("int8", 1, "int8_t"),
        DType("uint8", 1, "uint8_t"),
        DType("int16", 2, "int16_t"),
        DType("int32", 4, "int32_t"),
        DType("int64", 8, "int64_t"),
        DType("bool", 1, "uint8_t"),
        DType("bfloat16", 2, "uint16_t", "float32", "(vf)({0} << 16)", _NARROW_BRAIN),
        DType("float16", 2, "uint16_t", "float32", _WIDEN_HALF, _NARROW_HALF),
    )
}
"""An executable numbers them in this order, so a new one goes last."""

DTYPES = tuple(name for name, each in TABLE.items() if not each.computed_as)
"""Those with arithmetic of their own."""
FLOATS = tuple(name for name in DTYPES if name.startswith("float"))
INTEGERS = tuple(name for name in DTYPES if "int" in name)


def arithmetic(dtype: str) -> str:
    return (dtype in TABLE and TABLE[dtype].computed_as) or dtype


def is_float(dtype: str) -> bool:
    return arithmetic(dtype) in FLOATS


def item_bytes(dtype: str) -> int:
    return TABLE[dtype].bytes
