"""Setting and removing the fused forwards of one model."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from torch import nn

from warpsmith.hf import binding, brief, clients, guards, parts, stored, trainer, trl, walks
from warpsmith.hf.forwards import attention, backbone, balance, causal_lm, decoder, hyper, norms, quantized, sparse
from warpsmith.hf.parts import Part
from warpsmith.hf.precisions import quantized_modules, require_quantizable
from warpsmith.hf.sites import Site, inherited_part, is_of_known_family, recognise
from warpsmith.layers.keeping import Memory
from warpsmith.layers.recipe import Recipe, resolve
from warpsmith.layers.reuse import forget_casts

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS: dict[type[parts.Kind], Callable[..., Any]] = {
    parts.Norm: norms.norm,
    parts.LayerNorm: norms.layer_norm,
    parts.Mlp: decoder.mlp,
    parts.Attention: attention.attention,
    parts.Rotating: attention.rotating,
    parts.Router: sparse.router,
    parts.Experts: sparse.experts,
    parts.Block: sparse.block,
    parts.SharingBlock: sparse.sharing_block,
    parts.InputWeightedBlock: sparse.input_weighted_block,
    parts.Layer: decoder.layer,
    parts.HyperConnection: hyper.mixer,
    parts.HyperHead: hyper.mixer,
    parts.HyperLayer: hyper.layer,
    parts.Backbone: backbone.backbone,
    parts.Loss: causal_lm.causal_lm,
}

#: What each name in `leave` keeps stock.
_LEAVES: dict[str, tuple[Part, ...]] = {
    "rms_norm": (Part.NORM,),
    "layer_norm": (Part.LAYER_NORM,),
    "rope": (Part.ATTENTION,),
    "mlp": (Part.MLP,),
    "experts": (Part.EXPERTS, Part.ROUTER, Part.SPARSE_BLOCK),
    "mhc": (Part.HYPER_CONNECTION,),
    "plan": (Part.BACKBONE,),
    "graphs": (),
    "loss": (Part.CAUSAL_LM,),
}


def forward(module: Any, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    """That of every recognised module. A forward that has been set on its class since is not skipped."""
    stock = type(module).forward
    if brief.is_left_to_compiler(module, site, args, kwargs):
        return stock(module, *args, **kwargs)
    if site.kind.takes is not None and not site.describes(stock, module):
        return stock(module, *args, **kwargs)
    return _FORWARDS[type(site.kind)](module, site, *args, **kwargs)


def _check_memory(memory: Any) -> None:
    is_size = isinstance(memory, int | float) and not isinstance(memory, bool) and memory >= 0
    if not is_size and memory != "auto":
        raise ValueError(f'patch: memory is {memory!r}, expected "auto" or a number of GiB, 0 or more')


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


def _sites(modules: list[nn.Module]) -> dict[nn.Module, Site]:
    """Those with a replacement. PyTorch's own layer norm counts only within a module of a known family."""
    within: set[nn.Module] = set()
    for module in modules:
        if module not in within and is_of_known_family(module):
            within.update(module.modules())
    sites = {module: site for module in modules if module in within and (site := recognise(module))}
    return {module: site for module, site in sites.items() if type(site.kind) in _FORWARDS}


def _under_heads(sites: dict[nn.Module, Site], modules: list[nn.Module], left: set[Part]) -> dict[nn.Module, Site]:
    """Tells the backbones of the losses that are not ours, which may read padding and would not say so."""
    losses = [module for module in modules if inherited_part(module) is Part.CAUSAL_LM]
    are_ours = all(loss in sites and Part.CAUSAL_LM not in left and binding.is_free(loss) for loss in losses)
    tasks = {cls.__name__.rpartition("For")[2] for each in set(map(type, modules)) for cls in each.__mro__}
    reads_all = not are_ours or bool(tasks & {"TokenClassification", "QuestionAnswering"})

    def told(site: Site) -> Site:
        kind = parts.Backbone(
            compacts=site.kind.compacts and not reads_all, is_pooled="SequenceClassification" in tasks
        )
        return dataclasses.replace(site, kind=kind)

    return {module: told(site) if isinstance(site.kind, parts.Backbone) else site for module, site in sites.items()}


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
    memory: Memory = 0,
) -> Model:
    """Makes this instance, and no other, run on warpsmith's kernels. Returns it.

    Parameters, state-dict keys and what the model computes stay as they are. A call with labels makes its logits
    only if they are read. Whatever is not recognised is left alone; `patch_report` says what and why.

    `precision="bf16"` means no quantization: the model keeps its dtype, be that bf16, fp16 or fp32. Any other
    casts the operands of the projections and the experts, except in the decoder layers that `bf16_layers` indexes.
    By default those are the recipe's share of the last ones. `quantize_head` adds the head, within the fused loss.

    Under the model's gradient checkpointing, `memory` is the GiB in which layers may keep results rather than
    replay them, or "auto" for what is free at each batch. The gradients have the same bits.

    `leave` names parts that stay stock, out of "rms_norm", "layer_norm", "rope", "mlp", "experts", "mhc",
    "plan", "graphs" and "loss". Patching again replaces these choices.
    """
    recipe, modules = resolve("patch", precision), _modules(model)
    left = _parts_to_leave(leave)
    _check_memory(memory)
    bf16_layers = list(bf16_layers) if isinstance(bf16_layers, Iterable) else bf16_layers
    in_recipe = quantized_modules(modules, recipe, bf16_layers, quantize_head)
    sites = _sites(modules)
    if sites and recipe is not None:
        require_quantizable(model, in_recipe, recipe, left)
    if sites:
        _drop_hub_kernels(modules)
    unpatch(model)
    sites = _under_heads(sites, modules, left)
    for module in modules:
        if not binding.is_free(module):
            continue
        if (site := sites.get(module)) and site.kind.part in left:
            vars(module)[guards.LEFT_MARK] = True
        elif site:
            own_recipe = recipe if module in in_recipe else None
            site = dataclasses.replace(site, recipe=own_recipe, memory=memory, graphs="graphs" not in leave)
            binding.install(module, forward, site)
            if site.kind.part is Part.CAUSAL_LM:
                balance.balanced_forward(module, site)  # Ready for torch.compile.
                binding.set_method(module, brief.generate)
                binding.set_method(module, brief.get_compiled_call)
        elif module in in_recipe and type(module) is nn.Linear:
            binding.install(module, decoder.projection, recipe)
        elif stored.is_fp8_linear(module):
            binding.install(module, quantized.linear, recipe if module in in_recipe else None)
    quantized.guard_dtypes(modules)
    quantized.tell_trainers(modules)
    options = {
        "precision": precision,
        "bf16_layers": bf16_layers,
        "quantize_head": quantize_head,
        "leave": tuple(leave),
        "memory": memory,
    }
    trl.connect(clients.note_choices(modules, options), patch)
    trainer.connect()
    walks.quicken(model)
    if not any(binding.installed(module) or guards.LEFT_MARK in vars(module) for module in modules):
        known = "warpsmith.hf.families.FAMILIES lists the families that it knows"
        message = f"warpsmith.patch left all of this {type(model).__name__} as it is; {known}"
        warnings.warn(message, stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`. Returns the model."""
    for module in (modules := _modules(model)):
        vars(module).pop(guards.LEFT_MARK, None)
        clients.forget_choices(module)
        binding.remove(module)
    quantized.guard_dtypes(modules)
    quantized.tell_trainers(modules)
    forget_casts(model.parameters())
    return model
