"""The norm of all the gradients."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warpsmith._core.tensors import any_dtensor


def _by_mesh(parameters: Iterable[Tensor]) -> list[list[Any]]:
    """The gradients, in sets that are split alike."""
    sets = defaultdict(list)
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            split = tuple(not placement.is_replicate() for placement in getattr(grad, "placements", ()))
            sets[getattr(grad, "device_mesh", grad.device), split].append(grad)
    return list(sets.values())


def local_gradient(grad: Any) -> Any:
    if not any_dtensor(grad):
        return grad
    if any(placement.is_partial() for placement in grad.placements):
        raise ValueError(f"gradient_norm: a gradient is {grad.placements}, expected one that has been summed")
    return grad.to_local()


@torch.no_grad()
def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The 2-norm of all the gradients, in FP32 and the same on every rank, whichever meshes they lie on."""
    squares = []
    for grads in _by_mesh(parameters):
        shards = [x.float() if x.dtype == torch.float64 else x for x in map(local_gradient, grads)]
        norms = torch._foreach_norm(shards, dtype=torch.float32)
        squares.append(torch.stack(norms).square().sum())
        for axis, placement in enumerate(getattr(grads[0], "placements", ())):
            if not placement.is_replicate() and grads[0].device_mesh.size(axis) > 1:
                dist.all_reduce(squares[-1], group=grads[0].device_mesh.get_group(axis))
    return (
        torch.stack([each.to(squares[0].device) for each in squares]).sum().sqrt() if squares else torch.zeros(())
    )


def clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients by."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)
