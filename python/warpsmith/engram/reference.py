"""Engram as plain PyTorch expressions: the oracle in float64, and otherwise what a model would run."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight


def gate(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    *,
    eps: float = 1e-20,
    clamp: float = 1e-6,
    add_x: bool = True,
) -> Tensor:
    z = (_normed(x, weight_hidden, eps) * _normed(k, weight_embed, eps)).sum(-1) / math.sqrt(x.shape[-1])
    u = torch.sigmoid(z.sign() * z.abs().clamp(min=clamp).sqrt())[..., None] * v[..., None, :]
    return (x + u if add_x else u).to(x.dtype)


def _earlier(x: Tensor, places: int, depth: Tensor, filler: Tensor | float) -> Tensor:
    """`x` `[B, T, ...]` as it was `places` tokens back, or `filler` where that is before the document."""
    inside = (depth >= places).view(*depth.shape, *[1] * (x.dim() - 2))
    padding = [0, 0] * (x.dim() - 2) + [places, 0]
    return torch.where(inside, F.pad(x, padding)[:, : x.shape[1]], filler)


def layer(
    state: Mapping[str, Tensor],
    hidden: Tensor,
    input_ids: Tensor,
    position_ids: Tensor | None = None,
    *,
    pad_id: int = 0,
    eps: float = 2**-23,
    clamp: float = 1e-6,
    norm_eps: float = 1e-5,
) -> Tensor:
    """`nn.Engram`, from its state dict."""
    place = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    depth = place if position_ids is None else place - torch.where(position_ids == 0, place, 0).cummax(1).values

    classes, multipliers, sizes = state["classes"].long(), state["multipliers"], state["table_sizes"]
    ids = torch.where(input_ids < 0, input_ids, classes[input_ids.clamp(min=0)])
    hashes = [ids * multipliers[0]]
    for back in range(1, len(multipliers)):
        hashes.append(hashes[-1] ^ (_earlier(ids, back, depth, classes[pad_id]) * multipliers[back]))
    rows = (
        (torch.stack(hashes[1:], -1)[..., None] % sizes).flatten(-2) + sizes.flatten().cumsum(0) - sizes.flatten()
    )

    found = F.embedding(rows, state["table"]).flatten(-2)
    streams, width = hidden.shape[-2:]
    projected = F.linear(found, state["projection.weight"], state["projection.bias"])
    k, v = projected.split([streams * width, width], -1)
    weights = state["hidden_norm_weight"], state["key_norm_weight"]
    u = gate(hidden, k.unflatten(-1, (streams, width)), v, *weights, eps=eps, clamp=clamp, add_x=False)

    n = _normed(u, state["conv_norm_weight"], norm_eps).to(u.dtype)
    taps = state["conv_weight"].unbind(-1)[::-1]
    c = n * taps[0]
    for back, tap in enumerate(taps[1:], 1):
        c = c + _earlier(n, back * len(multipliers), depth, 0.0) * tap
    return hidden + u + F.silu(c)
