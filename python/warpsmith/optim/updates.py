"""The three ways of taking AdamW's step. Each advances the step counts and raises the version counters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as stock_adamw

from warpsmith._core.entries import bind

adamw_op = bind("adamw", writes="parameters exp_avgs exp_avg_sqs", backend="")

#: A parameter or this rank's shard of it, its gradient, its two moments, its step count, and the key of the random
#: numbers that round it.
Operands = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int]
_WRITTEN = 0, 2, 3


class Options(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    #: Divides the gradients: a GradScaler's scale, times the clipping's.
    grad_scale: Tensor | None
    found_inf: Tensor | None


def _copy_back(given: Sequence[list[Tensor]], dense: Sequence[list[Tensor]]) -> None:
    for kind in _WRITTEN:
        for original, updated in zip(given[kind], dense[kind], strict=True):
            if updated is not original:
                original.copy_(updated)


def by_pytorch(tensors: Sequence[Operands], options: Options) -> None:
    """For FP32 and FP64, which need no other rounding. PyTorch's CPU kernel checks neither shapes nor strides."""
    parameters, gradients, means, squares, steps, _ = map(list, zip(*tensors, strict=True))
    for parameter, mean in zip(parameters, means, strict=True):
        if mean.shape != parameter.shape:
            raise ValueError(f"AdamW: exp_avg has shape {list(mean.shape)}, expected {list(parameter.shape)}")
    given = parameters, gradients, means, squares
    dense = [[x.contiguous() for x in kind] for kind in given]
    fixed: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False}
    stock_adamw(dense[0], dense[1], dense[2], dense[3], [], steps, **options._asdict(), **fixed)
    torch.autograd.graph.increment_version([x for kind in _WRITTEN for x in dense[kind]])
    _copy_back(given, dense)


def advance(steps: list[Tensor], options: Options) -> tuple[Any, ...]:
    """Counts the step, and returns the binding's record `AdamWOptions`."""
    lr, device_lr = options.lr, None
    if isinstance(lr, Tensor):
        lr, device_lr = (lr.item(), None) if lr.is_cpu else (0.0, lr)
    scalars = device_lr, options.grad_scale, options.found_inf
    device_lr, grad_scale, found_inf = (x if x is None else x.to(steps[0]) for x in scalars)
    if found_inf is None:
        torch._foreach_add_(steps, 1)
    else:
        torch._foreach_add_(steps, (found_inf == 0).to(found_inf).view(()), alpha=1)
    return lr, options.beta1, options.beta2, options.eps, options.weight_decay, device_lr, grad_scale, found_inf


def by_kernel(tensors: Sequence[Operands], options: Options) -> None:
    """For 16-bit tensors on one device that the library can use. One that is not contiguous goes through a copy."""
    parameters, gradients, means, squares, steps, keys = map(list, zip(*tensors, strict=True))
    given = parameters, gradients, means, squares
    dense = [[x.contiguous() for x in kind] for kind in given]
    adamw_op(*dense, steps, keys, *advance(steps, options))
    _copy_back(given, dense)


def _round_stochastically(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    near = x.to(dtype)
    error = x - near
    far = near.nextafter(torch.full_like(near, torch.inf).copysign(error).to(dtype))
    noise = torch.rand(x.shape, generator=generator, device=x.device)
    return far.where(noise * (far - near).abs() < error.abs(), near)


def by_widening(tensors: Sequence[Operands], options: Options) -> None:
    """For any other 16-bit tensors: PyTorch's update of FP32 copies, one at a time, rounded stochastically."""
    for parameter, gradient, mean, square, step, key in tensors:
        given = parameter, gradient, mean, square
        wide = [x.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for x in given]
        by_pytorch([(wide[0], wide[1], wide[2], wide[3], step, key)], options)
        generator = torch.Generator(step.device).manual_seed(hash((key, int(step))))
        for kind in _WRITTEN:
            given[kind].copy_(_round_stochastically(wide[kind], given[kind].dtype, generator))
