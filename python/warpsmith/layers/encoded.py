"""Frozen weights that stay in a quantized format. Each product decodes them into memory that it then frees."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.layers.recipe import Recipe
from warpsmith.layers.tape import Slot
from warpsmith.ops.matmul import Parts, Stack
from warpsmith.quant import casts
from warpsmith.quant.codebook import CodebookValues, decode_codebook
from warpsmith.quant.format import QuantFormat
from warpsmith.quant.tensor import QuantizedTensor

_FP8_SIDE = 128


class Codebook(NamedTuple):
    """A matrix as `CodebookValues`."""

    shape: tuple[int, int]
    #: Those of the codes, the levels and the scales, and if those are nested, of the three further tensors.
    slots: tuple[Slot, ...]
    block: int
    outer_block: int

    def takes(self, _recipe: Recipe) -> bool:
        return False

    def decode(self, tensors: Sequence[Any], out: Tensor) -> None:
        values = CodebookValues(tensors[0], tensors[1], tensors[2], self.block, *tensors[3:])
        decode_codebook(values._replace(outer_block=self.outer_block), out)


@functools.cache
def _row_format(element: Any, width: int, is_exponent: bool) -> QuantFormat:
    return QuantFormat(element, (1, width or "whole"), "ceil", "e8m0" if is_exponent else "float32")


class Blocks(NamedTuple):
    """A matrix, or one for each expert, with a scale for each block."""

    shape: tuple[int, ...]
    #: Those of the codes, as bytes, and of the scales: floats, or the bytes of E8M0.
    slots: tuple[Slot, ...]
    element: str
    #: A side of 0 is a whole one.
    block: tuple[int, int]
    #: The blocks start afresh after this many rows, as where a gate ends.
    period: int

    def takes(self, recipe: Recipe) -> bool:
        """Whether the codes are what the recipe multiplies, in both directions."""
        is_square = self.element == "e4m3" and self.block == (_FP8_SIDE, _FP8_SIDE)
        return recipe.is_fp8 and is_square and self.period % _FP8_SIDE == 0 and self.shape[-1] % _FP8_SIDE == 0

    def decode(self, tensors: Sequence[Tensor], out: Tensor) -> None:
        (codes, scales), (height, width), out = tensors, self.block, out.flatten(0, -2)
        is_exponent = scales.dtype == torch.uint8
        scales = scales if is_exponent else scales.float()
        if height != 1:  # With scales for each row, a matrix may end within a block.
            grids = scales.reshape(len(out) // self.period, -1, 1, scales.shape[-1] if width else 1)
            scales = grids.expand(-1, -1, height or self.period, -1).flatten(1, 2)[:, : self.period]
        parts = codes.reshape(len(out), -1).contiguous(), scales.contiguous().view(-1)
        casts.decode_into(QuantizedTensor(_row_format(self.element, width, is_exponent), out.shape, *parts), out)


Encoded = Codebook | Blocks


def decoded(parts: Sequence[Encoded], tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The matrices, each under the one before. `tensors` has those of their slots, in order."""
    sizes, (*stacked, _, columns) = [part.shape[-2] for part in parts], parts[0].shape
    out, given = tensors[0].new_empty((*stacked, sum(sizes), columns), dtype=dtype), iter(tensors)
    for part, place in zip(parts, out.split_with_sizes(sizes, -2), strict=True):
        part.decode([next(given) for _ in part.slots], place)
    return out


def operand(
    parts: Sequence[Encoded], tensors: Sequence[Tensor], recipe: Recipe | None, dtype: torch.dtype, transposed: bool
) -> Parts | Stack:
    """The weights of a product. All parts must take the recipe, if there is one."""
    if recipe is None:
        return Parts((decoded(parts, tensors, dtype),), transposed)
    codes, scales = (each[0] if len(each) == 1 else torch.cat([*each]) for each in (tensors[::2], tensors[1::2]))
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    codes = codes.flatten(0, -2).contiguous()
    values = QuantizedTensor(recipe.weights[0], tuple(codes.shape), codes, scales.contiguous().view(-1))
    return Stack(values, sum([part.shape[-2] for part in parts]), transposed)
