"""The `main_grad` convention of Megatron-style trainers: an FP32 buffer that collects a parameter's gradient."""

from typing import Any, overload

import torch
from torch import Tensor


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, main_grad: Tensor) -> Tensor:
        # It is not saved as a tensor: other users add to it before the backward pass, and hooks must not copy it.
        ctx.main_grad = main_grad
        return weight.view_as(weight) if weight.dtype == torch.float32 else weight.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.main_grad.add_(grad)
        return None, None


@overload
def with_main_grad(weight: Tensor) -> Tensor: ...
@overload
def with_main_grad(weight: Tensor | None) -> Tensor | None: ...
def with_main_grad(weight: Tensor | None) -> Tensor | None:
    """`weight`, or if it has a `main_grad`, its values in FP32, whose gradient goes there and not to autograd."""
    main_grad = getattr(weight, "main_grad", None)
    if weight is None or main_grad is None or not (weight.requires_grad and torch.is_grad_enabled()):
        return weight
    if main_grad.dtype != torch.float32:
        raise TypeError(f"main_grad has dtype {main_grad.dtype}, expected torch.float32")
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"main_grad has shape {list(main_grad.shape)} on {main_grad.device}, "
            f"expected its parameter's, {list(weight.shape)} on {weight.device}"
        )
    collected: Tensor = _Collect.apply(weight, main_grad)
    return collected
