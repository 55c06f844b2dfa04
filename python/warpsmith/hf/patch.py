"""Setting and removing the fused forwards of one model."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from torch import nn

from warpsmith.hf import binding, guards
from warpsmith.hf.families import FAMILIES, Part
from warpsmith.hf.forwards import attention, causal_lm, decoder, sparse
from warpsmith.hf.precisions import quantized_modules
from warpsmith.hf.sites import recognise
from warpsmith.recipes.recipe import Recipe, resolve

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


#: What each name in `leave` keeps stock. The rotation is no module of its own.
_LEAVES = {
    "rms_norm": (Part.NORM,),
    "layer_norm": (),
    "rope": (),
    "mlp": (Part.MLP,),
    "experts": (Part.EXPERTS, Part.ROUTER, Part.SPARSE_BLOCK),
    "loss": (Part.CAUSAL_LM,),
}


def _parts_to_leave(leave: Collection[str]) -> set[Part]:
    if isinstance(leave, str) or not isinstance(leave, Collection):
        raise TypeError(f"patch: leave is {leave!r}, expected a collection of names")
    for name in leave:
        if name not in _LEAVES:
            raise ValueError(f"patch: leave has {name!r}, expected names out of {', '.join(map(repr, _LEAVES))}")
    return {part for name in leave for part in _LEAVES[name]}


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    return list(model.modules())


def _drop_hub_kernels(modules: list[Any]) -> None:
    """Later releases of transformers load with them on, and set those modules' forwards at every change of mode."""
    for module in modules:
        if getattr(module, "use_kernels", False) and hasattr(module, "reset_kernels"):
            module.reset_kernels()


def patch(
    model: Model,
    precision: str | Recipe = "bf16",
    *,
    bf16_layers: Iterable[int] | None = None,
    quantize_head: bool = False,
    leave: Collection[str] = (),
) -> Model:
    """Makes this instance, and no other, run on warpsmith's kernels. Returns it.

    Parameters, state-dict keys and what the model computes stay as they are, with one exception: in training
    mode, a call with labels returns None for the logits unless it passes `skip_logits=False`. Whatever is not
    recognised is left alone; `patch_report` says what and why.

    `precision="bf16"` means no quantization: the model keeps its dtype, be that bf16, fp16 or fp32. Any other
    casts the operands of the projections and the experts, except in the decoder layers that `bf16_layers` indexes.
    By default those are the recipe's share of the last ones. `quantize_head` adds the head, within the fused loss.

    `leave` names parts that stay stock, out of "rms_norm", "layer_norm", "rope", "mlp", "experts" and "loss".
    Patching again replaces these choices.
    """
    recipe, modules = resolve("patch", precision), _modules(model)
    left = _parts_to_leave(leave)
    quantized = quantized_modules(modules, recipe, bf16_layers, quantize_head)
    sites = {module: site for module in modules if (site := recognise(module))}
    if sites:
        _drop_hub_kernels(modules)
    unpatch(model)
    for module in modules:
        if not binding.is_free(module):
            continue
        if (site := sites.get(module)) and site.part in left:
            vars(module)[guards.LEFT_MARK] = True
        elif site:
            site = dataclasses.replace(
                site, recipe=recipe if module in quantized else None, rotates="rope" not in leave
            )
            binding.install(module, _FORWARDS[site.part], site)
        elif module in quantized and type(module) is nn.Linear:
            binding.install(module, decoder.projection, recipe)
    if not any(guards.is_patched(module) or guards.LEFT_MARK in vars(module) for module in modules):
        known = ", ".join(family.prefix for family in FAMILIES)
        message = f"warpsmith.patch left all of this {type(model).__name__} as it is; it knows {known}"
        warnings.warn(message, stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`. Returns the model."""
    for module in _modules(model):
        vars(module).pop(guards.LEFT_MARK, None)
        binding.remove(module)
    return model
