"""The backward pass of SwiGLU from a quantized input, with the gradient's cast."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith._core import checks
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import as_matrix, dense_like
from warpsmith.quant.buffers import new_buffers
from warpsmith.quant.cast import checked_limit, quantize
from warpsmith.quant.format import QuantFormat, resolve
from warpsmith.quant.tensor import QuantizedTensor


class SwigluGradients(NamedTuple):
    y: Tensor  # The forward result again.
    grad_x: Tensor
    quantized_grad_x: QuantizedTensor | None
    grad_weights: Tensor | None


@operator("swiglu_backward_quantize")
def _backward(
    x: QuantizedTensor,
    grad_y: Tensor,
    slots: Tensor | None,
    weights: Tensor | None,
    limit: float,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    format: QuantFormat | None,
    backend: str,
) -> Iterator[list[Tensor]]:
    floats = dense_like(grad_y, dtype), grad_y.new_empty(x.shape, dtype=grad_dtype)
    cast = new_buffers(grad_y, format, *x.shape) if format else ()
    grad_weights = None if weights is None else dense_like(weights)
    yield [*floats, *cast] if grad_weights is None else [*floats, *cast, grad_weights]
    inputs = x.format.key, *x.operands()[1:], grad_y, slots, weights, limit
    target = (format.key, *cast) if format else (None, None, None)
    native.swiglu_backward_quantize(*inputs, *floats, *target, grad_weights, backend)


def _fuses(format: QuantFormat, width: int) -> bool:
    height, length = format.block
    plain = not (format.square or format.transposed_data or format.rule in ("nvfp4", "lossless"))
    return plain and height == 1 and length != "whole" and width % length == 0


def swiglu_backward(
    x: QuantizedTensor,
    grad_y: Tensor,
    format: str | QuantFormat | None = None,
    *,
    limit: float | None = None,
    slots: Tensor | None = None,
    weights: Tensor | None = None,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> SwigluGradients:
    """The gradients of a `Swiglu` step whose input `x` `[..., 2H]` was kept quantized, from `grad_y` `[..., H]`.

    `y` and `grad_x` have `dtype`, by default that of `grad_y`. With a `format`, `quantized_grad_x` is the cast of
    the gradient from before its rounding to `dtype`. No slot may be named twice.
    """
    op = "swiglu_backward"
    checks.require_type(op, "x", x, QuantizedTensor, "a QuantizedTensor")
    checks.require_tensors(op, grad_y=grad_y)
    checks.require_optional_tensors(op, slots=slots, weights=weights)
    if dtype is not None:
        checks.require_result_dtype(op, dtype)
    dtype, width = dtype or grad_y.dtype, x.shape[-1] // 2
    checks.require_shape(op, "grad_y", grad_y.shape, (*x.shape[:-1], width))
    format = None if format is None else resolve(op, "format", format)
    fused = format if format is not None and _fuses(format, width) else None
    step, dtypes = (slots, weights, checked_limit(op, limit)), (dtype, dtype if fused is format else torch.float32)
    y, grad_x, *rest = _backward(x, as_matrix(grad_y), *step, *dtypes, fused, backend or "")
    grad_x, cast = grad_x.view(x.shape), None
    if format is not None:
        cast = QuantizedTensor(format, x.shape, *rest[:2]) if fused else quantize(grad_x, format, backend=backend)
    return SwigluGradients(y.view(grad_y.shape), grad_x.to(dtype), cast, None if weights is None else rest[-1])
