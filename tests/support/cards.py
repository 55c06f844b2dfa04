"""Made-up cards: CPU tensors take a card's routes, into stand-ins for PyTorch's GPU kernels.

Each stand-in asserts what the real call demands, reads the scales by their documented offsets, and leaves NaN where
the real one writes nothing.
"""

import contextlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType
from torch.nn.functional import grouped_mm as real_grouped_mm
from torch.nn.functional import scaled_mm as real_scaled_mm

from warpsmith import backends
from warpsmith._core.tensors import is_fake, round_up
from warpsmith.ops import matmul_routes

FP4, BF16 = torch.float4_e2m1fn_x2, torch.bfloat16
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
_BLOCKS = {
    ScalingType.BlockWise1x32: (32, torch.float8_e8m0fnu),
    ScalingType.BlockWise1x16: (16, torch.float8_e4m3fn),
}


def _elements(codes):
    """Of lines along K."""
    assert codes.is_contiguous()
    assert codes.data_ptr() % 16 == codes.shape[-1] % 16 == 0
    if codes.dtype != FP4:
        return codes.double()
    pairs = codes.view(torch.uint8).long()
    return _E2M1[torch.stack([pairs & 15, pairs >> 4], -1)].flatten(-2)


class _Operand:
    """Gives its matrices in the order in which their swizzled scales lie."""

    def __init__(self, codes, scales, scalings, swizzles, groups):
        self.elements, self.scales, self.scaling, self.read = _elements(codes), scales[0], scalings[0], 0
        self.outer = torch.ones(groups)
        assert self.scales.data_ptr() % 16 == 0
        if self.scaling in _BLOCKS:
            assert self.scales.is_contiguous()
            assert (self.scales.dtype, swizzles[0]) == (_BLOCKS[self.scaling][1], SwizzleType.SWIZZLE_32_4_4)
            assert len(swizzles) == len(scalings)
        if self.scaling == ScalingType.BlockWise1x16:
            self.outer = scales[1]
            assert (scalings[1], self.outer.dtype) == (ScalingType.TensorWise, torch.float32)
            assert (self.outer.shape, self.outer.is_contiguous()) == ((groups,), True)

    def next(self, group, part):
        elements = self.elements[part]
        lines, depth = elements.shape
        if self.scaling == ScalingType.RowWise:
            return elements * self.scales.view(self.elements.shape[:-1])[part][:, None]
        if self.scaling == ScalingType.BlockWise1x128:
            return elements * self.scales.repeat_interleave(128, 1)
        if self.scaling == ScalingType.BlockWise128x128:
            return elements * self.scales.T.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :depth]
        block = _BLOCKS[self.scaling][0]
        assert depth % 32 == 0
        line, column, width = (
            torch.arange(lines)[:, None],
            torch.arange(depth) // block,
            round_up(depth // block, 4),
        )
        atom = line // 128 * (width // 4) + column // 4
        offsets = self.read + atom * 512 + line % 32 * 16 + line % 128 // 32 * 4 + column % 4
        self.read += round_up(lines, 128) * width
        assert self.read <= self.scales.numel()
        return elements * self.scales.view(-1).float()[offsets] * self.outer[group]


def _operands(given, groups):
    assert given["mat_b"].shape[-1] % 16 == 0
    assert {given["mat_a"].dtype, given["mat_b"].dtype} != {torch.float8_e5m2}
    for side, codes in (("a", given["mat_a"]), ("b", given["mat_b"].mT)):
        yield _Operand(codes, *(given[f"{name}_{side}"] for name in ("scale", "scale_recipe", "swizzle")), groups)


def _spans(offs, length):
    assert (offs.dtype, offs.is_contiguous(), len(offs) < 1024) == (torch.int32, True, True)
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    assert all(0 <= span.start <= span.stop <= length for span in spans), "a device assertion"
    return spans


class Card:
    def __init__(self, capability):
        self.capability, self.calls = capability, []

    def untuned_card(self, op, backend, beside):
        backends.handed_over.pop(op, None)
        return 0 if backend or is_fake(beside) else self.capability

    def grouped_mm(self, a, b, *, offs):
        assert self.capability // 10 in (9, 10)
        assert a.dtype == b.dtype == BF16
        assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0
        self.calls.append(("grouped_mm", {}))
        spans = _spans(offs, len(a if b.dim() == 3 else b))
        # The first has PyTorch's checks. On a CPU with AMX, its values get the NaNs of the next row.
        out = real_grouped_mm(a, b, offs=offs).copy_(real_grouped_mm(a.float(), b.float(), offs=offs))
        if b.dim() == 3:
            out[spans[-1].stop :] = torch.nan
        else:
            out[[span.start == span.stop for span in spans]] = torch.nan
        return out

    def scaled_mm(self, **given):
        self.calls.append(("scaled_mm", given))
        is_mxfp4 = (given["mat_a"].dtype, given["scale_a"][0].dtype) == (FP4, torch.float8_e8m0fnu)
        if is_mxfp4:
            assert self.capability // 10 == 10
        else:  # PyTorch's own checks, which for MXFP4 count K in bytes.
            real_scaled_mm(**torch.utils._pytree.tree_map_only(torch.Tensor, _on_meta, given))
        a, b = (operand.next(0, ...) for operand in _operands(given, 1))
        return (a @ b.T).to(BF16)

    def scaled_grouped_mm(self, *, offs, **given):
        assert self.capability // 10 in (9, 10)
        self.calls.append(("scaled_grouped_mm", given))
        a, b = _operands(given, len(offs))
        (rows, depth), columns = a.elements.shape, b.elements.shape[-2]
        assert a.scaling not in _BLOCKS or a.scales.dim() == b.scales.dim() == 2
        sums_rows = b.elements.dim() == 2
        out = torch.full((*[len(offs)] * sums_rows, rows, columns), torch.nan, dtype=BF16)
        assert sums_rows or len(b.scales) == len(offs)
        for group, span in enumerate(_spans(offs, depth if sums_rows else rows)):
            left = a.next(group, (..., span) if sums_rows else span)
            right = b.next(group, (..., span) if sums_rows else group)
            if span.stop > span.start:
                out[group if sums_rows else span] = (left @ right.T).to(BF16)
        return out


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


@contextlib.contextmanager
def made_up(capability):
    """No route has been tried on it yet."""
    card = Card(capability)
    kernels = {name: getattr(card, name) for name in ("grouped_mm", "scaled_mm", "scaled_grouped_mm")}
    fresh = {"untuned_card": card.untuned_card, "_faults": {}, "_warned": set()}
    with mock.patch.multiple(F, **kernels), mock.patch.multiple(matmul_routes, **fresh):
        yield card
