"""When a backbone may plan its forward pass. As in `guards`, each function returns the obstacle, or None."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from warpsmith.hf import guards, parts
from warpsmith.hf.projections import is_peft
from warpsmith.hf.sites import Site, site_of

#: The homes of hooks that neither read a mask nor mind how many tokens there are.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "torch.distributed.fsdp.")
#: transformers' mask builders, and the attribute of the config that has each one's window or chunk.
BUILDERS = {
    "create_causal_mask": {},
    "create_sliding_window_causal_mask": {"window": "sliding_window"},
    "create_chunked_causal_mask": {"chunk": "attention_chunk_size"},
}


def _has_other_hooks(hooks: dict[int, Any], *harmless: str) -> bool:
    homes = _HARMLESS_HOOKS + harmless
    return bool(hooks) and not all(getattr(hook, "__module__", "").startswith(homes) for hook in hooks.values())


def is_flash(config: Any) -> bool:
    return "flash" in config._attn_implementation


def attentions(layers: Sequence[Any]) -> list[Any]:
    return [layer._modules["self_attn"] for layer in layers if "self_attn" in layer._modules]


def _function_obstacle(config: Any, site: Site) -> str | None:
    """Why the model's attention function may do something else than attention, such as reach other ranks."""
    name, modeling = config._attn_implementation, site.modeling
    if name not in ("sdpa", "eager") and not (name and is_flash(config) and "paged" not in name):
        return f"its attention implementation is {name!r}"
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, modeling.eager_attention_forward)
    modes = (torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack()))
    is_intercepted = any(type(mode).__name__ != "DeviceContext" for mode in modes)
    is_swapped = F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    return (
        "its attention function is replaced"
        if is_intercepted or is_swapped or not guards.is_known(function)
        else None
    )


def _mask_maker_obstacle(backbone: Any, site: Site) -> str | None:
    """Why the masks may be others than transformers' own."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    if not guards.is_stock_class(backbone):
        return "is of a class whose forward was replaced"
    name, makers = backbone.config._attn_implementation, [getattr(site.modeling, each, None) for each in BUILDERS]
    if name in ALL_MASK_ATTENTION_FUNCTIONS._global_mapping:
        makers.append(ALL_MASK_ATTENTION_FUNCTIONS[name])
    return (
        None if all(each is None or guards.is_known(each) for each in makers) else "its mask function is replaced"
    )


def _mask_reader_obstacle(module: Any, shows_weights: bool) -> str | None:
    """For a module that is handed the mask."""
    if module._compiled_call_impl is not None:
        return "is compiled by itself"
    if guards.has_foreign_forward(module) or not guards.is_stock_class(module):
        return "has a forward of its own"
    with_kwargs = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    if with_kwargs[0] or with_kwargs[1] or (shows_weights and module._forward_hooks):
        hooks = module._forward_pre_hooks | module._forward_hooks
        if _has_other_hooks(hooks, "warpsmith.distributed."):
            return "has a hook that may read the mask or the attention weights"
    return None


def plan_obstacle(backbone: Any, site: Site) -> str | None:
    """Why the layers must get transformers' masks."""
    config = backbone.config
    if obstacle := _function_obstacle(config, site) or _mask_maker_obstacle(backbone, site):
        return obstacle
    is_eager = config._attn_implementation == "eager"
    for layer in backbone.layers._modules.values():
        if obstacle := _mask_reader_obstacle(layer, False):
            return f"a layer {obstacle}"
        if (module := layer._modules.get("self_attn")) is None:
            continue
        if not (guards.is_patched(module) and isinstance(site_of(module).kind, parts.Attention | parts.Rotating)):
            return "a layer's attention is not patched"
        if obstacle := _mask_reader_obstacle(module, is_eager):
            return f"a layer's attention {obstacle}"
        if module.training and module.__dict__.get(getattr(site_of(module).kind, "dropout", "attention_dropout")):
            return "its attention has dropout"
        if not module.__dict__.get("is_causal", True):
            return "its attention is not causal"
    return None


def called_within(*modules: Any) -> list[Any]:
    """These and all inside them that a call may reach. Most of what is inside a LoRA layer is never called."""
    found = [module for module in modules if module is not None]
    for module in found:
        if not (children := module._modules):
            continue
        if (is_peft(module, "Linear") or is_peft(module, "Linear4bit")) and not module.lora_variant:
            by_adapter = [children[name]._modules for name in ("lora_A", "lora_B", "lora_dropout")]
            found += [each[name] for name in module.active_adapters for each in by_adapter if name in each]
            found.append(children["base_layer"])
        else:
            found += [child for child in children.values() if child is not None]
    return found


def token_modules(backbone: Any, layers: Iterable[Any]) -> list[Any]:
    """Those that would get the live tokens alone, in these of a backbone's layers and after them."""
    return called_within(*layers, backbone._modules.get("norm"))


def compaction_obstacle(site: Site, modules: Sequence[Any]) -> str | None:
    """Why a backbone's layers must get the padding too, given its `token_modules`."""
    if not site.kind.compacts:
        return "its layers or the model's loss need whole rows"
    if guards.has_global_hooks():
        return "a global hook would see other shapes"
    for module in filter(guards.may_be_changed, modules):
        hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
        if any(hooks) and any(map(_has_other_hooks, hooks)):
            return f"a hook on a {type(module).__name__} would see other shapes"
        if guards.has_foreign_forward(module):
            return f"a {type(module).__name__} has a forward of its own"
    classes: set[Any] = set(map(type, modules))
    unknown = (
        cls for cls in classes if not (guards.is_known(cls.forward) or cls.__module__.startswith("warpsmith."))
    )
    return next((f"a {cls.__name__} may need whole rows" for cls in unknown), None)


def sharing_obstacle(backbone: Any, modules: Sequence[Any]) -> str | None:
    """Why rows that begin alike may still differ there."""
    for module in (embedding := called_within(backbone.embed_tokens)):
        hooks = (
            module._forward_pre_hooks | module._forward_hooks | module._backward_hooks | module._backward_pre_hooks
        )
        others = {
            key: hook for key, hook in hooks.items() if getattr(hook, "__name__", "") != "make_inputs_require_grads"
        }
        if _has_other_hooks(others) or guards.has_foreign_forward(module) or not guards.is_stock_class(module):
            return "its embeddings may be changed"
    for module in (*embedding, *modules):
        drops = isinstance(module, nn.Dropout) and module.p > 0
        if module.training and (drops or module.__dict__.get("jitter_noise")):
            return "its layers draw random numbers"
    return None
