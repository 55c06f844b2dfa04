"""The MoE layers that the benchmark times, and their parts as PyTorch expressions."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import reference


class Layer(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top: int


LAYERS = (Layer(16384, 2048, 768, 128, 8), Layer(24576, 1536, 256, 128, 8))
SMALL_LAYERS = (Layer(48, 64, 32, 8, 4),)


def gate(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    chosen, ids = logits.topk(top)
    return ids, chosen.softmax(-1, dtype=torch.float32)


def mapping(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """With the rows sorted by expert: each row's token, each slot's row, and where each expert's rows end."""
    owners, slots = ids.flatten().sort(stable=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=ids.device))
    ends = torch.searchsorted(owners, torch.arange(experts, device=ids.device), right=True, out_int32=True)
    return slots // ids.shape[1], rows.view_as(ids), ends


def expand(x: Tensor, tokens: Tensor) -> Tensor:
    return x[tokens]


def reduce(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return (y[rows] * weights.to(y.dtype)[..., None]).sum(1)


def moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    tokens, rows, ends = mapping(ids, len(down))
    activated = reference.swiglu(torch._grouped_mm(expand(x, tokens), gate_up.mT, ends))
    return reduce(torch._grouped_mm(activated, down.mT, ends), rows, weights)
