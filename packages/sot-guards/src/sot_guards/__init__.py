"""Guards and a specialisation cache, for any JIT."""

from sot_guards.cache import Cache, Entry, Miss
from sot_guards.check import Check
from sot_guards.guards import (
    Guard,
    distinct,
    equals,
    exists,
    has_type,
    holds,
    identical,
    is_comparable,
    is_equal,
    is_object,
    is_same,
    lacks,
)
from sot_guards.sources import Kind, Source, argument, describe, pinned, result_of

__all__ = [
    "Cache",
    "Check",
    "Entry",
    "Guard",
    "Kind",
    "Miss",
    "Source",
    "argument",
    "describe",
    "distinct",
    "equals",
    "exists",
    "has_type",
    "holds",
    "identical",
    "is_comparable",
    "is_equal",
    "is_object",
    "is_same",
    "lacks",
    "pinned",
    "result_of",
]
