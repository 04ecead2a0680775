"""How each elementwise primitive is spelt in C, on one element and on a vector."""

from __future__ import annotations

from sot_compiler.ir import COMPARISONS, FLOAT_FUNCTIONS, FLOATS
from sot_compiler.ir.dtypes import TABLE

_OPERATORS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}",
    "eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}",
    "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}",
}  # fmt: skip
_HALVES = {"int64": "vl", "float64": "vd"}
_ON_BOOL = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "sub": "xor"}
_SCALAR = _OPERATORS | {
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "checked": "{1} ? {0} : 0",
}
_ON_INTEGERS = _SCALAR | {
    "abs": "{0} < 0 ? -{0} : {0}",
    # Neither zero, which is reported elsewhere, nor the one quotient that overflows may trap.
    "div": "{1} == 0 ? 0 : {1} == -1 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "shl": "(uint64_t){0} << ({1} & 63)",
    "shr": "(int64_t){0} >> ({1} & 63)",
}
_IN_VMATH = (
    "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt", "sigmoid", "tanh", "erf",
    "sin", "cos", "floor", "ceil", "trunc", "round", "rint",
)  # fmt: skip
_ON_FLOAT_VECTORS = {name: f"vf_{name}({{0}})" for name in (*_IN_VMATH, "abs")} | {
    name: f"vf_{name}({{0}}, {{1}})" for name in ("pow", "copysign", "maximum", "minimum")
}


def scalar(op: str, dtype: str, result: str) -> str:
    """A template for operands of ``dtype``."""
    if op == "cast" and dtype == result:
        return "{0}"
    if op == "cast":
        if widen := TABLE[dtype].widen:
            return f"({widen.format('vi_splat({0})')})[0]"
        if narrow := TABLE[result].narrow:
            return f"({narrow.format('vf_splat({0})')})[0]"
        return "{0} != 0" if result == "bool" else "{0}"
    if dtype == "bool":
        return "!{0}" if op == "not" else _ON_INTEGERS[_ON_BOOL.get(op, op)]
    if dtype not in FLOATS:
        return _ON_INTEGERS[op]
    suffix = "f" if dtype == "float32" else ""
    if op in _SCALAR or op == "div":
        return _SCALAR.get(op, "{0} / {1}")
    if suffix and op in (*_IN_VMATH, "pow") and op not in ("sqrt", "rsqrt"):
        # The same bits as in a vector, since backward may compare a value with its recomputation.
        operands = "vf_splat({0}), vf_splat({1})" if op == "pow" else "vf_splat({0})"
        return f"vf_{op}({operands})[0]"
    if op == "rsqrt":
        return f"1 / __builtin_sqrt{suffix}({{0}})"
    if op == "sigmoid":
        return "1 / (1 + __builtin_exp(-{0}))"
    assert op in FLOAT_FUNCTIONS or op in ("abs", "rem"), op
    operands = "{0}, {1}" if op in ("pow", "atan2", "copysign", "rem") else "{0}"
    name = {"abs": "fabs", "rem": "fmod"}.get(op, op)
    return f"__builtin_{name}{suffix}({operands})"


def vector(op: str, dtype: str, result: str) -> str | None:
    """``None`` if the work has to be done lane by lane."""
    if op == "cast":
        return "{0}" if dtype == result else _cast(dtype, result)
    if dtype in _HALVES and op == "where":
        return f"SELECT_WIDE({dtype}, {_HALVES[dtype]}, {{0}}, {{1}}, {{2}})"
    if dtype in _HALVES and op in COMPARISONS:
        return f"COMPARE_WIDE({dtype}, {_HALVES[dtype]}, {{0}}, {_OPERATORS[op].split()[1]}, {{1}})"
    if op == "where":
        select = {"float32": "vf_select", "int32": "vi_select", "bool": "vi_select"}.get(dtype)
        return select and f"{select}({{0}}, {{1}}, {{2}})"
    if dtype == "bool":
        op = _ON_BOOL.get(op, op)
        return _OPERATORS[op] if op in ("and", "or", "xor", "not", "eq", "ne") else None
    if op in COMPARISONS:
        return f"CONVERT({_OPERATORS[op]}, bool)"
    if dtype == "int32" and op in ("maximum", "minimum"):
        return f"vi_select({{0}} {'>' if op == 'maximum' else '<'} {{1}}, {{0}}, {{1}})"
    if dtype in FLOATS and op == "div":
        return "{0} / {1}"
    return _OPERATORS.get(op) or (_ON_FLOAT_VECTORS.get(op) if dtype == "float32" else None)


def splat(dtype: str, element: str) -> str:
    if dtype in _HALVES:
        return f"SPLAT_WIDE({dtype}, {_HALVES[dtype]}, {element})"
    if dtype == "bool":  # A true lane has all its bits set.
        return f"SPLAT(bool, -{element})"
    return f"SPLAT({dtype}, {element})"


def _cast(source: str, result: str) -> str | None:
    if widen := TABLE[source].widen:
        return widen.format("CONVERT({0}, int32)")
    if narrow := TABLE[result].narrow:
        return f"CONVERT({narrow}, {result})"
    if source in ("bool", "uint8"):
        number = "-{0}" if source == "bool" else "widened({0})"
        return f"{number} != 0" if result == "bool" else f"CONVERT({number}, {result})"
    if result == "bool" and source in _HALVES:
        return f"COMPARE_WIDE({source}, {_HALVES[source]}, {{0}}, !=, SPLAT({source}, 0))"
    if result == "bool":
        return "CONVERT({0} != 0, bool)"
    is_narrowing = source in FLOATS and result in ("int8", "uint8", "int16")
    return f"CONVERT({'CONVERT({0}, int32)' if is_narrowing else '{0}'}, {result})"
