"""Turning adapters and checkpointing off for a reference pass, which TRL does in every step.

PEFT and transformers walk all modules many times for that, and set every adapter's `requires_grad`, which together
takes longer than the pass. A pass without gradients needs only the flags that the forwards read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from warpsmith.hf.projections import is_peft

#: A module's attributes, with the name and the new value of one.
Change = tuple[dict[str, Any], str, Any]

_ACTIVE = "_active_adapter"


def _outside_adapters(model: nn.Module) -> Iterator[Any]:
    """All modules but those that make up adapters, which are most."""
    pending: list[Any] = [model]
    while pending:
        if (module := pending.pop()) is not None:
            children = module._modules
            pending += (children["base_layer"],) if "base_layer" in children else children.values()
            yield module


def adapter_changes(model: Any, adapter_name: str | None) -> list[Change] | None:
    """Those that leave one adapter active, or none. None unless all adapters are plain LoRA, and not merged."""
    configs = getattr(model, "peft_config", {})
    if adapter_name not in (None, *configs) or any(
        type(each).__name__ != "LoraConfig" for each in configs.values()
    ):
        return None
    layers = [module for module in _outside_adapters(model) if _ACTIVE in vars(module)]
    if not layers or not all(
        is_peft(layer, type(layer).__name__) and not (layer.lora_variant or layer.merged_adapters)
        for layer in layers
    ):
        return None
    name, value = ("_disable_adapters", True) if adapter_name is None else (_ACTIVE, [adapter_name])
    return [(vars(layer), name, value) for layer in layers]


def checkpointing_changes(model: Any, gradient_checkpointing_kwargs: Any = None) -> list[Change] | None:
    """Those that turn it off. None if no module has that flag."""
    del gradient_checkpointing_kwargs  # TRL sets checkpointing up again with these. Here it stays as it was.
    name = "gradient_checkpointing"
    return [(vars(module), name, False) for module in _outside_adapters(model) if name in vars(module)] or None


@contextmanager
def changed(changes: list[Change]) -> Iterator[None]:
    before = [attributes[name] for attributes, name, _ in changes]
    try:
        for attributes, name, value in changes:
            attributes[name] = value
        yield
    finally:
        for (attributes, name, _), value in zip(changes, before, strict=True):
            attributes[name] = value
