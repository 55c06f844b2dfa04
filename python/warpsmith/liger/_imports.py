"""How this package meets the import system: errors for the names that it lacks, and its alias."""

import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

_PACKAGE, _ALIAS = "warpsmith.liger", "liger_kernel"


def _lack(module: str, name: str) -> str:
    return f"{module} has no {name!r}: warpsmith offers only those of Liger's names that docs/liger.md lists"


def _missing_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(_lack(module, name))


class _MissingModuleFinder:
    """Comes after Python's own finders, so it is asked only for what does not exist."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        parent, _, child = name.rpartition(".")
        owner = getattr(sys.modules.get(parent), "__name__", "")  # Its true name, under the alias too.
        if not f"{owner}.".startswith(f"{_PACKAGE}."):
            return
        # importlib.util.find_spec only asks whether it exists, and expects None.
        if sys._getframe(2).f_globals.get("__name__") != "importlib.util":
            # With a `name`, `from ... import` would replace this error by Python's own.
            raise ModuleNotFoundError(_lack(owner, child))


def _modules() -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if f"{name}.".startswith(f"{_PACKAGE}.")}


def explain_missing_names() -> None:
    """Call once every submodule is loaded.

    `from module import name` discards the message of an AttributeError, but if the module has a `__path__` it
    first looks for a submodule of that name, which brings it to the finder.
    """
    for name, module in _modules().items():
        vars(module)["__getattr__"] = functools.partial(_missing_attribute, name)
        vars(module).setdefault("__path__", [])
    sys.meta_path.append(_MissingModuleFinder())


def install() -> None:
    """Makes `import liger_kernel` give this package for the rest of the process, whether or not Liger is installed.

    `use_liger_kernel=True` in transformers' and TRL's trainers then runs on warpsmith.
    """
    if sys.modules.get(_ALIAS) not in (None, sys.modules[_PACKAGE]):
        raise RuntimeError(f"{_ALIAS} is already imported, expected {_PACKAGE}.install() to come before that")
    sys.modules.update({name.replace(_PACKAGE, _ALIAS, 1): module for name, module in _modules().items()})
    is_available = getattr(sys.modules.get("transformers.utils.import_utils"), "is_liger_kernel_available", None)
    if hasattr(is_available, "cache_clear"):  # It may remember that there was none.
        is_available.cache_clear()  # type: ignore[union-attr]
