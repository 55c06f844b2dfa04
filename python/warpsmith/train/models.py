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
