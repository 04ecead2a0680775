"""Acts on imports that the program makes. It must not import Paddle."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

STARTING_CHILD = "__sot_child__"
"""The name of the namespace in which a spawned process imports the launcher."""


def is_launching() -> bool:
    """Whether the package is being imported only to get at the launcher."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == STARTING_CHILD:
            return "paddle" not in sys.modules
        if module == "runpy" and frame.f_locals.get("mod_name") == "sot_core.__main__":
            return sys.argv[:1] == ["-m"]
    return False


def after_import(name: str, action: Callable[[types.ModuleType], Any]) -> None:
    """Gives the module to ``action`` as soon as it has been imported, which may be now."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """An import hook that lets the other finders do the work."""

    def __init__(self, name: str, action: Callable[[types.ModuleType], Any]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: types.ModuleType) -> None:
            execute(module)
            # One loader may serve many modules, as a zip file's does.
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec
