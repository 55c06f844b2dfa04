"""Setting and removing the fused forwards of one model."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from warpsmith.hf import forwards, guards
from warpsmith.hf.families import FAMILIES, Part, recognise

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS: dict[Part, Callable[..., Any]] = {
    Part.NORM: forwards.norm,
    Part.MLP: forwards.mlp,
    Part.ATTENTION: forwards.attention,
    Part.LAYER: forwards.layer,
    Part.CAUSAL_LM: forwards.causal_lm,
}


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    return list(model.modules())


def patch(model: Model, precision: str = "bf16") -> Model:
    """Makes this instance, and no other, run on warpsmith's kernels. Returns it.

    Parameters, state-dict keys and what the model computes stay as they are, with one exception: in training
    mode, a call with labels returns None for the logits unless it passes `skip_logits=False`. Whatever is not
    recognised is left alone; `patch_report` says what and why.

    `precision="bf16"` means no quantization: the model keeps its dtype, be that bf16, fp16 or fp32.
    """
    if precision != "bf16":
        raise ValueError(f"patch: precision is {precision!r}, expected 'bf16'")
    modules = _modules(model)
    for module in modules:
        if (site := recognise(module)) and "forward" not in vars(module):
            module.forward = guards.PatchedForward(_FORWARDS[site.part], module, site)
    if not any(map(guards.is_patched, modules)):
        known = ", ".join(family.prefix for family in FAMILIES)
        message = f"warpsmith.patch left all of this {type(model).__name__} as it is; it knows {known}"
        warnings.warn(message, stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`. Returns the model."""
    for module in _modules(model):
        if guards.is_patched(module):
            del module.forward
    return model
