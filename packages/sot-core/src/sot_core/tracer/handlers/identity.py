"""Whether two values are one object: ``is`` and ``id``."""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING

from sot_core.tracer.containers import items_of, members_of
from sot_core.tracer.registry import Outcome, handles
from sot_core.tracer.values import (
    NOT_IMPLEMENTED,
    SCALARS,
    TRUE,
    Address,
    Constant,
    Object,
    Variable,
    unsupported,
)
from sot_guards import result_of

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_SINGLETONS = ("bool", "Marker", "ellipsis", "NotImplementedType")


def are_identical(t: Tracer, left: Variable, right: Variable) -> bool:
    for one, other in ((left, right), (right, left)):
        if type(one) is Constant and (one.value is None or type(one.value).__name__ in _SINGLETONS):
            return t.is_singleton(other, one.value)
    if left is right:
        return True
    if t.type_of(left) is not t.type_of(right):
        return False
    if t.type_of(left) in (bool, type(None)):
        return t.concrete(left).value is t.concrete(right).value  # type: ignore[attr-defined]
    left, right = t.look(left), t.look(right)
    if left is right:
        return True
    if (
        t.type_of(left) in (*SCALARS, tuple, frozenset, types.MethodType)
        or "dtype" in str(t.type_of(left)).lower()
    ):
        return _are_same_immutable(t, left, right)
    if isinstance(left, Constant) and isinstance(right, Constant):
        return left.value is right.value
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Constant):
            return t.pin(one.value) is other
    t.identify(left, right)
    return False


def _are_same_immutable(t: Tracer, left: Variable, right: Variable) -> bool:
    """Equal immutable values may or may not be one object: ask the real ones where they exist."""
    operands = [each.source or getattr(each, "value", each) for each in (left, right)]
    if any(isinstance(operand, Variable) for operand in operands):
        are_objects = isinstance(left, Object) and isinstance(right, Object)
        # Only the empty tuple is shared by all who make one.
        if are_objects and (t.type_of(left) is types.MethodType or _has_parts(t, left)):
            return False
        raise unsupported("the identity of a computed value")
    if not (left.source or right.source):
        return operands[0] is operands[1]
    reals = [t.real_of(each) for each in (left, right)]
    answer = t.read(reals[0] is reals[1], result_of(operator.is_, *operands))
    return t.is_singleton(answer, True)


def _has_parts(t: Tracer, value: Variable) -> bool:
    cls = t.type_of(value)
    return cls in (tuple, frozenset) and bool((items_of if cls is tuple else members_of)(t, value))


@handles(operator.is_)
def _is(t: Tracer, left: Variable, right: Variable, /) -> Outcome:
    return Constant(are_identical(t, left, right))


@handles(operator.is_not)
def _is_not(t: Tracer, left: Variable, right: Variable, /) -> Outcome:
    return Constant(not are_identical(t, left, right))


@handles(object.__eq__)
def _object_equals(t: Tracer, left: Variable, right: Variable, /) -> Outcome:
    return TRUE if are_identical(t, left, right) else NOT_IMPLEMENTED


@handles(id)
def _id(t: Tracer, value: Variable, /) -> Outcome:
    value = t.look(value)
    t.identify(value)
    identity = id(value.value) if isinstance(value, Constant) else value
    return t.addresses.setdefault(identity, Address(value))
