"""Casting rows that are cut into groups, so that no block spans two of them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.checks import require_dtype, require_rank, require_tensors, require_type
from warpsmith._core.operator import operator
from warpsmith.quant.cast import quantize
from warpsmith.quant.format import QuantFormat, resolve
from warpsmith.quant.tensor import QuantizedTensor


@operator("pad_groups")
def _pad(ends: Tensor, rows: int, alignment: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The gather that pads the groups, which is long enough for groups of any sizes, and their new ends."""
    length = (rows + ends.shape[0] * (alignment - 1)) // alignment * alignment
    yield (gather := ends.new_empty(length)), (new_ends := ends.new_empty(ends.shape))
    # An empty group is added at the end, for the rows that the others leave over.
    bounds = torch.cat([ends.new_zeros(1), ends]).long()
    sizes = bounds.diff(append=bounds[-1:])
    bad = (sizes[:-1] < 0) | (ends > rows)
    if not ends.is_cuda and bad.any():
        group = int(bad.nonzero()[0])
        raise ValueError(
            f"quantize_groups: ends[{group}] is {int(ends[group])}, expected {int(bounds[group])} to {rows}"
        )
    any_bad = bad.any()
    sizes = sizes.masked_fill(any_bad, 0)
    padded_sizes = (sizes + (alignment - 1)) // alignment * alignment
    padded_ends = padded_sizes.cumsum(0)
    positions = torch.arange(length, device=ends.device)
    groups = torch.searchsorted(padded_ends[:-1], positions, right=True)
    offsets = positions - (padded_ends - padded_sizes)[groups]
    gather.copy_(torch.where(offsets < sizes[groups], bounds[groups] + offsets, -1))
    new_ends.copy_(padded_ends[:-1].masked_fill(any_bad, -1))


def quantize_groups(
    x: Tensor, format: str | QuantFormat, ends: Tensor, *, alignment: int | None = None, **options: Any
) -> tuple[QuantizedTensor, Tensor]:
    """Casts `x` `[R, K]` with zeros after each group, up to a multiple of `alignment` rows. Also returns new ends.

    `alignment` is a multiple of a block's height, and by default that. `options` are those of `quantize`.
    """
    op = "quantize_groups"
    format = resolve(op, "format", format)
    require_tensors(op, x=x, ends=ends)
    require_rank(op, "x", x, 2)
    require_rank(op, "ends", ends, 1)
    require_dtype(op, "ends", ends, torch.int32)
    height = format.block[1] if format.square and format.block[0] == 1 else format.block[0]
    if height == "whole":
        raise ValueError(f"{op}: block is {format.block}, expected one of a fixed height")
    alignment = height if alignment is None else alignment
    require_type(op, "alignment", alignment, int, "an int or None")
    if alignment < 1 or alignment % height:
        raise ValueError(f"{op}: alignment is {alignment}, expected a positive multiple of {height}")
    gather, padded_ends = _pad(ends, x.shape[0], alignment)
    return quantize(x, format, gather=gather, **options), padded_ends
