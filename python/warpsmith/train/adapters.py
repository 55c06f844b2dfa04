"""LoRA, through PEFT. The adapters sit inside the model, and PEFT's wrapper only loads, saves and merges them."""

from pathlib import Path
from typing import Any

import torch

from warpsmith.train.models import Source, loading
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError


def inject(model: Any, config: Any) -> Any:
    """Returns the wrapper."""
    from peft import get_peft_model

    base = config.base_model_name_or_path
    model.name_or_path = base  # PEFT records this.
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"--lora does not fit this {type(model).__name__}: {error}") from None


def load_adapter(model: Any, name: str, trains: bool) -> Any:
    from peft import PeftModel

    with loading("the adapter", name, "PEFT's files for its base model"):
        try:
            return PeftModel.from_pretrained(
                model, name, is_trainable=trains, torch_device="cpu", strict_adapter_check="error"
            )
        except RuntimeError as error:  # Shapes that differ, or tensors that are missing or have no place.
            raise ValueError(" ".join(str(error).split()[:40])) from None


def adapt(model: Any, source: Source, settings: Settings) -> Any:
    """Gives the model the source's adapters or new ones. Returns the wrapper, or None with no `--lora`."""
    if not settings.lora:
        return None
    from peft import LoraConfig

    base = str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base
    if source.adapter:
        wrapper = load_adapter(model, source.adapter, trains=True)
        wrapper.active_peft_config.base_model_name_or_path = base
        return wrapper
    targets = [] if settings.lora_targets == ["all-linear"] else settings.lora_targets or []
    stacks = [f".{name}" for name, weight in model.named_parameters() if weight.dim() > 2]
    on_experts = [name for name in targets if any(each.endswith(f".{name}") for each in stacks)]
    config = LoraConfig(
        r=settings.lora,
        lora_alpha=settings.lora_alpha or 2 * settings.lora,
        target_modules=targets or "all-linear",
        target_parameters=on_experts or None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    )
    wrapper = inject(model, config)
    adapted = [f".{name}" for name in (*wrapper.targeted_module_names, *wrapper.targeted_parameter_names)]
    # PEFT takes the names of separate experts' modules out of its config, and adapts the stacked weights.
    for name in sorted(set(targets) & set(wrapper.active_peft_config.target_modules or ())):
        if not any(each.endswith(f".{name}") for each in adapted):
            raise UsageError(f"--lora-targets has {name!r}, which names nothing in this {type(model).__name__}")
    return wrapper


def adapter_weights(wrapper: Any) -> dict[str, torch.Tensor]:
    """Whole, on the host. Every rank calls this."""
    weights = {name: weight.detach() for name, weight in wrapper.named_parameters() if weight.requires_grad}
    return {name: (x.full_tensor() if hasattr(x, "full_tensor") else x).cpu() for name, x in weights.items()}


def write_adapter(wrapper: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    wrapper.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # A model card with every field blank.
