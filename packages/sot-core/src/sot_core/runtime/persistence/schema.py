"""What a kept translation may consist of. An object of any other kind makes it not keepable.

A *form* takes an object apart into operands, and makes an equal one of them again. Objects that
count by identity have no form: ``identities.py`` finds them. No form has to outlive a release,
since the key of each entry covers this package's source.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import struct
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sot_compiler.ir import Node
from sot_compiler.ir.symbols import Expr, Symbol
from sot_core.backends.bridge import _call, probe, tensors
from sot_core.bytecode.instructions import BytecodeProgram
from sot_core.runtime.continuations import Context, Continuation
from sot_core.runtime.persistence.identities import Misfit, Unkeepable, path_of
from sot_core.tracer.devices import place_called, place_name
from sot_core.tracer.frames import program_of
from sot_core.tracer.handlers import class_statements
from sot_core.tracer.purity import SIZE
from sot_core.tracer.values import DTYPES, PLACES, is_numpy_scalar

_DECLARED_IN = (
    "sot_guards.",
    "sot_core.sir.",
    "sot_core.ops.",
    "sot_core.backends.native.",
    "sot_compiler.",
    "sot_core.options",
    "sot_core.bytecode.instructions",
    "sot_core.tracer.frames",
    "sot_core.runtime.",
)
"""Guards, SIR, plans with their IR, and the places where segments end.

The enums, named tuples and dataclasses of these modules are all in their declared fields.
"""


class Form(NamedTuple):
    parts: Callable[[Any], Iterable[Any]]
    make: Callable[..., Any]


def _fields(record: Any) -> Iterable[Any]:
    if isinstance(record, tuple):
        return type(record), *record
    cls: Any = type(record)
    return cls, *[getattr(record, name) for name in _field_names(cls)]


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(cls)]


def _referent(reference: weakref.ref[Any]) -> Iterable[Any]:
    if (target := reference()) is None:
        raise Unkeepable("an object that it has pinned is gone")
    return [target]


def _matcher(*description: Any) -> Any:
    if (test := probe.matcher(*description)) is None:
        raise Misfit
    return test


def _node(op: str, shape: Any, dtype: str, attrs: Any, *inputs: Node) -> Node:
    return Node(op, inputs, shape, dtype, **dict(attrs))


FORMS = {
    # Python's values. JSON has None, bools, ints, strings and finite floats.
    "tuple": Form(iter, lambda *items: items),
    "collection": Form(lambda x: (type(x), *x), lambda cls, *items: cls(items)),
    "dict": Form(
        lambda x: (*x, *x.values()), lambda *items: dict(zip(items, items[len(items) // 2 :]))
    ),
    "float": Form(lambda x: [struct.pack("d", x)], lambda bits: struct.unpack("d", bits)[0]),
    "bytes": Form(lambda x: [x.hex()], bytes.fromhex),
    "complex": Form(lambda x: (x.real, x.imag), complex),
    "slice": Form(lambda x: (x.start, x.stop, x.step), slice),
    "range": Form(lambda x: (x.start, x.stop, x.step), range),
    "partial": Form(
        lambda x: (x.func, x.args, x.keywords),
        lambda function, args, keywords: functools.partial(function, *args, **keywords),
    ),
    "method": Form(lambda x: (x.__func__, x.__self__), types.MethodType),
    "weak": Form(_referent, weakref.ref),
    # NumPy's and Paddle's.
    "dtype": Form(lambda x: [x.str], np.dtype),
    "array": Form(
        lambda x: (x.dtype, x.shape, x.tobytes()),
        lambda dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
    ),
    "scalar": Form(lambda x: [np.asarray(x)], lambda array: array[()]),
    "member": Form(lambda x: (type(x), x.name), lambda cls, name: cls.__members__[name]),
    "place": Form(
        lambda x: (type(x), place_name(x)),
        lambda cls, name: place_called(name) if cls is PLACES[0] else cls(),
    ),
    # Ours.
    "record": Form(_fields, lambda cls, *fields: cls(*fields)),
    "stand-in": Form(class_statements.origins.__getitem__, class_statements.make_class),
    "matcher": Form(tensors.matched_by, _matcher),
    "program": Form(lambda x: [x.code], program_of),
    "continuation": Form(lambda x: (x.context, x.places, x.arrival), Context.continuation),
    "symbol": Form(lambda x: (x.name, x.hint, x.minimum), Symbol),
    "expression": Form(lambda x: (x.op, x.args, x.hint), Expr),
    "node": Form(lambda x: (x.op, x.shape, x.dtype, tuple(x.attrs.items()), *x.inputs), _node),
}

_NAMES: dict[type, str] = {
    **{cls: cls.__name__ for cls in (tuple, dict, float, bytes, complex, slice, range)},
    **dict.fromkeys((list, set, frozenset, SIZE), "collection"),
    **dict.fromkeys(DTYPES, "member"),
    **dict.fromkeys(PLACES, "place"),
    functools.partial: "partial",
    types.MethodType: "method",
    weakref.ref: "weak",
    np.ndarray: "array",
    _call.Matcher: "matcher",
    BytecodeProgram: "program",
    Symbol: "symbol",
    Expr: "expression",
    Node: "node",
}


def form_of(item: Any) -> str | None:
    """The name of its form, if an equal object will do as well as this one."""
    kind = type(item)
    if kind is np.ndarray and not (item.flags.c_contiguous and item.flags.writeable):
        return None  # A copy would have other strides or flags.
    if kind in (set, frozenset) and not _keeps_its_order(item):
        return None
    if kind in _NAMES:
        return _NAMES[kind]
    if issubclass(kind, np.dtype):
        return "dtype" if item == np.dtype(item.str) and not item.hasobject else None
    if is_numpy_scalar(kind):
        return "scalar"
    if kind is type and item in class_statements.origins:
        # A copy of its globals would keep the guards on them from ever failing.
        return "stand-in" if path_of(class_statements.origins[item][1]) else None
    if str(kind.__module__).startswith("paddle.") and kind.__bases__ == (tuple,):
        return "record" if hasattr(kind, "_fields") else None  # As `topk` returns.
    if not str(kind.__module__).startswith(_DECLARED_IN):
        return None
    if issubclass(kind, enum.Enum):
        return "member"
    if issubclass(kind, Continuation):
        return "continuation"
    if issubclass(kind, tuple) or dataclasses.is_dataclass(kind):
        return _NAMES.setdefault(kind, "record")  # Found more quickly next time.
    return None


def _keeps_its_order(members: Any) -> bool:
    """A literal such as ``{"a", "b"}`` is laid out by this process's hashes."""
    return len(members) < 2 or (
        all(type(each) is int for each in members) and [*type(members)([*members])] == [*members]
    )
