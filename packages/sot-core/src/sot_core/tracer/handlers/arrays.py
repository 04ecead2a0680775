"""NumPy arrays whose contents are known: walking them, and writing into the new ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from sot_core.tracer import folding
from sot_core.tracer.handlers.iterators import indexed
from sot_core.tracer.polyfills.iterators import SEQUENCE_ITERATOR
from sot_core.tracer.registry import Outcome, handles, methods
from sot_core.tracer.values import FINISHED, NONE, Constant, Object, Variable, unsupported

if TYPE_CHECKING:
    from sot_core.tracer.interpreter import Tracer

_WRITERS = "__setitem__ fill __iadd__ __isub__ __imul__ __itruediv__"


@handles(np.ndarray.__iter__)
def _iterate(t: Tracer, array: Variable, /) -> Outcome:
    if not (shape := folding.to_real(t, array).shape):
        raise unsupported("iterating over an array without dimensions")

    def item_at(index: int) -> Variable:
        if index == shape[0]:
            return FINISHED
        return folding.fold(t, np.ndarray.__getitem__, [array, Constant(index)])

    return indexed(t, array, SEQUENCE_ITERATOR, iter, item_at)


def _register_writer(method: Any) -> None:
    def written(array: Any, *args: Any) -> Any:
        # A copy, since earlier statements may hold the array as it was.
        method(array := array.copy("K"), *args)
        return array

    written.__name__ = method.__name__

    @handles(method)
    def write(t: Tracer, array: Variable, /, *args: Variable) -> Outcome:
        array = t.look(array)
        assert isinstance(array, Object)
        if array.source or array.cls is not np.ndarray or array in t.shared_arrays:
            raise unsupported("writing into an array that others can see")
        changed: Any = folding.fold(t, written, [array, *args], may_defer=False)
        array.real, array.recipe = changed.real, changed.recipe
        return array if method.__name__.startswith("__i") else NONE


for _method in methods((np.ndarray,), *_WRITERS.split()):
    _register_writer(_method)
