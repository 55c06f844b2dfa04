"""The model families that `patch` knows, and how it recognises their parts."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from torch import nn


class Part(Enum):
    """The value is what follows the family's prefix in the name of the part's class."""

    NORM = "RMSNorm"
    MLP = "MLP"
    ATTENTION = "Attention"
    LAYER = "DecoderLayer"
    CAUSAL_LM = "ForCausalLM"


def _no_options(_attention: Any) -> dict[str, Any]:
    return {}


def _config_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def _layer_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


@dataclass(frozen=True)
class Family:
    model_type: str
    prefix: str
    #: The keywords that the family adds to the call of its attention function.
    attention_options: Callable[[Any], dict[str, Any]] = _no_options
    #: Each head of q and k is normalised before it is rotated.
    normalises_qk: bool = False

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def modeling(self) -> ModuleType:
        return sys.modules[self.module_name]


FAMILIES = (
    Family("llama", "Llama"),
    Family("mistral", "Mistral", _config_window),
    Family("qwen2", "Qwen2", _layer_window),
    Family("qwen3", "Qwen3", _layer_window, normalises_qk=True),
)

_PARTS = {(family.module_name, family.prefix + part.value): (family, part) for family in FAMILIES for part in Part}


_DECODER = "attention_mask position_ids cache"
# The parameters of each stock forward, after self. A forward with others may compute something else.
_PARAMETERS = {
    Part.NORM: "hidden_states",
    Part.MLP: "x",
    Part.ATTENTION: "hidden_states position_embeddings attention_mask cache kwargs",
    Part.LAYER: f"hidden_states {_DECODER} use_cache position_embeddings kwargs",
    Part.CAUSAL_LM: f"input_ids {_DECODER} inputs_embeds labels use_cache logits_to_keep kwargs",
}


@dataclass(frozen=True)
class Site:
    """A module that is recognised."""

    family: Family
    part: Part
    #: Those of its stock forward. Earlier releases of transformers call the cache `past_key_values`.
    parameters: tuple[str, ...]


def recognise(module: nn.Module) -> Site | None:
    """Goes by the class that defines the module's `forward`, so a subclass with its own is not recognised."""
    owner: Any = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    found = _PARTS.get((owner.__module__, owner.__name__))
    # Another library may have replaced the class's forward.
    if found is None or getattr(owner.forward, "__module__", None) != owner.__module__:
        return None
    family, part = found
    parameters = tuple(inspect.signature(owner.forward).parameters)[1:]
    known = " ".join(parameters).replace("past_key_values", "cache") == _PARAMETERS[part]
    return Site(family, part, parameters) if known else None
