"""The compiled library's entry points, which are what a plug-in's functions stand in for."""

from collections.abc import Mapping
from typing import NamedTuple

from warpsmith._core.entries import ENTRIES


class Entry(NamedTuple):
    name: str
    #: The type of each argument by its name, in order.
    parameters: Mapping[str, str]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}: {kind}' for name, kind in self.parameters.items())})"


def entries() -> dict[str, Entry]:
    """Every entry, by name."""
    return {name: Entry(name, dict(parameters)) for name, parameters in ENTRIES.items()}
