"""Rotary position embedding."""

from torch import Tensor

from warpsmith.liger.transformers.functional import liger_rope

liger_rotary_pos_emb = liger_rope


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For tables with a column for each pair of elements."""
    return liger_rope(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For `q` and `k` `[T, H, d]` and tables `[T, d]`."""
    q, k = liger_rope(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin)
    return q.squeeze(0).transpose(0, 1), k.squeeze(0).transpose(0, 1)
