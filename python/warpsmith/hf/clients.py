"""What a known trainer needs of the patched forward and does not ask for."""

import sys
from typing import Any


def reads_logits(kwargs: dict[str, Any]) -> bool:
    """Whether a call may be from the SFTTrainer of TRL before 1.15, which logs metrics of the training logits.

    That one always turns the cache off. Where it can do without logits, it passes `skip_logits`.
    """
    trainer = sys.modules.get("trl.trainer.sft_trainer")
    return trainer is not None and not hasattr(trainer, "add_fused_lm_head") and kwargs.get("use_cache") is False
