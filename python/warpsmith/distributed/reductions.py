"""The few numbers that ranks must agree on."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warpsmith.optim.norm import clipping_factor, gradient_norm, local_gradient
from warpsmith.quant import QuantFormat, compute_amax


def mean_token_count(labels: Tensor | Iterable[Tensor], group: Any = None, *, ignore_index: int = -100) -> Tensor:
    """The targets of a step's batches, averaged over the ranks: a model's `num_items_in_batch`.

    With it the mean of the ranks' losses is the mean over all their tokens, however those are shared out. `labels`
    are as the model takes them, so each sequence's first is no target. A step with no targets gives a loss of 0.
    """
    batches = [labels] if isinstance(labels, Tensor) else list(labels)
    if not batches:
        raise ValueError("mean_token_count: labels is empty, expected a tensor for each of the step's batches")
    count = torch.stack([(batch[..., 1:] != ignore_index).sum() for batch in batches]).sum()
    dist.all_reduce(count, group=group)
    return count.clamp(min=1) / dist.get_world_size(group)


def shared_amax(x: Tensor, format: str | QuantFormat = "nvfp4", group: Any = None) -> Tensor:
    """The `amax` with which each rank's `quantize(x, ...)` is a part of the cast of all their `x` together."""
    amax = compute_amax(x, format)
    dist.all_reduce(amax.view(torch.int32), dist.ReduceOp.MAX, group)  # As bits, NaN is the greatest.
    return amax


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, which cannot take gradients from two meshes together."""
    if not max_norm > 0:
        raise ValueError(f"clip_gradients: max_norm is {max_norm}, expected more than 0")
    parameters = list(parameters)
    norm = gradient_norm(parameters)
    by_dtype = defaultdict(list)  # One kernel serves a list only if it has one dtype.
    for grad in (local_gradient(parameter.grad) for parameter in parameters if parameter.grad is not None):
        by_dtype[grad.dtype].append(grad)
    for grads in by_dtype.values():
        torch._foreach_mul_(grads, clipping_factor(norm, max_norm))
    return norm
