"""Rotary position embedding."""

import torch
from torch import Tensor

import warpsmith as ws


def _fitted(name: str, table: Tensor, width: int, unsqueeze_dim: int, rotary_dim: int | None) -> Tensor:
    """The table as `ws.rope` takes it: no axis for the heads, and a column for each element that turns."""
    if table.dim() == 4:
        table = table.squeeze(unsqueeze_dim if table.shape[unsqueeze_dim] == 1 else 1)
    if rotary_dim is None:
        return table[..., :width] if table.shape[-1] > width else table
    if rotary_dim % 2 != 0 or not 0 < rotary_dim <= width:
        raise ValueError(f"rope: rotary_dim is {rotary_dim}, expected an even number from 2 to {width}")
    pairs = rotary_dim // 2
    if table.shape[-1] < pairs:
        raise ValueError(f"rope: {name} has shape {list(table.shape)}, expected {pairs} columns or more")
    return torch.cat([table[..., :pairs]] * 2, -1) if table.shape[-1] < rotary_dim else table[..., :rotary_dim]


class LigerRopeFunction:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        position_ids: Tensor | None = None,
        unsqueeze_dim: int = 1,
        rotary_dim: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The first `rotary_dim` elements of each head turn: by default, as many as the tables have columns."""
        fit = q.shape[-1], unsqueeze_dim, rotary_dim
        return ws.rope(q, k, _fitted("cos", cos, *fit), _fitted("sin", sin, *fit))
