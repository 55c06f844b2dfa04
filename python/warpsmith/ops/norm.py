"""RMS norm, alone or after a residual add, layer norm and softmax."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.entries import bind
from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.native import native
from warpsmith._core.operator import Gradients, Operator, refuse_double_backward
from warpsmith._core.tensors import DTENSOR_MARK, as_rows, dense_like, new_gradient, new_workspace

_CASTING_CODES: dict[str | int, str] = {0: "llama", 1: "gemma", -1: "none"}
_ROWS = dict.fromkeys(("x", "residual", "input", "grad_y", "grad_sum"), as_rows)


def _workspace(size: Callable[..., int], tensors: Sequence[Tensor], backend: str) -> Tensor:
    return new_workspace(tensors[0], size(*tensors, backend))


# The gradients of x, of a residual that is wider than x, and of the weight.
rms_norm_backward_op = bind(
    "rms_norm_backward",
    _ROWS,
    gradients="weight",
    grad_x=lambda grad_y: dense_like(grad_y),
    grad_residual=lambda input, grad_y: new_gradient(input, input.dtype != grad_y.dtype),
    workspace=lambda backend, *tensors: _workspace(native.rms_norm_workspace_bytes, tensors, backend),
)


def _backward(grad_y: Tensor, x: Tensor, weight: Tensor | None, needs_weight: bool, *options: Any) -> Gradients:
    grad_x, _, grad_weight = rms_norm_backward_op(grad_y, None, x, weight, needs_weight, *options)
    return grad_x, grad_weight


def _add_backward(
    grad_y: Any, grad_sum: Any, sum: Tensor, weight: Any, needs_weight: bool, *options: Any
) -> Gradients:
    if grad_y is None:
        return grad_sum, grad_sum
    grad_x, grad_wide, grad_weight = rms_norm_backward_op(grad_y, grad_sum, sum, weight, needs_weight, *options)
    return grad_x, grad_x if grad_wide is None else grad_wide, grad_weight


rms_norm_op: Operator[Tensor] = bind(
    "rms_norm_forward", _ROWS, residual=None, y=dense_like, sum=None, backward=_backward
)
add_rms_norm_op: Operator[tuple[Tensor, Tensor]] = bind(
    "rms_norm_forward",
    _ROWS,
    name="add_rms_norm",
    y=dense_like,
    sum=lambda x, residual: dense_like(x, residual.dtype),
    backward=_add_backward,
)


class NormAndResidual(torch.autograd.Function):
    """`apply(x, weight, eps, offset, casting)` gives `(rms_norm(x), x)`, so one kernel adds x's two gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, casting: str
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.options = (eps, offset, casting, "")
        return rms_norm_op(x, weight, *ctx.options), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        operands = *ctx.saved_tensors, ctx.needs_input_grad[1], *ctx.options
        grad_x, _, grad_weight = rms_norm_backward_op(grad_y, grad_residual, *operands)
        return grad_x, grad_weight, None, None, None


def _casting_name(mode: str | int) -> str:
    return mode if isinstance(mode, str) else _CASTING_CODES.get(mode, str(mode))


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str | int = "gemma",
    backend: str | None = None,
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * (weight + offset)` over the last axis, in x's dtype.

    `casting_mode` says where a 16-bit result is rounded: "gemma" (or 1) only at the end; "llama" (0) also before
    the weight multiplies; "none" (-1) also the reciprocal RMS and `weight + offset`. Statistics are always FP32.
    """
    if hasattr(x, DTENSOR_MARK):
        options = {"eps": eps, "offset": offset, "casting_mode": casting_mode, "backend": backend}
        return dtensor_rules().rowwise(rms_norm, {"x": x}, {"weight": weight}, **options)
    return rms_norm_op(x, weight, eps, offset, _casting_name(casting_mode), backend or "")


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str | int = "gemma",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual), x + residual)` in one pass.

    The first has x's dtype. The second has the dtype that PyTorch gives the sum, so an FP32 residual stays FP32.
    """
    if not isinstance(residual, Tensor):
        raise TypeError(f"add_rms_norm: residual is {type(residual).__name__}, expected a tensor")
    if hasattr(x, DTENSOR_MARK):
        options = {"eps": eps, "offset": offset, "casting_mode": casting_mode, "backend": backend}
        return dtensor_rules().rowwise(add_rms_norm, {"x": x, "residual": residual}, {"weight": weight}, **options)
    if residual.dtype != x.dtype and residual.dtype in (torch.bfloat16, torch.float16):
        residual = residual.float()
    return add_rms_norm_op(x, residual, weight, eps, offset, _casting_name(casting_mode), backend or "")


_layer_norm_backward = bind(
    "layer_norm_backward",
    _ROWS,
    gradients="x weight bias",
    workspace=lambda backend, *tensors: _workspace(native.layer_norm_workspace_bytes, tensors, backend),
)
_layer_norm: Operator[Tensor] = bind("layer_norm_forward", _ROWS, y=dense_like, backward=_layer_norm_backward)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis, rounded once to x's dtype."""
    if hasattr(x, DTENSOR_MARK):
        vectors = {"weight": weight, "bias": bias}
        return dtensor_rules().rowwise(layer_norm, {"x": x}, vectors, eps=eps, backend=backend)
    return _layer_norm(x, weight, bias, eps, backend or "")


_softmax_backward = bind("softmax_backward", _ROWS | {"y": as_rows}, grad_x=lambda y: dense_like(y))
_softmax: Operator[Tensor] = bind("softmax_forward", _ROWS, y=dense_like, backward=_softmax_backward)


def softmax(x: Tensor, *, backend: str | None = None) -> Tensor:
    """`torch.softmax(x, -1)`, in x's dtype. Only the result is kept for the backward pass."""
    if hasattr(x, DTENSOR_MARK):
        return dtensor_rules().rowwise(softmax, {"x": x}, {}, backend=backend)
    return _softmax(x, backend or "")
