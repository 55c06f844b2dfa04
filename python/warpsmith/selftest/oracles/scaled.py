"""Quantized operands whose products are exact, the ways of grouping their rows, and FP64 products."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import warpsmith as ws
from warpsmith._core.tensors import round_up
from warpsmith.quant import QuantFormat, QuantizedTensor, buffers
from warpsmith.selftest.compare import Device, Function
from warpsmith.selftest.oracles.groups import integers

BF16 = torch.bfloat16
preset = ws.QuantFormat.preset


class Recipe(NamedTuple):
    """The formats of the three products' operands."""

    rows: ws.QuantFormat  # Activations and gradients, in blocks along their rows.
    weights: ws.QuantFormat  # [E, N, K], in blocks along K.
    tokens: ws.QuantFormat  # The operands of the weight gradient.

    @property
    def granule(self) -> int:
        """What divides the bounds of the weight gradient's groups."""
        return 16 if self.tokens.hadamard else 1


def recipe(rows: QuantFormat, weights: QuantFormat | None = None, **tokens: Any) -> Recipe:
    return Recipe(rows, weights or rows, rows.columnwise(**tokens))


RECIPES = {
    "fp8": recipe(preset("fp8"), preset("fp8_128x128"), transposed_data=True),
    "fp8-column": recipe(
        preset("fp8", layout="column"),
        preset("fp8_128x128", layout="column"),
        transposed_data=True,
        transposed_scales=True,
    ),
    "fp8-tiles": Recipe(preset("fp8"), preset("fp8_128x128"), preset("fp8_128x128").columnwise()),
    # Its other direction keeps the codes in rows, across the sums.
    "fp8-1x128": recipe(preset("fp8")),
    "mxfp8": recipe(preset("mxfp8")),
    "mxfp8-swizzled": recipe(preset("mxfp8", layout="swizzled")),
    "mxfp8_e5m2-column": recipe(preset("mxfp8_e5m2", layout="column")),
    "mxfp4": recipe(preset("mxfp4")),
    "nvfp4": recipe(preset("nvfp4")),
    "nvfp4-hadamard": recipe(
        preset("nvfp4", layout="swizzled"), preset("nvfp4", layout="swizzled", square=True), hadamard=True
    ),
}
# One for each kernel and each way of decoding.
KINDS = {name: RECIPES[name] for name in ("fp8", "fp8-tiles", "fp8-1x128", "mxfp8", "mxfp4", "nvfp4")}

_SCALES = torch.tensor([0.5, 1, 2])


def drawn(table: Tensor, shape: Sequence[int], device: Device) -> Tensor:
    return table.to(device)[torch.randint(len(table), shape, device=device, dtype=torch.int32)]


def exact(shape: Sequence[int], format: QuantFormat, device: Device, largest: int = 2) -> QuantizedTensor:
    """Integers up to `largest`, under a scale of 1/2, 1 or 2 that is drawn for each block."""
    q = ws.QuantizedTensor.empty(shape, format, device=device)
    if format.element == "e2m1":
        nibbles = [0, 0x2, 0xA, 0x4, 0xC][: 2 * largest + 1]
        codes = torch.tensor([low | high << 4 for low in nibbles for high in nibbles], dtype=torch.uint8)
    else:
        codes = torch.arange(-largest, largest + 1).to(buffers.DATA_DTYPES[format.element]).view(torch.uint8)
    scales = _SCALES.to(buffers.SCALE_DTYPES[format.scale_type]).view(q.scale_buffer.dtype)
    q.codes.copy_(drawn(codes, q.codes.shape, device))
    q.scale_buffer.copy_(drawn(scales, q.scale_buffer.shape, device))
    if q.amax is not None:
        q.amax.fill_(2688 * 2)  # The tensor's scale is 2.
    return q


def rounded(shape: Sequence[int], format: QuantFormat, device: Device) -> QuantizedTensor:
    return ws.quantize(torch.randn(shape, device=device), format)


def values(x: Any) -> Tensor:
    """In FP64. A Hadamard transform is kept, since the products that have it on both sides cancel it."""
    return (x if isinstance(x, torch.Tensor) else x.dequantize(keep_hadamard=True)).double()


def _scale_places(q: QuantizedTensor) -> Tensor:
    """Where the scale of each block is in the buffer, found a byte of the index at a time."""
    index, dtype = torch.arange(len(q.scale_buffer), device=q.device), q.scale_buffer.dtype
    planes = (
        ws.QuantizedTensor(q.format, q.shape, q.codes, (index >> shift & 255).to(dtype)).scale_grid().view(dtype)
        for shift in (0, 8, 16)
    )
    return torch.stack([plane.long() << 8 * byte for byte, plane in enumerate(planes)]).sum(0)


def poison(q: QuantizedTensor, dead: Tensor) -> QuantizedTensor:
    """Puts NaN in the codes of the rows that `dead` marks, and in the scales of blocks with no other rows."""
    if q.format.element != "e2m1":
        (q.codes.T if q.format.transposed_data else q.codes)[dead] = 0x7F
    height = int(q.format.block[0])
    blocks = torch.nn.functional.pad(dead, (0, -len(dead) % height), value=True).view(-1, height).all(1)
    q.scale_buffer[_scale_places(q)[blocks]] = torch.nan if q.format.scale_type == "float32" else 0xFF
    return q


class Grouping(NamedTuple):
    rows: int
    spans: list[slice]
    keywords: dict[str, Any]

    def dead(self, device: Device) -> Tensor:
        dead = torch.ones(self.rows, dtype=torch.bool)
        for span in self.spans:
            dead[span] = False
        return dead.to(device)

    def operand(self, width: int, format: QuantFormat, device: Device, make: Function = exact) -> QuantizedTensor:
        return poison(make((self.rows, width), format, device), self.dead(device))

    def weights(
        self, outputs: int, inputs: int, format: QuantFormat, device: Device, make: Function = exact
    ) -> QuantizedTensor:
        """`[E, outputs, inputs]`, with NaN for the groups that are empty."""
        idle = torch.tensor([span.start == span.stop for span in self.spans], dtype=torch.bool, device=device)
        return poison(make((len(self.spans), outputs, inputs), format, device), idle.repeat_interleave(outputs))

    def bias(self, width: int, device: Device, dtype: torch.dtype = BF16) -> Tensor:
        return integers(len(self.spans), width, dtype=dtype, device=device)

    def alpha(self, device: Device) -> Tensor:
        """NaN for the groups that are empty."""
        factors = itertools.cycle([0.5, -1, 3, 0.25])
        alpha = [next(factors) if span.stop > span.start else torch.nan for span in self.spans]
        return torch.tensor(alpha, device=device)


FORMS = ("packed", "aligned", "masked")


def grouping(
    sizes: Sequence[int], device: Device, form: str = "packed", granule: int = 1, dead: int = 137
) -> Grouping:
    """Groups one after another, starting on multiples of 128, or in a capacity that is off the tile grid."""
    sizes = [round_up(size, granule) for size in sizes]
    capacity = round_up(max(sizes, default=0) + 21, granule)
    rooms = {
        "packed": sizes,
        "aligned": [round_up(size, 128) for size in sizes],
        "masked": [capacity] * len(sizes),
    }
    *starts, rows = itertools.accumulate(rooms[form], initial=0)
    spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    if form == "masked":
        return Grouping(rows, spans, {"counts": torch.tensor(sizes, dtype=torch.int32, device=device)})
    ends = torch.tensor([span.stop for span in spans], dtype=torch.int32, device=device)
    keywords = {"ends": ends, "alignment": 128 if form == "aligned" else 1}
    return Grouping(rows + round_up(dead, granule), spans, keywords)


def product(
    a: Any,
    b: Any,
    groups: Grouping,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
) -> Tensor:
    a, b = values(a), values(b)
    if gather is not None:
        found = (gather >= 0) & (gather < len(a))
        a = torch.where(found[:, None], a[gather * found], 0)
    result: Tensor = a.new_zeros(groups.rows, b.shape[2])
    for e, span in enumerate(groups.spans):
        result[span] = a[span] @ b[e] * (1 if alpha is None else alpha[e]) + (0 if bias is None else bias[e])
    return result


def outer(a: Any, b: Any, groups: Grouping, alpha: Tensor | None = None) -> Tensor:
    a, b = values(a), values(b)
    sums = torch.stack([a[span].T @ b[span] for span in groups.spans])
    return sums if alpha is None else sums * alpha.nan_to_num()[:, None, None]


def assert_within_accumulation(actual: Tensor, exact: Tensor, magnitudes: Tensor, format: QuantFormat) -> None:
    """Within the result's rounding, plus a share of the sum of the terms' magnitudes."""
    on_fp8_cores = format.scale_type == "float32" and ws.last_backend("scaled_mm") in ("sm90", "torch")
    allowed = torch.finfo(actual.dtype).eps / 2 * exact.abs() + 2.0 ** (-10 if on_fp8_cores else -19) * magnitudes
    wrong = ~((actual.double() - exact).abs() <= allowed + 2.0**-25 * (actual.dtype == torch.float16))
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} are off, first at {wrong.nonzero()[0]}"
