"""The built-in model shapes, for `warpsmith train` and `warpsmith bench`. They start from random weights."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch

END_OF_TEXT = 256  # Presets read bytes, and this token ends a document.


def register_own_models() -> None:
    """Lets transformers' Auto classes build and load the presets that are of no family of theirs."""
    importlib.import_module("warpsmith.hf.engram_moe")


@dataclass(frozen=True)
class Preset:
    model_type: str
    config: dict[str, Any]
    batch_size: int
    seq_len: int
    lr: float
    balance_loss: float | None = None
    #: The end of its Auto class's name.
    task: str = "CausalLM"

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        import transformers

        register_own_models()
        tokens = {"bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT}
        config = transformers.AutoConfig.for_model(self.model_type, **tokens, **self.config)
        with device:
            return getattr(transformers, f"AutoModelFor{self.task}").from_config(config, dtype=dtype)


def _decoder(layers: int, hidden: int, heads: tuple[int, int], vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
    }


def _dense(width: int) -> dict[str, Any]:
    return {"intermediate_size": width, "tie_word_embeddings": True}


def _sparse(experts: int, width: int, top: int) -> dict[str, Any]:
    return {
        "num_experts": experts,
        "moe_intermediate_size": width,
        "num_experts_per_tok": top,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    }


_TINY = _decoder(2, 128, (4, 2), END_OF_TEXT + 1)
_ENGRAM = {
    "streams": 4,
    "engram_layers": [1],
    "engram_options": {"pad_id": END_OF_TEXT, "max_ngram": 4, "tables": 2, "table_size": 4096, "table_width": 16},
}

PRESETS = {
    "tiny": Preset("llama", _TINY | _dense(384), batch_size=8, seq_len=128, lr=3e-3),
    "tiny-moe": Preset(
        "qwen3_moe", _TINY | _sparse(8, 128, 2), batch_size=8, seq_len=128, lr=3e-3, balance_loss=0.01
    ),
    "tiny-engram": Preset(
        "warpsmith_engram_moe",
        _TINY | _sparse(8, 128, 2) | _ENGRAM,
        batch_size=8,
        seq_len=128,
        lr=3e-3,
        balance_loss=0.01,
    ),
    "llama-1b": Preset(
        "llama", _decoder(16, 2048, (32, 8), 128256) | _dense(8192), batch_size=4, seq_len=4096, lr=2e-4
    ),
    "qwen3-moe-4l": Preset(
        "qwen3_moe",
        _decoder(4, 2048, (32, 4), 151936) | _sparse(128, 768, 8) | {"head_dim": 128},
        batch_size=4,
        seq_len=4096,
        lr=2e-4,
        balance_loss=0.01,
    ),
}
