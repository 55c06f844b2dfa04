"""Recognises a module as a part of a known family."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from warpsmith.hf.families import FAMILIES, Family, Part
from warpsmith.recipes.recipe import Recipe

_PARTS = {
    (family.module_name, family.prefix + name): (family, part)
    for family in FAMILIES
    for part in Part
    if (name := family.class_names.get(part, part.value))
}

_DECODER = "attention_mask position_ids cache"
_CAUSAL_LM = f"input_ids {_DECODER} inputs_embeds labels use_cache"
# The parameters of each part's stock forwards, after self. A forward with others may compute something else.
_PARAMETERS = {
    Part.NORM: ["hidden_states"],
    Part.MLP: ["x"],
    Part.ATTENTION: ["hidden_states position_embeddings attention_mask cache kwargs"],
    Part.ROUTER: ["hidden_states"],
    Part.EXPERTS: ["hidden_states top_k_index top_k_weights", "hidden_states router_indices routing_weights"],
    Part.SPARSE_BLOCK: ["hidden_states"],
    Part.LAYER: [
        f"hidden_states {_DECODER} use_cache position_embeddings kwargs",
        f"hidden_states position_embeddings {_DECODER} kwargs",
    ],
    Part.CAUSAL_LM: [
        f"{_CAUSAL_LM} logits_to_keep kwargs",
        f"{_CAUSAL_LM} output_router_logits logits_to_keep kwargs",
    ],
}


@dataclass(frozen=True)
class Site:
    """A module that is recognised."""

    family: Family
    part: Part
    #: Those of its stock forward. Earlier releases of transformers call the cache `past_key_values`.
    parameters: tuple[str, ...]
    #: That of its matmuls, if they are quantized.
    recipe: Recipe | None = None
    #: Whether `rope` may stand in for the stock rotation.
    rotates: bool = True

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All of a call's arguments as keywords, since their order differs between families and releases."""
        names = [name for name in self.parameters if name != "kwargs"]
        if len(args) > len(names):
            raise TypeError(f"forward() got {len(args)} positional arguments, expected at most {len(names)}")
        return dict(**{names[index]: value for index, value in enumerate(args)}, **kwargs)


def inherited_part(module: nn.Module) -> Part | None:
    """The part that the module is or derives from, whatever its `forward`."""
    found = (_PARTS.get((cls.__module__, cls.__name__)) for cls in type(module).__mro__)
    return next((pair[1] for pair in found if pair), None)


def recognise(module: nn.Module) -> Site | None:
    """Goes by the class that defines the module's `forward`, so a subclass with its own is not recognised."""
    owner: Any = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    found = _PARTS.get((owner.__module__, owner.__name__))
    # Another library may have replaced the class's forward.
    if found is None or getattr(owner.forward, "__module__", None) != owner.__module__:
        return None
    family, part = found
    parameters = tuple(inspect.signature(owner.forward).parameters)[1:]
    known = " ".join(parameters).replace("past_key_values", "cache") in _PARAMETERS[part]
    return Site(family, part, parameters) if known else None
