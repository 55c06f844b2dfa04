"""Derives an operator's schema from a function's annotations, so that the two cannot drift apart.

The dispatcher takes only tensors, numbers and strings, so a record crosses it as its fields in order. As
`dataclasses` does, this compiles the code that takes records apart and rebuilds them, to spare each call a loop.
"""

from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

#: A tensor that the operator writes. Its version counter is raised.
Written = Annotated[Tensor, "written"]

_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Written: "Tensor(!)",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}
_CONVERTERS: dict[object, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def crosses_as(kind: object, take_apart: Callable[[Any], Sequence[Any]], rebuild: Callable[..., Any]) -> None:
    """For a type that is no plain record: it crosses as the parameters of `rebuild`, which `take_apart` gives."""
    _CONVERTERS[kind] = take_apart, rebuild


def crosses_as_text(kind: Any, parse: Callable[[str], Any]) -> None:
    """For constants, which may be None, that have a `text` by which `parse` looks them up."""

    def rebuild(text: str | None) -> Any:
        return text and parse(text)

    for each in (kind, kind | None):
        crosses_as(each, lambda value: (None if value is None else value.text,), rebuild)


def schema_type(kind: Any) -> str | None:
    """None for a record."""
    origin, members = get_origin(kind), get_args(kind)
    if origin in (list, Sequence) or members[1:] == (NoneType,):
        inner = schema_type(members[0])
        return inner and inner + ("?" if members[1:] else "[]")
    return "str" if origin is Literal else _TYPES.get(kind)


def annotations(function: Any) -> dict[str, Any]:
    """Those of a function's parameters, or of a record's fields."""
    return {name: kind for name, kind in get_type_hints(function, include_extras=True).items() if name != "return"}


class Signature:
    """A function's parameters as an operator's arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        #: The schema's, by name.
        self.types: dict[str, str] = {}
        self._scope: dict[str, Any] = {"_new": tuple.__new__}
        self._kinds = annotations(function)
        self._parts, self._rebuilt = self._spell(self._kinds, "", "")

    def _spell(self, kinds: dict[str, Any], prefix: str, owner: str) -> tuple[str, str]:
        """Adds these fields' arguments. Returns the code that gives them from `owner`, and the fields from them."""
        parts, rebuilt = "", ""
        for field, kind in kinds.items():
            name, value = prefix + field, owner + field
            if plain := schema_type(kind):
                self.types[name] = plain
                parts, rebuilt = f"{parts}{value}, ", f"{rebuilt}{name}, "
                continue
            take_apart, make = _CONVERTERS.get(kind, (None, kind))
            self._scope |= {f"_parts_of_{name}": take_apart, f"_make_{name}": make}
            own_parts, fields = self._spell(annotations(make), f"{name}_", f"{value}.")
            parts += f"*_parts_of_{name}({value}), " if take_apart else own_parts
            rebuilt += (
                f"_new(_make_{name}, ({fields})), " if hasattr(make, "_fields") else f"_make_{name}({fields}), "
            )
        return parts, rebuilt

    def _calling(self, target: Callable[..., Any], parameters: Iterable[str], arguments: str) -> Any:
        if self.types.keys() == self._kinds.keys():
            return target
        return eval(f"lambda {', '.join(parameters)}: _target({arguments})", self._scope | {"_target": target})

    def taking_apart(self, target: Callable[..., Any]) -> Any:
        """A function with these parameters, which hands the operator's arguments to `target`."""
        return self._calling(target, self._kinds, self._parts)

    def rebuilding(self, target: Callable[..., Any]) -> Any:
        """The reverse."""
        return self._calling(target, self.types, self._rebuilt)
