"""The same values in awkward memory. Gaps hold NaN, or a target that is no class, so a stray read shows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.selftest.compare import Function


def _filled(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.is_floating_point():
        return x.new_full(shape, torch.nan)
    return x.new_full(shape, True if x.dtype == torch.bool else min(10**9, torch.iinfo(x.dtype).max))


def transposed(x: Tensor) -> Tensor:
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def every_other_column(x: Tensor) -> Tensor:
    return _filled(x, (*x.shape[:-1], 2 * x.shape[-1]))[..., ::2].copy_(x)


def padded(x: Tensor) -> Tensor:
    """A gap after each axis, of a size that keeps the rows aligned."""
    return _filled(x, [size + 8 for size in x.shape])[tuple(slice(size) for size in x.shape)].copy_(x)


def offset_columns(x: Tensor) -> Tensor:
    return _filled(x, (*x.shape[:-1], x.shape[-1] + 5))[..., 3:-2].copy_(x)


def misaligned(x: Tensor) -> Tensor:
    return _filled(x, (x.numel() + 1,))[1:].view(x.shape).copy_(x)


LAYOUTS = (transposed, every_other_column, padded, offset_columns, misaligned)


def in_layout(layout: Function, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: layout(x) if isinstance(x, torch.Tensor) and x.dim() else x for name, x in inputs.items()}
