"""The two quantized copies of a weight: one for the forward product, and one for the input's gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.tensors import is_fake, round_up
from warpsmith.layers.recipe import Recipe
from warpsmith.layers.reuse import Copies, shared_copies
from warpsmith.ops.matmul import Stack
from warpsmith.quant import casts
from warpsmith.quant.format import QuantFormat
from warpsmith.quant.tensor import QuantizedTensor

Spec = tuple[QuantFormat, int, int]


def _height(format: QuantFormat) -> int:
    """The rows that share a scale."""
    down, across = (side if isinstance(side, int) else 1 for side in format.block)
    return max(down, across) if format.square else down


class Weight(NamedTuple):
    """The shape of a weight's matrices as they are stored: `[outputs, inputs]` unless `transposed`."""

    recipe: Recipe
    matrices: int
    rows: int
    columns: int
    transposed: bool = False

    @property
    def pitch(self) -> int:
        """The rows of a matrix with the zeros after it, which keep each block to one matrix."""
        if self.matrices == 1:
            return self.rows
        return round_up(self.rows, math.lcm(*map(_height, self.recipe.weights)))

    def spec(self, backward: bool) -> Spec:
        return self.recipe.weights[backward != self.transposed], self.matrices * self.pitch, self.columns

    def stack(self, values: QuantizedTensor) -> Stack:
        return Stack(values, self.rows, not values.format.transposed_data)

    def cast(
        self, parts: Sequence[Tensor], for_backward: bool, shares: bool, is_training: bool = False
    ) -> tuple[Stack, Any]:
        """The forward copy of the parts, each under the one before, and perhaps the values of the backward one.

        If it `shares`, they may be those of other passes. `shared_copies` says what `is_training` means for that.
        """
        copies = self.copies(parts, (False, True)[: 1 + for_backward], shares, is_training)
        return self.stack(copies[0]), copies[1] if for_backward else None

    def copies(
        self, parts: Sequence[Tensor], backward: Sequence[bool], shares: bool, is_training: bool = False
    ) -> list[QuantizedTensor]:
        if not (shares and self.recipe.keeps_weights) or is_fake(parts[0]):
            return self._completed({}, parts, backward)
        with shared_copies(parts, self.pitch, is_training) as made:
            return self._completed(made, parts, backward)

    def _completed(self, made: Copies, parts: Sequence[Tensor], backward: Sequence[bool]) -> list[QuantizedTensor]:
        specs = [self.spec(direction) for direction in backward]
        if missing := [casts.empty(parts[0], spec[0], spec[1:]) for spec in specs if spec[0].text not in made]:
            if is_fake(parts[0]):
                return missing
            if len(parts) > 1 and all(_can_join(parts, copy.format) for copy in missing):
                _cast_joined(parts, missing)
            else:
                whole = parts[0] if len(parts) == 1 else torch.cat(tuple(parts))
                gather = casts.padding_gather(whole, self.matrices, self.rows, self.pitch)
                casts.cast_into(whole.flatten(0, -2), missing, gather)
            made.update((copy.format.text, copy) for copy in missing)
        return [made[spec[0].text] for spec in specs]


def _can_join(parts: Sequence[Tensor], format: QuantFormat) -> bool:
    """Whether the parts' own casts make up that of them all."""
    height = {"row": max(_height(format), 16), "swizzled": 128}.get(format.layout)
    return format.rule != "nvfp4" and height is not None and all(len(part) % height == 0 for part in parts)


def _cast_joined(parts: Sequence[Tensor], copies: Sequence[QuantizedTensor]) -> None:
    """Casts each part into its place, which saves joining the floats."""
    total, columns = copies[0].shape
    pieces, start = [], 0
    for part in parts:
        pieces.append([_piece(copy, start, start + len(part)) for copy in copies])
        casts.cast_into(part, pieces[-1])
        start += len(part)
    for index, copy in enumerate(copies):
        if copy.format.transposed_scales and total * columns > 0:
            across = copy.scale_buffer.numel() * int(copy.format.block[0]) // total
            across //= 128 if copy.format.layout == "swizzled" else 1  # Then whole atoms lie side by side.
            grids = [piece[index].scale_buffer.view(across, -1) for piece in pieces]
            torch.cat(grids, 1, out=copy.scale_buffer.view(across, -1))


def _piece(whole: QuantizedTensor, start: int, stop: int) -> QuantizedTensor:
    """Some rows. Transposed scales, whose place has gaps, get memory of their own."""
    format, (rows, columns) = whole.format, whole.shape

    def share(size: int) -> slice:
        return slice(size * start // max(rows, 1), size * stop // max(rows, 1))

    codes = whole.codes[:, share(whole.codes.shape[1])] if format.transposed_data else whole.codes[start:stop]
    scales = whole.scale_buffer[share(whole.scale_buffer.numel())]
    scales = torch.empty_like(scales) if format.transposed_scales else scales
    return QuantizedTensor(format, (stop - start, columns), codes, scales)
