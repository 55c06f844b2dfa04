"""The jobs that people run: padded or packed chats, long rows, adapters and TRL's trainers, on real shapes."""

import importlib
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import pad_sequence

from warpsmith.bench.step import Batch
from warpsmith.presets import PRESETS, Preset

_IGNORED = -100
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*_ATTENTION, "gate_proj", "up_proj", "down_proj"]


def qwen3(hidden: int) -> Preset:
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 151936, "head_dim": 128}
    counts = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    return replace(PRESETS["llama-1b"], model_type="qwen3", config=sizes | counts | {"tie_word_embeddings": True})


_WIDER = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
_LLAMA_8B = replace(PRESETS["llama-1b"], config=PRESETS["llama-1b"].config | _WIDER)
_GPT_OSS = replace(_LLAMA_8B, model_type="gpt_oss", config={"num_hidden_layers": 4, "num_local_experts": 32})


@dataclass(frozen=True)
class Job:
    model: Preset
    #: Rows of this many tokens, or with None chats of a log-normal length whose first part has no labels.
    rows: int
    tokens: int | None = None
    #: The chats lie in one row, and are not padded.
    is_packed: bool = False
    checkpoints: bool = False
    #: That of the adapters, if there are any.
    rank: int = 0
    dropout: float = 0.0
    is_4bit: bool = False
    #: The one of TRL's that runs it, on texts of its own. "" is transformers' own.
    trainer: Literal["", "SFT", "DPO", "KTO", "GRPO", "Reward", None] = None
    #: It runs with `memory="auto"` too.
    with_auto: bool = False
    #: The median length of a chat.
    median: int = 512

    @property
    def suits_sdpa(self) -> bool:
        """Whether the stock attention would get no dense mask."""
        return self.tokens is not None and self.model.model_type != "gpt_oss"

    def batches(self, count: int, vocabulary: int, seed: int = 0) -> list[Batch]:
        generator = torch.Generator().manual_seed(seed)
        return [_batch(self, vocabulary, generator) for _ in range(1 if self.tokens else count)]

    def base_model(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The same weights in every process."""
        torch.manual_seed(0)
        return self.model.build(device, dtype)

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        model = self.base_model(device, dtype)
        if self.is_4bit:
            _store_in_nf4(model)
        if self.checkpoints:
            model.gradient_checkpointing_enable()
        if not self.rank:
            return model
        targets: dict[str, Any] = {"target_modules": PROJECTIONS}
        if "num_experts" in self.model.config:
            targets = {
                "target_modules": _ATTENTION,
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            }
        peft = importlib.import_module("peft")
        options = {"r": self.rank, "lora_alpha": 32, "lora_dropout": self.dropout, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(**options, **targets))


_LORA = Job(_LLAMA_8B, 8, checkpoints=True, rank=16)
JOBS = {
    "llama-1b": Job(PRESETS["llama-1b"], 4, 4096),
    "qwen3-moe-4l": Job(PRESETS["qwen3-moe-4l"], 4, 4096),
    "chat": Job(qwen3(2048), 8),
    "packed": Job(qwen3(2048), 24, is_packed=True),
    "long": Job(qwen3(2048), 1, 32768, checkpoints=True, with_auto=True),
    "gpt-oss": Job(_GPT_OSS, 1, 4096),
    "lora": replace(_LORA, with_auto=True),
    **{f"lora-rank-{rank}": replace(_LORA, rank=rank) for rank in (8, 64, 128)},
    "lora-dropout": replace(_LORA, dropout=0.05),
    "qlora": replace(_LORA, is_4bit=True, with_auto=True),
    "qlora-short": replace(_LORA, rows=2, is_4bit=True, median=192),
    "lora-kept": Job(_LLAMA_8B, 2, 2048, rank=16),
    "moe-lora": Job(PRESETS["qwen3-moe-4l"], 2, 2048, rank=16),
    "small": Job(qwen3(1024), 2, 512, rank=16),
    "small-full": Job(qwen3(1024), 2, 512),
    "trl-sft": Job(qwen3(2048), 8, checkpoints=True, trainer="SFT", with_auto=True),
    "trl-dpo": Job(qwen3(2048), 4, checkpoints=True, rank=16, trainer="DPO", with_auto=True),
    "trl-grpo": Job(qwen3(2048), 8, checkpoints=True, trainer="GRPO"),
}
SMALL_JOBS = {"tiny-chat": Job(PRESETS["tiny"], 3, checkpoints=True, rank=16, with_auto=True, median=16)}


def _batch(job: Job, vocabulary: int, generator: torch.Generator) -> Batch:
    if job.tokens is not None:
        ids = torch.randint(1, vocabulary, (job.rows, job.tokens), generator=generator)
        return {"input_ids": ids, "labels": ids}
    median = job.median
    lengths = (median * (0.8 * torch.randn(job.rows, generator=generator)).exp()).clamp(
        median // 16 + 1, 4 * median
    )
    chats = [torch.randint(1, vocabulary, (int(length),), generator=generator) for length in lengths]
    labels = [chat.clone() for chat in chats]
    for row in labels:
        row[: max(1, int(len(row) * (0.1 + 0.6 * torch.rand((), generator=generator))))] = _IGNORED
    if job.is_packed:
        positions = torch.cat([torch.arange(len(chat)) for chat in chats])
        return {
            "input_ids": torch.cat(chats)[None],
            "labels": torch.cat(labels)[None],
            "position_ids": positions[None],
        }
    ids = pad_sequence(chats, batch_first=True)
    return {"input_ids": ids, "labels": pad_sequence(labels, True, _IGNORED), "attention_mask": (ids > 0).long()}


def _store_in_nf4(model: Any) -> None:
    """As `BitsAndBytesConfig` would on loading, with nested scales."""
    bits = importlib.import_module("bitsandbytes.nn")
    for name, linear in list(model.named_modules()):
        if name.rpartition(".")[2] in PROJECTIONS:
            stored = bits.Linear4bit(
                *linear.weight.shape[::-1], False, model.dtype, quant_type="nf4", device="meta"
            )
            stored.weight = bits.Params4bit(linear.weight.data, False, quant_type="nf4", module=stored)
            model.set_submodule(name, stored.to(model.device))
    model.is_loaded_in_4bit = True
