"""Setting and removing the fused forwards of one model."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from warpsmith.hf import guards
from warpsmith.hf.families import FAMILIES, Part
from warpsmith.hf.forwards import attention, causal_lm, decoder, sparse
from warpsmith.hf.sites import recognise

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS: dict[Part, Callable[..., Any]] = {
    Part.NORM: decoder.norm,
    Part.MLP: decoder.mlp,
    Part.ATTENTION: attention.attention,
    Part.ROUTER: sparse.router,
    Part.EXPERTS: sparse.experts,
    Part.SPARSE_BLOCK: sparse.block,
    Part.LAYER: decoder.layer,
    Part.CAUSAL_LM: causal_lm.causal_lm,
}


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    return list(model.modules())


def _drop_hub_kernels(modules: list[Any]) -> None:
    """Later releases of transformers load with them on, and set those modules' forwards at every change of mode."""
    for module in modules:
        if getattr(module, "use_kernels", False) and hasattr(module, "reset_kernels"):
            module.reset_kernels()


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
    sites = {module: site for module in modules if (site := recognise(module))}
    if sites:
        _drop_hub_kernels(modules)
    for module, site in sites.items():
        if "forward" not in vars(module):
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
