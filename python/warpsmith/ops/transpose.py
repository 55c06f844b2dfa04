"""A transposed copy."""

from collections.abc import Iterator

import torch
from torch import Tensor

from warpsmith._core.checks import require_movable
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import as_bits


def _backward(grad_y: Tensor, backend: str) -> Tensor:
    return _transpose(grad_y, backend)


@operator("transpose", backward=_backward)
def _transpose(x: Tensor, backend: str) -> Iterator[Tensor]:
    if x.dim() < 2:
        raise ValueError(f"transpose: x has shape {list(x.shape)}, expected at least 2 axes")
    if x.dtype == torch.float4_e2m1fn_x2:
        raise TypeError(f"transpose: x has dtype {x.dtype}, expected one that does not pack two values in a byte")
    require_movable("transpose", "x", x)
    yield (y := x.new_empty(x.mT.shape))
    if x.dim() > 3:
        x, y = x.flatten(0, -3), y.flatten(0, -3)
    native.transpose(as_bits(x), as_bits(y), backend)


def transpose(x: Tensor, *, backend: str | None = None) -> Tensor:
    """Copies the bits of `x` `[..., M, N]` to a contiguous `[..., N, M]`, for any dtype of 1, 2, 4 or 8 bytes."""
    if not isinstance(x, Tensor):
        raise TypeError(
            f"transpose: x is a {type(x).__name__}, expected a Tensor "
            "(for transposed codes, quantize to a format with transposed data)"
        )
    return _transpose(x, backend or "")
