"""Products through PyTorch's `grouped_mm`, `scaled_mm` and `scaled_grouped_mm`, and their operands' layouts.

`matmul_routes.py` decides which products come here. Those calls take no gather, trust their bounds and give
bfloat16 alone, so the passes of `src/gemm/handover.hpp` come before and after them.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from warpsmith._core.native import native
from warpsmith._core.tensors import round_up
from warpsmith.ops.matmul_operands import Groups, LayerGroups, Parts, Stack
from warpsmith.quant import casts
from warpsmith.quant.buffers import DATA_DTYPES, SCALE_DTYPES
from warpsmith.quant.format import PRESETS, QuantFormat
from warpsmith.quant.parts import NVFP4_RANGE
from warpsmith.quant.tensor import QuantizedTensor

#: The formats that PyTorch multiplies, with their blocks as they are stored: lines of codes, then along K.
SCHEMES = {
    **{name: PRESETS[name].replace(layout="swizzled") for name in ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")},
    "fp8": PRESETS["fp8"],
    "fp8_128x128": PRESETS["fp8_128x128"],
    "fp8_rowwise": QuantFormat(block=(1, "whole")),
}
_SCALING = {
    (1, 32): ScalingType.BlockWise1x32,
    (1, 16): ScalingType.BlockWise1x16,
    (1, 128): ScalingType.BlockWise1x128,
    (128, 128): ScalingType.BlockWise128x128,
    (1, "whole"): ScalingType.RowWise,
}
#: An atom of swizzled scales is for this many lines, by four blocks.
ATOM_LINES = 128


def stored_block(format: QuantFormat) -> Any:
    return format.block[::-1] if format.transposed_data else format.block


def _dense(x: Tensor) -> Tensor:
    """Contiguous and on 16 bytes, and with the usual stride even for an axis of size 1."""
    x = x.contiguous()
    return (x.clone() if x.data_ptr() % 16 else x).view(-1).view(x.shape)


class _Ends(NamedTuple):
    """A product's groups, and int32 `[E + 1]` whose first `E` are ends that PyTorch can trust."""

    bounds: Tensor | None = None
    alignment: int = 1
    ends: Any = None

    @staticmethod
    def of(groups: Groups, rows: int, granule: int = 1) -> "_Ends":
        if groups.bounds is None:
            return _Ends()
        made = _Ends(groups.bounds, groups.alignment, groups.bounds.new_empty(len(groups.bounds) + 1))
        native.handover_ends(*made, rows, granule)
        return made

    def gathered(self, x: Tensor, gather: Tensor | None) -> Tensor:
        """With zeros for the dead rows."""
        y = x.new_empty((len(x if gather is None else gather), x.shape[1]))
        native.handover_gather(*self, _dense(x).view(torch.uint8), gather, y.view(torch.uint8))
        return y


def _grid(q: QuantizedTensor) -> Tensor:
    """The scales as their buffer's dtype: `[blocks of lines, blocks along K]`."""
    grid = q.scale_grid().view(q.scale_buffer.dtype)
    return grid.T if q.format.transposed_data else grid


def _laid_out(format: QuantFormat, grid: Tensor) -> Tensor:
    """As PyTorch takes the scales of a matrix, or of each in a stack."""
    if format.scale_type != "float32":
        grid = F.pad(grid, (0, -grid.shape[-1] % 4, 0, -grid.shape[-2] % ATOM_LINES))
        atoms = grid.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32)).transpose(-4, -2)
        return _dense(atoms).view(grid.shape)
    if stored_block(format) == (1, 128):
        return _dense(grid.T).T
    return _dense(F.pad(grid, (0, -grid.shape[1] % 4))).T if format.block == (128, 128) else _dense(grid)


def _scales(q: QuantizedTensor) -> Tensor:
    """`_laid_out`, with no copy if the cast has written that layout."""
    format = q.format
    if format.layout == "swizzled" and format.transposed_scales == format.transposed_data:
        return _dense(q.scale_buffer).view(round_up(len(q.codes), ATOM_LINES), -1)
    return _laid_out(format, _grid(q))


class _Lines(NamedTuple):
    """An operand as it is stored, with K along its last axis."""

    source: QuantizedTensor
    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(q: QuantizedTensor) -> "_Lines":
        return _Lines(q, _dense(q.codes), _scales(q))

    @staticmethod
    def of_rows(q: QuantizedTensor, gather: Tensor | None) -> "_Lines":
        if gather is None:
            return _Lines.of(q)
        grid = F.pad(_grid(q), (0, 0, 1, 1))  # A row that is not there gets zeros.
        scales = _laid_out(q.format, grid.index_select(0, gather.clamp(-1, len(q.codes)) + 1))
        return _Lines(q, _Ends().gathered(q.codes, gather), scales)

    @staticmethod
    def of_stack(q: QuantizedTensor, count: int) -> "_Lines":
        if q.format.transposed_data:  # Each line holds a part of every matrix.
            codes = _dense(_dense(q.codes).view(torch.int64).unflatten(1, (count, -1)).transpose(0, 1))
            scales = _laid_out(q.format, _grid(q).unflatten(1, (count, -1)).transpose(0, 1))
            return _Lines(q, codes.view(torch.uint8), scales.flatten(1))
        codes = _dense(q.codes).unflatten(0, (count, -1))
        fills_atoms = codes.shape[1] % ATOM_LINES == 0
        scales = _scales(q) if fills_atoms else _laid_out(q.format, _grid(q).unflatten(0, (count, -1)))
        return _Lines(q, codes, scales.view(count, -1))

    @staticmethod
    def of_live(q: QuantizedTensor, live: Tensor) -> "_Lines":
        """With zeros in the places along K that are not `live`, whatever they held."""
        bits = live.to(torch.uint8)
        bits = bits[::2] * 0x0F + bits[1::2] * 0xF0 if q.format.element == "e2m1" else bits * 0xFF
        return _Lines(q, _dense(q.codes & bits), _laid_out(q.format, _grid(q) * live[:: q.format.block[0]]))

    def by_group(self, ends: Tensor) -> "_Lines":
        """Moves the atoms so that each group's lie together. The groups are along K, on multiples of 128."""
        down, along = len(self.scales) // ATOM_LINES, self.scales.shape[1] // 4
        edges = F.pad(F.pad(ends.long() // (4 * int(self.source.format.block[0])), (1, 0)), (0, 1), value=along)
        column, row = torch.arange(along, device=ends.device), torch.arange(down, device=ends.device)[:, None]
        group = torch.searchsorted(edges[1:], column, right=True)
        start, stop = edges[group], edges[group + 1]
        places = start * (down - 1) + row * (stop - start) + column
        atoms = self.scales.view(down * along, -1).view(torch.int64)
        moved = torch.empty_like(atoms).index_copy_(0, places.view(-1), atoms)
        return self._replace(scales=moved.view(torch.uint8).view(self.scales.shape))

    def arguments(self, side: str, count: int) -> dict[str, Any]:
        """The keywords of `scaled_mm`, or with a `count` of groups, of `scaled_grouped_mm`."""
        format, amax = self.source.format, self.source.amax
        codes, scaling = self.codes.view(DATA_DTYPES[format.element]), [_SCALING[stored_block(format)]]
        scales = [self.scales.view(SCALE_DTYPES[format.scale_type])]
        swizzles = [] if format.scale_type == "float32" else [SwizzleType.SWIZZLE_32_4_4]
        if scaling == [ScalingType.RowWise]:
            scales = [self.scales.view(codes.shape[:-1] if count else (-1, 1) if side == "a" else (1, -1))]
        if amax is not None:
            scales.append(amax.expand(max(count, 1)) / NVFP4_RANGE)
            scaling.append(ScalingType.TensorWise)
            swizzles.append(SwizzleType.NO_SWIZZLE)
        named = {
            "mat": codes if side == "a" else codes.mT,
            "scale": scales,
            "scale_recipe": scaling,
            "swizzle": swizzles,
        }
        return {f"{name}_{side}": value for name, value in named.items()}


def _scaled(a: _Lines, b: _Lines, ends: Tensor | None = None) -> Tensor:
    count = 0 if ends is None else len(ends)
    arguments = a.arguments("a", count) | b.arguments("b", count)
    if not count:
        return F.scaled_mm(**arguments)
    sums: Tensor = F.scaled_grouped_mm(**arguments, offs=ends)  # type: ignore[attr-defined]
    return sums


def _widened(q: QuantizedTensor) -> QuantizedTensor:
    """MXFP4 as MXFP8, which holds each of its values."""
    choices = {name: getattr(q.format, name) for name in ("block", "transposed_data")}
    format = SCHEMES["mxfp8"].replace(**choices, transposed_scales=q.format.transposed_data)
    result: QuantizedTensor = casts.cast(q, format)[0]
    return result


def product(
    a: Any,
    b: Stack | Parts,
    groups: Groups,
    gather: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    widens: bool = False,
) -> Tensor:
    """As `Product.into`, or with no `out`, as `Product.floats`."""
    if widens and isinstance(b, Stack):
        a, b = _widened(a), b._replace(values=_widened(b.values))
    safe = _Ends.of(groups, a.shape[0] if gather is None else len(gather))
    if isinstance(b, Parts):
        rows = _dense(a) if gather is None else _Ends().gathered(a, gather)
        sums = F.grouped_mm(rows, b.tensors[0].mT if b.transposed else b.tensors[0], offs=safe.ends[:-1])
    elif groups.number == 1:
        sums = _scaled(_Lines.of_rows(a, gather), _Lines.of(b.values))
    else:
        sums = _scaled(_Lines.of_rows(a, gather), _Lines.of_stack(b.values, groups.number), safe.ends[:-1])
    if groups.bounds is not None or bias is not None or out is not None:
        native.handover_rows(*safe, sums, bias, sums if out is None else out)
    return sums if out is None else out


def _grouped_sums(a: QuantizedTensor, b: QuantizedTensor, groups: Groups, safe: _Ends) -> Tensor:
    ends = safe.ends[:-1]
    if isinstance(groups, LayerGroups):
        lines = (_Lines.of(q) for q in (a, b))
    else:
        rows = torch.arange(a.shape[0], dtype=torch.int32, device=ends.device)
        live = rows < F.pad(groups.bounds, (0, 1))[torch.searchsorted(ends, rows, right=True)]  # type: ignore[arg-type]
        lines = (_Lines.of_live(q, live) for q in (a, b))
    left, right = (each.by_group(ends) for each in lines)
    return _scaled(left, right, ends)


def weight_gradient(
    out: Tensor,
    a: Any,
    b: Any,
    groups: Groups,
    gather: Tensor | None,
    pointers: Tensor | None,
    accumulate: bool,
    widens: bool = False,
) -> None:
    """As that of `matmul_gradient.py`, where `out` has the groups' axis unless there are `pointers`."""
    if widens:
        a, b = _widened(a), _widened(b)
    rows, is_float = b.shape[0], isinstance(a, Tensor)
    safe = _Ends.of(groups, rows, 16 if not is_float and a.format.hadamard else 1)
    if is_float:
        has_gaps = groups.alignment > 1
        a = safe.gathered(a, gather) if has_gaps or gather is not None else _dense(a)
        b = safe.gathered(b, None) if has_gaps else _dense(b)
    if out.stride(-1) != 1 and groups.bounds is not None:
        out, a, b = out.mT, b, a
    if is_float:
        sums = F.grouped_mm(a.T, b, offs=safe.ends[:-1])
    elif groups.bounds is None:
        sums = _scaled(_Lines.of(a), _Lines.of(b))[None]
    else:
        sums = _grouped_sums(a, b, groups, safe)
    native.handover_weight_gradient(*safe, rows, sums, out, pointers, accumulate)
