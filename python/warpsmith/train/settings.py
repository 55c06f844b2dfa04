"""The settings of a run, which a checkpoint stores."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from warpsmith.presets import PRESETS
from warpsmith.usage import UsageError

#: The settings that a resumed run may change. The data may move, so long as its tokens are the same.
CHANGEABLE = frozenset(
    ("steps", "save_every", "keep", "stock", "checkpointing", "deterministic", "data", "data_format", "text_field")
)
_SPLIT = ("batch_size", "grad_accum")


@dataclass(frozen=True)
class Settings:
    """Each field is a flag. The defaults suit a pretrained model, and a preset brings some of its own."""

    model: str = "tiny"
    tokenizer: str | None = None
    data: list[str] = field(default_factory=list)
    data_format: str = "auto"
    text_field: str | None = None
    steps: int = 200
    batch_size: int = 4
    seq_len: int = 512
    grad_accum: int = 1
    lr: float = 5e-5
    warmup_steps: int = 20
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    balance_loss: float | None = None
    seed: int = 0
    dtype: str = "fp32"
    precision: str = "bf16"
    bf16_layers: list[int] | None = None
    quantize_head: bool = False
    stock: bool = False
    checkpointing: bool = False
    deterministic: bool = False
    save_every: int = 100
    keep: int = 2

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == "bf16" else torch.float32

    @staticmethod
    def from_flags(flags: dict[str, Any], on_gpu: bool) -> "Settings":
        defaults: dict[str, Any] = {}
        if preset := PRESETS.get(flags.get("model", Settings.model)):
            defaults = {name: getattr(preset, name) for name in ("batch_size", "seq_len", "lr", "balance_loss")}
        if on_gpu:
            # bf16 weights would round away the small updates of fine-tuning.
            defaults["dtype"] = "bf16" if preset else "mixed"
        return Settings(**defaults | flags)

    def resumed_with(self, flags: dict[str, Any], ranks_before: int = 1, data_ranks: int = 1) -> "Settings":
        if data_ranks != ranks_before:
            fitted = self._spread(ranks_before * self.grad_accum * self.batch_size, data_ranks, flags)
            return fitted.resumed_with({name: value for name, value in flags.items() if name not in _SPLIT})
        for name, value in flags.items():
            if name not in CHANGEABLE and value != (saved := getattr(self, name)):
                raise UsageError(
                    f"--{name.replace('_', '-')} is {value}, but the run being resumed has {saved}; leave the flag"
                    " out, or start a new run with the checkpoint as its --model"
                )
        return replace(self, **flags)

    def _spread(self, sequences: int, data_ranks: int, flags: dict[str, Any]) -> "Settings":
        """Has other ranks take a step's sequences: in no larger batches, unless a flag was changed to say how."""
        share, rest = divmod(sequences, data_ranks)
        if rest:
            raise UsageError(
                f"the run being resumed takes {sequences} sequences a step, which {data_ranks} data ranks cannot"
                f" share evenly; use a divisor of {sequences}"
            )
        asked = {name: flags[name] for name in _SPLIT if name in flags and flags[name] != getattr(self, name)}
        largest = next(size for size in range(self.batch_size, 0, -1) if share % size == 0)
        batch_size = asked.get("batch_size", share // asked["grad_accum"] if "grad_accum" in asked else largest)
        grad_accum = asked.get("grad_accum") or share // batch_size
        if batch_size * grad_accum != share:
            raise UsageError(
                f"the run being resumed takes {sequences} sequences a step, so --batch-size x --grad-accum must now"
                f" be {share}; leave them out to have them fitted"
            )
        return replace(self, batch_size=batch_size, grad_accum=grad_accum)

    def learning_rate(self, step: int) -> float:
        """Rises linearly over the warm-up, then follows a cosine down to a tenth. Steps count from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * progress))
