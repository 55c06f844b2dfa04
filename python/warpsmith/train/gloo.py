"""Lets DTensors on a GPU be gathered over Gloo, for ranks that share a card."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _gather(x: Tensor, ranks: int, group: Any) -> Tensor:
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(dist.distributed_c10d.GroupName(group))  # type: ignore[attr-defined]
    out = x.new_empty(ranks * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(out, x.contiguous(), group)
    return out


@functools.cache
def mend_gather(device_type: str) -> None:
    """DTensor's own route ends in a call of Gloo's that reads a GPU's memory from the host, and crashes.

    This holds for the whole process, where such gathers then overlap with nothing.
    """
    torch.library.register_kernel("_c10d_functional::all_gather_into_tensor", device_type, _gather)
