"""Keeps what has been computed from frozen weights, until one of those changes or dies."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sot_compiler.builds import Loaded
from sot_core.backends.bridge import _call
from sot_core.backends.bridge.tensors import stamp

_runs: weakref.WeakSet[FrozenCopies] = weakref.WeakSet()
_shared: weakref.WeakValueDictionary[tuple[Any, ...], _Copy] = weakref.WeakValueDictionary()
"""Graphs of one model, as for a prompt and for one token, pack the same weights in the same way."""


class _Copy:
    def __init__(self, block: _call.Block, sources: tuple[Any, ...]) -> None:
        self.block, self.stamp = block, stamp(sources)
        self.spans = [_span(each) for each in sources]
        ids = set(map(id, sources))
        self._watchers = [weakref.ref(each, lambda _: _drop(ids)) for each in sources]


class _Model(NamedTuple):
    blocks: tuple[_call.Block, ...]
    copies: list[_Copy]
    sources: set[int]


class FrozenCopies:
    """A run's constants, for each model that the run has served."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, constants = loaded, loaded.executable.constants
        places = sorted({place for constant in constants for place in constant.sources})
        self._sources = operator.itemgetter(*places, *places[:1]) if places else lambda inputs: ()
        self.models: dict[int, _Model] = {}
        """By the stamp of the weights."""

    def __call__(self, inputs: Sequence[Any]) -> tuple[_call.Block, ...] | None:
        """``None`` if one of them cannot be computed."""
        weights = self._sources(inputs)
        if found := self.models.get(key := stamp(weights)):
            return found.blocks
        copies = []
        for name, places in self._loaded.executable.constants:
            if not (copy := self._copy(name, tuple(inputs[place] for place in places))):
                return None
            copies.append(copy)
        _runs.add(self)
        blocks, ids = tuple(copy.block for copy in copies), set(map(id, weights))
        self.models = {old: each for old, each in self.models.copy().items() if each.sources != ids}
        self.models[key] = _Model(blocks, copies, ids)
        return blocks

    def _copy(self, name: str, sources: tuple[Any, ...]) -> _Copy | None:
        identity = name, *map(id, sources)
        if (copy := _shared.get(identity)) and copy.stamp == stamp(sources):
            return copy
        words = self._loaded.executable.programs[name]
        if not (outputs := _call.Program(words, self._loaded.code, b"b", None)(*sources)):
            return None
        copy = _shared[identity] = _Copy(outputs[0], sources)
        return copy


def _span(tensor: Any) -> range:
    """The addresses of its elements."""
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides)]
    first, item = tensor.data_ptr(), tensor.element_size()
    low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return range(first + low * item, first + (high + 1) * item)


def thaw(tensors: Iterable[Any] | None) -> None:
    """Drops the frozen copies of these tensors, or of all."""
    if _shared:
        _drop(None if tensors is None else set(map(id, tensors)))


def thaw_storage(address: int) -> None:
    """Drops the frozen copies of the tensors that have an element there."""
    ids = {
        source
        for identity, copy in list(_shared.items())
        for source, span in zip(identity[1:], copy.spans)
        if address in span
    }
    if ids:
        _drop(ids)


def _drop(ids: set[int] | None) -> None:
    for identity in list(_shared):
        if ids is None or not ids.isdisjoint(identity[1:]):
            _shared.pop(identity, None)
    for run in list(_runs):
        for key, model in list(run.models.items()):
            if ids is None or not ids.isdisjoint(model.sources):
                run.models.pop(key, None)
