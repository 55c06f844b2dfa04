"""The `main_grad` convention of Megatron-style trainers: a buffer that collects a parameter's gradient."""

from typing import Any

import torch
from torch import Tensor

from warpsmith._core.checks import require_operand
from warpsmith._core.tensors import KERNEL_DTYPES, MaybeTensor

_ADDED = "grad_added_to_main_grad"


def main_grad_of(
    op: str, name: str, weight: Tensor, dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES
) -> Tensor | None:
    """The buffer, if any, that takes a weight's gradient in place of autograd."""
    if torch.compiler.is_compiling() and hasattr(weight, _ADDED):
        return None  # A compiled backward pass cannot set that flag, so Megatron's hook does the adding.
    main_grad: Tensor | None = getattr(weight, "main_grad", None) if weight.requires_grad else None
    if main_grad is not None:
        require_operand(op, f"{name}.main_grad", main_grad, weight.shape, dtypes, weight)
    return main_grad


def added_to_main_grad(weight: Tensor) -> Tensor | None:
    """Call in a backward pass that has added to `weight.main_grad`. Returns the gradient to hand to autograd.

    Megatron's DDP gives each parameter a `grad_added_to_main_grad`, which tells its hook not to add `.grad` too.
    That hook wants a `.grad` all the same, and reads it only for a shared weight, which has `zero_out_wgrad`.
    """
    if not hasattr(weight, _ADDED):
        return None
    setattr(weight, _ADDED, True)
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, main_grad: Tensor) -> Tensor:
        # It is not saved as a tensor: other users add to it before the backward pass, and hooks must not copy it.
        ctx.weight, ctx.main_grad = weight, main_grad
        return weight.view_as(weight) if weight.dtype == torch.float32 else weight.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        ctx.main_grad.add_(grad)
        return added_to_main_grad(ctx.weight), None


def with_main_grad(op: str, name: str, weight: MaybeTensor) -> MaybeTensor:
    """`weight`, or if it has a `main_grad`, its values in FP32, whose gradient goes there and not to autograd."""
    if weight is None or not torch.is_grad_enabled():
        return weight
    if (main_grad := main_grad_of(op, name, weight, (torch.float32,))) is None:
        return weight
    collected: Tensor = _Collect.apply(weight, main_grad)
    return collected
