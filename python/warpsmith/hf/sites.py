"""Recognises a module as a part of a known family."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.hf import checkpointing, guards
from warpsmith.hf.families import FAMILIES
from warpsmith.hf.parts import Experts, Kind, LayerNorm, Norm, Part
from warpsmith.hf.stored import FP8_HOME
from warpsmith.layers.keeping import Memory
from warpsmith.layers.recipe import Recipe

_KINDS: dict[tuple[str, str], Kind] = {
    (family.module_name, name): kind for family in FAMILIES for name, kind in family.classes.items()
} | {(nn.LayerNorm.__module__, nn.LayerNorm.__name__): LayerNorm(), (FP8_HOME, "FP8Experts"): Experts()}
_FAMILY_MODULES = {family.module_name for family in FAMILIES}


@dataclass(frozen=True)
class Site:
    """A module that is recognised."""

    #: That of the Python module that defines it.
    module_name: str
    kind: Any
    #: Those of its stock forward. Earlier releases of transformers call the cache `past_key_values`.
    parameters: tuple[str, ...]
    #: That of its matmuls, if they are quantized.
    recipe: Recipe | None = None
    #: Whether activation checkpointing is up to its forward.
    checkpoints: bool = False
    #: What the checkpointed layers of a backbone may keep.
    memory: Memory = 0.0
    #: Whether the small layers of a backbone may run as CUDA graphs.
    graphs: bool = True

    @property
    def modeling(self) -> ModuleType:
        return sys.modules[self.module_name]

    def describes(self, forward: Any, module: nn.Module) -> bool:
        """Whether a module's class still has the forward, and a norm's the helper, that were recognised."""
        helper = getattr(type(module), "_norm", forward) if type(self.kind) is Norm else forward
        return guards.is_known(forward) and guards.is_known(helper) and forward.__module__ == self.module_name

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All of a call's arguments as keywords, since their order differs between families and releases."""
        names = [name for name in self.parameters if name != "kwargs"]
        if len(args) > len(names):
            raise TypeError(f"forward() got {len(args)} positional arguments, expected at most {len(names)}")
        return dict(**{names[index]: value for index, value in enumerate(args)}, **kwargs)

    def only_argument(self, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
        if len(args) == 1 and not kwargs:
            return args[0]
        if args or tuple(kwargs) != self.parameters:
            given = f"{len(args)} positional arguments and {list(kwargs)}"
            raise TypeError(f"forward() got {given}, expected {self.parameters[0]} alone")
        return kwargs[self.parameters[0]]


def site_of(module: Any) -> Site:
    """That of a module which `guards.is_patched`."""
    site: Site = module.__dict__["forward"].args[1]
    return site


def is_of_known_family(module: nn.Module) -> bool:
    return any(cls.__module__ in _FAMILY_MODULES for cls in type(module).__mro__)


def inherited_part(module: nn.Module) -> Part | None:
    """The part that the module is or derives from, whatever its `forward`."""
    found = (_KINDS.get((cls.__module__, cls.__name__)) for cls in type(module).__mro__)
    return next((kind.part for kind in found if kind), None)


@functools.cache
def _measured_norm(cls: Any, methods: tuple[Callable[..., Any], ...], kind: Norm) -> Norm | None:
    """A norm's offset, rounding and name for epsilon, from what it makes of one row. None if it is no RMS norm.

    A norm that rounds before its weight multiplies returns the weight's wider dtype.
    """
    # With an epsilon of 11, the row's root mean square is 4.
    row = torch.tensor([[1.0, 3.0]], dtype=torch.bfloat16, device="cpu")
    weight = torch.tensor([4.0, 8.0], dtype=torch.float32, device="cpu")
    for eps_name in ("variance_epsilon", "eps"):
        bare = object.__new__(cls)
        vars(bare).update({eps_name: 11.0}, weight=weight, with_scale=True)
        try:
            result = methods[0](bare, row)
        except AttributeError:
            continue
        # The last is a norm with no weight.
        for offset, expected in ((0.0, [1.0, 6.0]), (1.0, [1.25, 6.75]), (0.0, [0.25, 0.75])):
            if result.tolist() == [expected]:
                casting = "gemma" if result.dtype == row.dtype else "llama"
                return dataclasses.replace(kind, offset=offset, casting=casting, eps_name=eps_name)
    return None


def _defines_forward(cls: Any) -> bool:
    if (forward := vars(cls).get("forward")) is None:
        return False
    return not (checkpointing.is_wrapper(forward) and forward.__wrapped__ is super(cls, cls).forward)


def recognise(module: nn.Module) -> Site | None:
    """Goes by the class that defines the module's `forward`, so a subclass with its own is not recognised."""
    owner: Any = next(cls for cls in type(module).__mro__ if _defines_forward(cls))
    kind = _KINDS.get((owner.__module__, owner.__name__))
    # Another library may have replaced the class's forward.
    if kind is None or not guards.is_known(owner.forward) or owner.forward.__module__ != owner.__module__:
        return None
    parameters = tuple(inspect.signature(owner.forward).parameters)[1:]
    if not kind.knows({name.replace("past_key_values", "cache") for name in parameters}):
        return None
    if isinstance(kind, Norm):
        helper: Any = getattr(owner, "_norm", None)
        is_inherited = getattr(type(module), "_norm", None) is helper
        kind = _measured_norm(owner, (owner.forward, helper), kind) if is_inherited else None
    checkpoints = checkpointing.is_wrapper(type(module).forward)
    return None if kind is None else Site(owner.__module__, kind, parameters, checkpoints=checkpoints)
