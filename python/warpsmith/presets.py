"""The built-in model shapes, for `warpsmith train` and `warpsmith bench`. They start from random weights."""

from dataclasses import dataclass
from typing import Any

import torch

END_OF_TEXT = 256  # Presets read bytes, and this token ends a document.


@dataclass(frozen=True)
class Preset:
    model_type: str
    config: dict[str, Any]
    batch_size: int
    seq_len: int
    lr: float

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        tokens = {"bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT}
        config = AutoConfig.for_model(self.model_type, **tokens, **self.config)
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _llama(layers: int, hidden: int, mlp: int, heads: tuple[int, int], vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }


PRESETS = {
    "tiny": Preset("llama", _llama(2, 128, 384, (4, 2), END_OF_TEXT + 1), batch_size=8, seq_len=128, lr=3e-3),
    "llama-1b": Preset("llama", _llama(16, 2048, 8192, (32, 8), 128256), batch_size=4, seq_len=4096, lr=2e-4),
}
