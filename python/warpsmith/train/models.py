"""Loads the model and the tokenizer of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from warpsmith.presets import END_OF_TEXT, PRESETS, register_own_models
from warpsmith.usage import UsageError


@contextmanager
def _loading(flag: str, name: str, expected: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"could not load {flag} {name!r}, expected {expected}: {cause}") from None


def _byte_tokenizer() -> Any:
    """A real tokenizer whose ids are UTF-8 bytes, so that a preset's checkpoint works with any pipeline."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    ending = "<|endoftext|>"
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {ending: END_OF_TEXT}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=ending)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    if name == "bytes" or name in PRESETS:
        return _byte_tokenizer()
    register_own_models()
    expected = "a Hub name or a folder with a tokenizer (--tokenizer names another, or 'bytes')"
    with _loading("the tokenizer of", name, expected):
        tokenizer = AutoTokenizer.from_pretrained(name)
        # Without its files, a tokenizer of the model's class may load empty.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    return tokenizer


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    if name in PRESETS:
        return PRESETS[name].build(device, dtype)
    register_own_models()
    with _loading("--model", name, f"a Hub name, a folder or a preset ({', '.join(PRESETS)})"):
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise ValueError("there is no such folder")
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, with tied weights under their first name alone."""
    weights = model.state_dict(keep_vars=True)
    names = {id(weight): name for name, weight in reversed(weights.items())}
    return {name: weight for name, weight in weights.items() if names[id(weight)] == name}


def set_weight(model: torch.nn.Module, name: str, weight: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, weight)


def _to_meta(_module: Any, _name: str, parameter: torch.nn.Parameter) -> Any:
    return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def empty_model(config: Any, generation_config: Any, dtypes: dict[str, torch.dtype], device: torch.device) -> Any:
    """A model whose `named_weights` are unset, and have these dtypes. Its other buffers are worked out as usual."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"transformers makes no model from a {type(config).__name__} alone, which sharding needs")
    with torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta):
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype)
    model.generation_config = generation_config
    weights, made = model.state_dict(keep_vars=True), dict[int, torch.Tensor]()
    if strangers := dtypes.keys() - weights.keys():
        raise UsageError(f"a {type(model).__name__} made from its config has no {min(strangers)}")
    for name, old in weights.items():
        if name in dtypes:
            new = torch.empty_like(old, dtype=dtypes[name], device=device)
            made[id(old)] = (
                torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
            )
        elif id(old) not in made:
            raise UsageError(f"a {type(model).__name__} made from its config has {name}, and the weights do not")
        set_weight(model, name, made[id(old)])
    return model


def set_balance_loss(model: Any, weight: float | None) -> dict[str, Any]:
    """Returns the keywords that turn the loss on or off in a call. None leaves that to the model's config.

    The config is not changed: with router logits always on, transformers could not generate from a checkpoint.
    """
    if weight is None:
        return {}
    if not hasattr(model, "router_aux_loss_coef"):
        if weight == 0:
            return {}
        raise UsageError(f"--balance-loss is {weight}, but {type(model).__name__} has no balance loss")
    model.router_aux_loss_coef = weight
    return {"output_router_logits": weight > 0}
