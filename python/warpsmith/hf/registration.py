"""Registers with transformers and TRL, whether they are imported before warpsmith or after.

They are optional and take seconds to import, so where one is not loaded yet, registration waits for it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from warpsmith.hf.experts import experts_forward

#: By a module's name, what to do with it once it has run.
Callbacks = Mapping[str, Callable[[ModuleType], None]]


class _Finder:
    """Finds those modules as Python would, and has their loaders call back."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._callbacks or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # An archive has one loader for all of its modules.
                self._callbacks[name](module)

        loader.exec_module = execute_and_call_back
        return spec


def after_import(callbacks: Callbacks) -> None:
    for name, callback in callbacks.items():
        if name in sys.modules:
            callback(sys.modules[name])
    sys.meta_path.insert(0, _Finder(callbacks))


def register_experts() -> None:
    """Makes `experts_implementation="warpsmith"` known."""
    after_import(
        {"transformers.integrations.moe": lambda moe: moe.ExpertsInterface.register("warpsmith", experts_forward)}
    )
