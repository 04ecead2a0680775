"""Whether ``paddle.autograd.saved_tensors_hooks`` is in force, which Paddle cannot be asked.

Such hooks must see the tensors that eager operators save: ``recompute`` runs a function twice and
pairs them up by their order. Compiled code saves other tensors, so graphs are replayed meanwhile.
"""

from __future__ import annotations

import functools
import types
from typing import Any

from paddle.base import core

hooks = types.SimpleNamespace(are_set=False, are_final=False)
"""``are_final``: whether a function has ever been left for the end of a backward pass."""


def _watch(name: str, flag: str, *, sets: bool) -> None:
    function = getattr(core.eager, name)

    @functools.wraps(function)
    def watched(*args: Any) -> Any:
        result = function(*args)
        setattr(hooks, flag, sets)
        return result

    setattr(core.eager, name, watched)


_watch("register_saved_tensors_hooks", "are_set", sets=True)
_watch("reset_saved_tensors_hooks", "are_set", sets=False)
_watch("_add_backward_final_hook", "are_final", sets=True)
