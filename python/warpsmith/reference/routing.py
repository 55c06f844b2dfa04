"""Inputs and independent oracles for the routing ops, written from their definitions in NumPy and FP64."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpsmith.reference.codecs import Array
from warpsmith.reference.inputs import Device
from warpsmith.routing import ExpertMapping


def random_ids(
    tokens: int, k: int, experts: int, device: Device, dead: float = 0.2, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Ids that repeat within rows. A share `dead` of them is negative or past the last expert."""
    ids = torch.randint(experts, (tokens, k))
    far = 2**32 if dtype == torch.int64 else 2**31 - 1
    nothing = torch.tensor([-1, -1, experts, -7, far])[torch.randint(5, ids.shape)]
    return torch.where(torch.rand(ids.shape) < dead, nothing, ids).to(device, dtype)


def exact_mapping(ids: Tensor, experts: int, alignment: int = 1, rows: int | None = None) -> ExpertMapping:
    flat = ids.cpu().numpy().reshape(-1)
    if rows is None:
        rows = (flat.size + (alignment - 1) * experts) // alignment * alignment
    live = np.flatnonzero((flat >= 0) & (flat < experts))
    slots = live[np.argsort(flat[live], kind="stable")]
    counts = np.bincount(flat[live], minlength=experts)
    padded = -(-counts // alignment) * alignment
    starts = padded.cumsum() - padded
    places = np.arange(slots.size) + (starts - (counts.cumsum() - counts))[flat[slots]]

    def table(size: int, where: Array, values: Array) -> Array:
        result = np.full(size, -1)
        result[where] = values
        return result

    by_row = (table(rows, places, values) for values in (flat[slots], slots // max(ids.shape[1], 1), slots))
    fields = (*by_row, table(flat.size, slots, places).reshape(ids.shape), starts, starts + padded, padded)
    return ExpertMapping(*(torch.from_numpy(field).to(ids.device, torch.int32) for field in fields))


def exact_expand(x: Tensor, mapping: ExpertMapping) -> Tensor:
    with_zero_row = torch.cat([x, x.new_zeros(1, x.shape[1])])
    return with_zero_row[mapping.pos_to_token.long()]


def exact_reduce(x: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    rows = torch.cat([x, x.new_zeros(1, x.shape[1])])[positions.long()]
    return (rows if weights is None else rows * weights.where(positions >= 0, 0)[..., None]).sum(1)


def exact_topk(keys: Tensor, k: int) -> Tensor:
    """A stable sort puts NaN first and leaves equals, the two zeros included, in order."""
    return keys.cpu().sort(dim=-1, descending=True, stable=True).indices[..., :k].to(keys.device)


def exact_group_topk(keys: Tensor, k: int, summed: int) -> Tensor:
    best = keys.sort(dim=-1, descending=True).values[..., :summed]
    return exact_topk(functools.reduce(torch.add, best.unbind(-1)), k)


def exact_scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()


def exact_choice(
    logits: Tensor,
    k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 0,
    top_groups: int = 0,
) -> Tensor:
    logits = logits.detach().double()
    # Each value is scored once: PyTorch's vector and scalar loops differ in the last bit, which would break ties.
    values, places = logits.unique(return_inverse=True)
    keys = (logits if scoring == "softmax" else exact_scores(values, scoring)[places]) + (
        0 if bias is None else bias
    )
    if groups:
        grouped = keys.unflatten(1, (groups, -1))
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool)
        kept.scatter_(1, exact_group_topk(grouped, top_groups, 2), True)
        keys = grouped.where(kept[..., None], -torch.inf).flatten(1)
    return exact_topk(keys, k)


def exact_weights(
    logits: Tensor, ids: Tensor, scoring: str = "softmax", normalize: bool = True, scale: float = 1.0
) -> Tensor:
    scores = exact_scores(logits, scoring).gather(1, ids.clamp(min=0)).where(ids >= 0, 0)
    return scale * (scores / (1e-20 + scores.sum(1, keepdim=True)) if normalize else scores)


def exact_tp_mask(ids: Tensor, experts: int, ep_size: int, tp_rank: int, tp_size: int) -> Tensor:
    kept = torch.arange(experts).view(ep_size, -1)[tp_rank::tp_size].flatten().tolist()
    numbers = {expert: number for number, expert in enumerate(kept)}
    return ids.cpu().clone().apply_(lambda expert: numbers.get(expert, -1)).to(ids.device)


def exact_normalize(weights: Tensor) -> tuple[Tensor, Tensor]:
    denominator: Any = sum(weights.unbind(1), 1e-20)
    return denominator, weights / denominator[:, None]


SPECIALS = [-math.inf, -math.inf, -math.inf, math.inf, math.nan, -math.nan, 0.0, -0.0, 1e-45, -1.0]


def special_scores(shape: Sequence[int], device: Device) -> Tensor:
    return torch.tensor(SPECIALS, device=device)[torch.randint(len(SPECIALS), shape, device=device)]


def spread_logits(tokens: int, experts: int, device: Device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Multiples of 1/32, so that FP32 and FP64 agree on which keys are equal and on the order of the others."""
    return (torch.randn(tokens, experts, device=device) * 48).round().clamp(-127, 127).div(32).to(dtype)


def replicas(logical: int, physical: int, device: Device) -> tuple[Tensor, Tensor]:
    """One to three replicas of each expert. The columns past them hold no expert."""
    counts = torch.randint(1, 4, (logical,), dtype=torch.int32, device=device)
    table = torch.randint(physical, (logical, 7), dtype=torch.int32, device=device)
    return table.where(torch.arange(7, device=device) < counts[:, None], 10**9), counts


def exact_unique(ids: Tensor) -> Tensor:
    return ids.masked_fill((ids[:, :, None] == ids[:, None]).tril(-1).any(-1), -1)
