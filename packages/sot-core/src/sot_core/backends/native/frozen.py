"""Keeps what has been computed from frozen weights, for as long as those weights live."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from sot_compiler.builds import Loaded
from sot_core.backends.bridge import _call

_runs: weakref.WeakSet[FrozenCopies] = weakref.WeakSet()
_shared: weakref.WeakValueDictionary[tuple[Any, ...], _Copy] = weakref.WeakValueDictionary()
"""Graphs of one model, as for a prompt and for one token, pack the same weights in the same way."""


class _Copy:
    def __init__(self, block: _call.Block, sources: Sequence[Any]) -> None:
        self.block = block
        ids = set(map(id, sources))
        self._watchers = [weakref.ref(each, lambda _: _drop(ids)) for each in sources]


class FrozenCopies:
    """A run's constants, for each model that the run has served."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded, constants = loaded, loaded.executable.constants
        places = sorted({place for constant in constants for place in constant.sources})
        self._sources = operator.itemgetter(*places, *places[:1]) if places else lambda inputs: ()
        self.models: dict[tuple[int, ...], tuple[tuple[_call.Block, ...], list[_Copy]]] = {}

    def __call__(self, inputs: Sequence[Any]) -> tuple[_call.Block, ...] | None:
        """``None`` if one of them cannot be computed."""
        key = tuple(map(id, self._sources(inputs)))
        if found := self.models.get(key):
            return found[0]
        copies = []
        for name, places in self._loaded.executable.constants:
            sources = [inputs[place] for place in places]
            if not (copy := _shared.get(identity := (name, *map(id, sources)))):
                words = self._loaded.executable.programs[name]
                if not (outputs := _call.Program(words, self._loaded.code, b"b", None)(*sources)):
                    return None
                copy = _shared[identity] = _Copy(outputs[0], sources)
            copies.append(copy)
        _runs.add(self)
        blocks = tuple(copy.block for copy in copies)
        self.models[key] = blocks, copies
        return blocks


def thaw(tensors: Iterable[Any] | None) -> None:
    """Drops the frozen copies of these tensors, or of all."""
    if _shared:
        _drop(None if tensors is None else set(map(id, tensors)))


def _drop(ids: set[int] | None) -> None:
    for identity in list(_shared):
        if ids is None or not ids.isdisjoint(identity[1:]):
            _shared.pop(identity, None)
    for run in list(_runs):
        for key in list(run.models):
            if ids is None or not ids.isdisjoint(key):
                run.models.pop(key, None)
