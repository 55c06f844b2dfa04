"""Layer norm."""

import math
from typing import Any

import torch
from torch import Tensor

from warpsmith._native import native
from warpsmith.ops.operator import define
from warpsmith.ops.tensors import as_rows, dense_like

_Gradients = tuple[Tensor, Tensor | None, Tensor | None]


def _allocate_gradients(
    _grad_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    _statistics: Tensor,
    needs_weight: bool,
    bias_dtype: torch.dtype | None,
    _backend: str,
) -> _Gradients:
    return (
        dense_like(x),
        dense_like(weight) if weight is not None and needs_weight else None,
        None if bias_dtype is None else x.new_empty(x.shape[-1], dtype=bias_dtype),
    )


def _launch_backward(
    outputs: _Gradients, grad_y: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, *options: Any
) -> None:
    tensors, backend = (as_rows(grad_y), as_rows(x), weight, statistics, *outputs), options[-1]
    workspace = x.new_empty(native.layer_norm_workspace_bytes(*tensors, backend), dtype=torch.uint8)
    native.layer_norm_backward(*tensors, workspace, backend)


# The gradients of x, of the weight if it is needed, and of the bias if its dtype is given.
_backward_op = define(
    "layer_norm_backward(Tensor grad_y, Tensor x, Tensor? weight, Tensor statistics, bool needs_weight,"
    " ScalarType? bias_dtype, str backend) -> (Tensor, Tensor?, Tensor?)",
    _allocate_gradients,
    _launch_backward,
)


def _save(
    ctx: Any, outputs: tuple[Tensor, Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(x, weight, outputs[1])
    ctx.bias_dtype, ctx.backend = None if bias is None else bias.dtype, options[-1]


def _backward(ctx: Any, grad_y: Tensor, _: None) -> _Gradients:
    needs_weight, bias_dtype = ctx.needs_input_grad[1], ctx.bias_dtype if ctx.needs_input_grad[2] else None
    grad_x, grad_weight, grad_bias = _backward_op(grad_y, *ctx.saved_tensors, needs_weight, bias_dtype, ctx.backend)
    return grad_x, grad_weight, grad_bias


_op = define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, str backend) -> (Tensor, Tensor)",
    lambda x, *_: (dense_like(x), x.new_empty((math.prod(x.shape[:-1]), 2), dtype=torch.float32)),
    lambda outputs, x, weight, bias, *options: native.layer_norm_forward(
        as_rows(x), weight, bias, *outputs, *options
    ),
    _save,
    _backward,
)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis, rounded once to x's dtype."""
    y: Tensor = _op(x, weight, bias, eps, backend or "")[0]
    return y
