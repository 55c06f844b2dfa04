"""The sizes of a format's buffers, and the views between a flat buffer of scales and its layout.

Sizes may be symbolic, so they are worked out here. C++ checks them.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith._core.checks import require_dtype, require_shape
from warpsmith._core.limits import MAX_QUANTIZED, require_within
from warpsmith._core.tensors import round_up
from warpsmith.quant.format import QuantFormat, Side

DATA_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
    "e5m6": torch.uint8,
}
SCALE_DTYPES = {"float32": torch.float32, "e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}
# The fewest codes that a row may hold, and their bytes.
PACKING = {"e4m3": (1, 1), "e5m2": (1, 1), "e2m1": (2, 1), "e5m6": (8, 12)}


def _groups(size: int, group: int) -> int:
    return (size + group - 1) // group


def _blocks(size: int, side: Side) -> int:
    if side == "whole":
        return 1 if size > 0 else 0
    return _groups(size, side)


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The leading axes flattened into rows."""
    return math.prod(shape[:-1]), shape[-1]


def data_shape(format: QuantFormat, rows: int, columns: int) -> tuple[int, int]:
    lines, length = (columns, rows) if format.transposed_data else (rows, columns)
    codes, size = PACKING[format.element]
    return lines, _groups(length, codes) * size


def grid_shape(format: QuantFormat, rows: int, columns: int) -> tuple[int, int]:
    """As the layout sees it, after any transposition."""
    down, across = _blocks(rows, format.block[0]), _blocks(columns, format.block[1])
    return (across, down) if format.transposed_scales else (down, across)


def _padded_shape(format: QuantFormat, down: int, across: int) -> tuple[int, int]:
    if format.layout == "row":
        return down, across
    if format.layout == "column":
        return round_up(down, 4), across
    if format.layout == "packed":
        return round_up(down, 4), round_up(across, 4)
    if format.layout == "padded" and format.block[0 if format.transposed_scales else 1] == 1:
        return round_up(down, 4), round_up(across, 128)
    return round_up(down, 128), round_up(across, 4)


def scale_buffer_dtype(format: QuantFormat) -> torch.dtype:
    return torch.float32 if format.scale_type == "float32" else torch.uint8


def buffer_specs(format: QuantFormat, rows: int, columns: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of the codes, the scales and, for NVFP4, the amax."""
    codes = data_shape(format, rows, columns)
    down, across = _padded_shape(format, *grid_shape(format, rows, columns))
    specs = [(codes, torch.uint8), ((down * across,), scale_buffer_dtype(format))]
    if format.rule == "nvfp4":
        specs.append(((codes[0] if format.amax_per_row else 1,), torch.float32))
    return specs


def new_buffers(beside: Tensor, format: QuantFormat, rows: int, columns: int, first: int = 0) -> list[Tensor]:
    """Those of `buffer_specs`, from the `first` on."""
    require_within("quantize", "the number of values", rows * columns, MAX_QUANTIZED)
    return [beside.new_empty(shape, dtype=dtype) for shape, dtype in buffer_specs(format, rows, columns)[first:]]


def view_scales(buffer: Tensor, format: QuantFormat, rows: int, columns: int) -> Tensor:
    """The buffer with the dtype, shape and strides that matmuls take it in."""
    down, across = grid_shape(format, rows, columns)
    height, width = _padded_shape(format, down, across)
    if format.layout == "packed":
        return buffer.view(torch.int32).view(width // 4, height)[:, :down].T
    if format.layout == "column":
        buffer = buffer.view(width, height)[:, :down].T
    elif format.layout != "swizzled":
        buffer = buffer.view(height, width)
    return buffer.view(SCALE_DTYPES[format.scale_type])


def flatten_scales(op: str, scales: Tensor, format: QuantFormat, rows: int, columns: int) -> Tensor:
    """The inverse of `view_scales`, for any strides. Copies only where no view will do."""
    down, across = grid_shape(format, rows, columns)
    height, width = _padded_shape(format, down, across)
    if format.layout == "packed":
        require_dtype(op, "scales", scales, torch.int32)
        scales, width = scales.detach(), width // 4
    else:
        require_dtype(op, "scales", scales, SCALE_DTYPES[format.scale_type], scale_buffer_dtype(format))
        scales = scales.detach().view(scale_buffer_dtype(format))
    if format.layout in ("column", "packed"):
        require_shape(op, "scales", scales.shape, (down, width))
        scales = scales.T if height == down else F.pad(scales.T, (0, height - down))
    elif format.layout == "swizzled":
        require_shape(op, "scales, flattened,", (scales.numel(),), (height * width,))
    else:
        require_shape(op, "scales", scales.shape, (height, width))
    # The last view gives a single element the stride of 1 that a change of dtype needs.
    return scales.contiguous().view(1, scales.numel()).view(scales.numel()).view(scale_buffer_dtype(format))


def scale_grid(buffer: Tensor, format: QuantFormat, rows: int, columns: int) -> Tensor:
    """A scale for each block, in the coordinates of the input."""
    down, across = grid_shape(format, rows, columns)
    height, width = _padded_shape(format, down, across)
    if format.layout == "column":
        padded = buffer.view(width, height).T
    elif format.layout == "packed":
        padded = buffer.view(width // 4, height, 4).transpose(0, 1).reshape(height, width)
    elif format.layout == "swizzled":
        padded = buffer.view(height // 128, width // 4, 32, 4, 4).transpose(1, 3).reshape(height, width)
    else:
        padded = buffer.view(height, width)
    grid = padded[:down, :across]
    return (grid.T if format.transposed_scales else grid).view(SCALE_DTYPES[format.scale_type])
