"""Rotary position embedding."""

from torch import Tensor, nn

from warpsmith.ops.rope import rope


class RoPE(nn.Module):
    """`warpsmith.rope`. The tables come with each call, since a model's layers share them."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(q, k, cos, sin)
