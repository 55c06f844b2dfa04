"""The norm and rotation of a packed projection's heads: inputs, and the expression."""

from typing import Any

import torch
from torch import Tensor

from warpsmith import reference
from warpsmith.selftest.compare import Device, Tensors
from warpsmith.selftest.oracles.inputs import randn


def inputs(
    batch: int, tokens: int, heads: tuple[int, int], width: int, rotary: int, dtype: torch.dtype, device: Device
) -> Tensors:
    """In the order of `NormedHeads`' arguments. v has as many heads as k."""
    angles = torch.rand(batch, tokens, rotary, device=device) * 6.3
    return {
        "packed": randn(batch, tokens, heads[0] + 2 * heads[1], width, dtype=dtype, device=device),
        "q_weight": 1 + randn(width, dtype=dtype, device=device, scale=0.3),
        "k_weight": 1 + randn(width, dtype=dtype, device=device, scale=0.3),
        "cos": angles.cos().to(dtype),
        "sin": angles.sin().to(dtype),
    }


def expression(
    packed: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, heads: Any, options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = packed.transpose(1, 2).split((*heads, heads[1]), 1)
    q, k = (
        reference.rms_norm(x, weight, eps, offset=offset)
        for x, weight, (eps, offset, _) in zip((q, k), (q_weight, k_weight), options, strict=True)
    )
    return *reference.rope(q, k, cos, sin), v
