"""Makes `experts_implementation="warpsmith"` known to transformers, whichever of the two is imported first.

transformers is optional and takes seconds to import, so where it is not loaded yet, registration waits for it.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from warpsmith.hf.experts import experts_forward

_REGISTRY = "transformers.integrations.moe"


def _register(registry: ModuleType) -> None:
    registry.ExpertsInterface.register("warpsmith", experts_forward)


class _RegistryFinder:
    """Finds the registry's module as Python would, and has its loader register once the module has run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _REGISTRY or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _REGISTRY:  # An archive has one loader for all of its modules.
                _register(module)

        loader.exec_module = execute_and_register
        return spec


def register_experts() -> None:
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryFinder())
