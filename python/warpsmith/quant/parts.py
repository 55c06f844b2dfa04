"""Brings the tensors of other libraries' checkpoints to the shapes and dtypes of a `QuantizedTensor`'s own."""

import math

import torch
from torch import Tensor

from warpsmith._core.checks import require_dtype, require_shape
from warpsmith.quant import buffers
from warpsmith.quant.format import QuantFormat

#: The largest E2M1 value times the largest E4M3 scale.
NVFP4_RANGE = 6.0 * 448.0
#: FP32 holds each of their values.
_NARROW_SCALES = (torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def joined_blocks(data: Tensor, scales: Tensor, format: QuantFormat) -> Tensor:
    """Data of `[..., blocks, a block's bytes]` beside scales of `[..., blocks]`, as whole rows."""
    count, size = buffers.PACKING[format.element]
    is_plain = format.layout == "row" and not (format.transposed_data or format.transposed_scales)
    is_split = data.dim() > 2 and format.block == (1, data.shape[-1] // size * count)
    has_own_rows = scales.shape == (math.prod(data.shape[:-1]), 1)
    if is_plain and is_split and scales.shape == data.shape[:-1] and not has_own_rows:
        return data.view(torch.uint8).flatten(-2)
    return data


def matrix_scales(op: str, scales: Tensor, format: QuantFormat, shape: tuple[int, ...]) -> Tensor:
    """The scales of values of `shape`, as those of one matrix."""
    if format.scale_type == "float32":
        scales = scales.float() if scales.dtype in _NARROW_SCALES else scales
        if scales.numel() == 1:
            return scales.reshape(1, 1).expand(buffers.grid_shape(format, *buffers.as_matrix(shape)))
    if scales.dim() < 3 or scales.shape[:-2] != shape[:-2]:
        return scales
    if math.prod(shape[:-2]) != 1:
        height = format.block[0]
        if format.transposed_data or format.transposed_scales or height == "whole":
            raise ValueError(
                f"{op}: scales has leading axes, expected none in a transposed format; wrap each matrix alone"
            )
        # Blocks and the layout's tiles run on from one matrix into the next.
        multiple = height * (128 if format.layout in ("padded", "swizzled") else 1)
        if shape[-2] % multiple != 0:
            raise ValueError(
                f"{op}: each matrix has {shape[-2]} rows and scales of its own, expected a multiple of {multiple}"
                " rows; wrap each matrix alone"
            )
    return scales.flatten(0, -2)


def given_amax(op: str, format: QuantFormat, **given: Tensor | None) -> tuple[str, Tensor] | None:
    """The name of the one among `amax`, `tensor_scale` and `global_scale` that came, and the amax that it means."""
    found = [(name, x) for name, x in given.items() if x is not None]
    if format.rule != "nvfp4":
        if found:
            raise ValueError(f"{op}: {found[0][0]} is given, expected None for the rule '{format.rule}'")
        return None
    if len(found) != 1:
        came = (
            f"{found[0][0]} and {found[1][0]} are given, expected one"
            if found
            else "amax is None, expected a tensor"
        )
        raise ValueError(
            f"{op}: {came} for the rule 'nvfp4'. Pass the largest magnitude as amax, a scale that multiplies the"
            " values (torchao's, ModelOpt's) as tensor_scale, or one that divides them (compressed-tensors') as"
            " global_scale"
        )
    name, x = found[0]
    require_dtype(op, name, x, torch.float32, torch.bfloat16, torch.float16)
    x = x.detach().float()
    return name, x if name == "amax" else x * NVFP4_RANGE if name == "tensor_scale" else NVFP4_RANGE / x


def stored_amax(
    op: str, name: str, amax: Tensor, format: QuantFormat, shape: tuple[int, ...]
) -> tuple[QuantFormat, Tensor]:
    """An amax for each matrix is stored for each of its rows, in a format that says so."""
    lines, _ = buffers.data_shape(format, *buffers.as_matrix(shape))
    expected, leading = lines if format.amax_per_row else 1, shape[:-2]
    if leading and amax.numel() != expected and amax.shape in (leading, (*leading, 1), (*leading, 1, 1)):
        if format.transposed_data or format.square or format.block[0] != 1:
            raise ValueError(
                f"{op}: {name} has a value for each matrix, expected one in all with transposed data, square or"
                " blocks that span rows; wrap each matrix alone"
            )
        return format.replace(amax_per_row=True), amax.flatten().repeat_interleave(shape[-2])
    require_shape(op, name, (amax.numel(),), (expected,))
    return format, amax.flatten().contiguous()
