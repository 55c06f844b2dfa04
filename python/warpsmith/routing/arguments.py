"""The checks that must come before outputs are allocated, and scratch memory. C++ checks the rest."""

import torch
from torch import Tensor


def require_rank(op: str, name: str, tensor: Tensor, rank: int) -> None:
    if tensor.dim() != rank:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected rank {rank}")


def require_at_least(op: str, name: str, value: int, lowest: int) -> None:
    if value < lowest:
        raise ValueError(f"{op}: {name} is {value}, expected {lowest} or more")


def gpu_workspace(beside: Tensor, size: int) -> Tensor | None:
    return beside.new_empty(size, dtype=torch.uint8) if beside.is_cuda and size > 0 else None
