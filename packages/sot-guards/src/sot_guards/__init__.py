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
    is_object,
)
from sot_guards.sources import Source, argument, pinned

__all__ = [
    "Cache",
    "Check",
    "Entry",
    "Guard",
    "Miss",
    "Source",
    "argument",
    "distinct",
    "equals",
    "exists",
    "has_type",
    "holds",
    "identical",
    "is_comparable",
    "is_object",
    "pinned",
]
