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
    """C that turns a stored element into one of that dtype."""
    narrow: str = ""
    """C that rounds the other way."""


def _reinterpreted(source: str, target: str, value: str) -> str:
    return f"((union {{{{ {source} from; {target} to; }}}}){{{{{value}}}}}).to"


_BITS = _reinterpreted("float", "uint32_t", "{0}")
# The exponent's bias grows by 112, and that of an infinity or a NaN by twice as much.
_REBIASED = "(({0} & 0x7fffu) << 13) + (112u << 23 << (({0} & 0x7c00) == 0x7c00))"
_WIDEN_HALF = (
    "({0} >> 15 ? -1 : 1) * (!({0} & 0x7c00) ? ({0} & 0x3ff) * 0x1p-24f"
    f" : {_reinterpreted('uint32_t', 'float', _REBIASED)})"
)
_NARROW_HALF = (
    f"({_BITS} >> 16 & 0x8000) | ({{0}} != {{0}} ? 0x7e00"
    " : __builtin_fabsf({0}) >= 65520 ? 0x7c00"
    " : __builtin_fabsf({0}) < 0x1p-14f ? (uint32_t)__builtin_rintf(__builtin_fabsf({0}) * 0x1p24f)"
    f" : (({_BITS} & 0x7fffffff) - 0x38000000 + 0xfff + ({_BITS} >> 13 & 1)) >> 13)"
)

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
        DType(
            "bfloat16",
            2,
            "uint16_t",
            computed_as="float32",
            widen=_reinterpreted("uint32_t", "float", "(uint32_t){0} << 16"),
            narrow=f"{{0}} != {{0}} ? 0x7fc0 : ({_BITS} + 0x7fff + ({_BITS} >> 16 & 1)) >> 16",
        ),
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
