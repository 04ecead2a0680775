"""Which built-in functions may run while tracing, and what their results depend on."""

from __future__ import annotations

import cmath
import enum
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_core.tracer.values import (
    DESCRIPTORS,
    DTYPES,
    PLACES,
    SCALARS,
    TYPE_EXPRESSIONS,
    is_mutable_class,
    is_numpy_scalar,
)

SIZE: Any = getattr(paddle, "Size", list)
LIMITS = (np.finfo, np.iinfo, core.finfo, core.iinfo)

_IMMUTABLE = (*SCALARS, slice, frozenset, np.dtype, re.Pattern, re.Match, *TYPE_EXPRESSIONS)
_FACTS = [each for cls in (*LIMITS, *DTYPES) for each in vars(cls).values()]
_ARRAY_READERS = """__getitem__ __len__ __bool__ __float__ __int__ __index__ __neg__ __abs__ all any
    argmax argmin astype copy cumsum flatten item max mean min prod ravel repeat reshape
    round squeeze std sum swapaxes tolist transpose"""
_NUMPY_FUNCTIONS = """abs all allclose any arange argmax argmin argsort array array_equal ceil clip
    concatenate cos cumprod cumsum exp eye finfo floor full iinfo isfinite isinf isnan isscalar
    issubdtype linspace log max mean median min ndim ones prod repeat round shape sin size sort
    sqrt stack sum tile tril triu where zeros asarray diag diff dot expand_dims flip full_like
    identity isclose ones_like outer pad reshape roll squeeze transpose zeros_like hstack
    vstack column_stack"""
_PURE = [
    *(ascii, bin, bytes, chr, complex, hex, oct, ord, range),
    *(each.fget for each in _FACTS if type(each) is property),
    *(*LIMITS, re.compile, re.escape, re.fullmatch, re.match, re.search, re.split, re.sub),
    *(vars(type).get(name) for name in ("__or__", "__ror__")),
    *(os.fspath, np.dtype, paddle.CPUPlace),
    *(each for module in (math, cmath) for each in vars(module).values() if callable(each)),
    *(getattr(np.ndarray, name) for name in _ARRAY_READERS.split()),
    *(getattr(np, name) for name in _NUMPY_FUNCTIONS.split()),
    *(vars(cls)["__repr__"] for cls in (list, tuple, dict, set, SIZE, type)),
    *(each for cls in (*DTYPES, *PLACES) for name, each in vars(cls).items() if "set" not in name),
]
_PURE_IDS = frozenset(map(id, filter(None, _PURE)))
_PLAIN_DATA = (*SCALARS, *DTYPES, *PLACES, *LIMITS, *DESCRIPTORS, np.ndarray, re.Pattern, re.Match)
_BY_LOCALE = re.compile(r"n(\}|$)")


def is_pure(function: Any) -> bool:
    """Asks nothing of the object itself, which may be the user's."""
    kind = type(function)
    if id(function) in _PURE_IDS:
        return True
    if kind is np.ufunc:
        # One from `frompyfunc` has only a loop for objects, which calls any Python.
        return any("O" not in loop for loop in function.types)
    if kind in DESCRIPTORS:
        return function.__objclass__ in _IMMUTABLE or is_numpy_scalar(function.__objclass__)
    return kind is type and is_numpy_scalar(function)


def depends_on_hashes(function: Any, operands: Sequence[Any]) -> bool:
    """Then the result holds for this process only. ``operands`` are the arguments' leaves."""
    is_hash = getattr(function, "__name__", "") in ("hash", "__hash__")
    return is_hash or not {set, frozenset}.isdisjoint(map(type, operands))


def follows_from_operands(function: Any, operands: Sequence[Any], result: Any) -> bool:
    """Whether the result is known to depend on nothing else, given the releases in use.

    A call on anything but plain data may run the program's code, as ``"%s" % member`` does for an
    enum, or read its state, as ``"{0.limit}".format(cls)`` does.
    """
    if type(result) in TYPE_EXPRESSIONS:
        return True  # It only holds its operands.
    if type(function) is np.ufunc and getattr(np, function.__name__, None) is not function:
        return False
    kinds = {*map(type, operands), type(result)}
    if bytes in kinds:  # Codecs can be registered, and patterns for bytes can follow the locale.
        return False
    if type(result) is str:
        has_print_options = any(issubclass(kind, (np.ndarray, np.generic)) for kind in kinds)
        is_format = "format" in getattr(function, "__name__", "") and {int, float, complex} & kinds
        texts = (each for each in operands if type(each) is str)
        if has_print_options or (is_format and any(map(_BY_LOCALE.search, texts))):
            return False
    return all(map(_is_plain_data, operands))


def _is_plain_data(operand: Any) -> bool:
    kind = type(operand)
    if issubclass(kind, type):
        return not is_mutable_class(operand)
    if issubclass(kind, enum.Enum) and kind not in DTYPES:
        return kind is re.RegexFlag
    return kind in _PLAIN_DATA or issubclass(kind, np.dtype) or is_numpy_scalar(kind)
