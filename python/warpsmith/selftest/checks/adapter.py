"""Packing a projection's adapters, their dropout, and decoding the 4-bit weights under them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith._core.tensors import KERNEL_DTYPES
from warpsmith.ops.adapters import Dropout, Factors, dropout, dropped_product, pack_adapters, packed_rank
from warpsmith.quant.codebook import CodebookValues, decode_codebook
from warpsmith.quant.stochastic import philox
from warpsmith.selftest.checks.drawn_case import Checks
from warpsmith.selftest.compare import assert_close, assert_equal
from warpsmith.selftest.stage import Stage


def _pack_adapters(stage: Stage) -> None:
    experts, inputs, dtype = stage.pick((), (), (stage.size(4),)), stage.size(200), stage.pick(*KERNEL_DTYPES)
    adapters, outputs = [], stage.size(9)
    for _ in range(stage.size(6, 1)):
        rank, size = stage.size(20, 1), stage.size(100)
        a, b = (torch.randn(*experts, *shape).to(dtype) for shape in ((rank, inputs), (size, rank)))
        adapters.append(Factors(a, b, outputs, stage.pick(1.0, 0.3, -2.0)))
        outputs += size + stage.pick(0, 5)
    actual = stage.on_device(pack_adapters)(adapters, outputs, stage.dtype)
    for half in (0, 1):
        downs, ups = [], []
        for a, b, start, scale in adapters:
            padding, factor = -a.shape[-2] % 8, scale if half else 1
            downs.append(F.pad(a.float() * factor, (0, 0, 0, padding)))
            ups.append(F.pad(b.float() * factor, (0, padding, start, outputs - start - b.shape[-2])))
        assert_equal(actual[0][half], torch.cat(downs, -2).to(stage.dtype), "packed a")
        assert_equal(actual[1][half], torch.cat(ups, -1).to(stage.dtype), "packed b")


def dropout_factors(state: Tensor, adapter: Dropout, rows: int, columns: int) -> Tensor:
    """What an adapter's dropout multiplies each element by."""
    draws = -(-columns // 8)
    words = philox(torch.stack([state[0], state[1] + adapter.stream, state[0] * 0])[None], rows * draws).cpu()
    numbers = words.view(torch.uint16).int().view(rows, 8 * draws)[:, :columns]
    return (numbers >= round(adapter.share * 65536)).double() / (1 - adapter.share or 1)


def _dropout(stage: Stage) -> None:
    x, total = torch.randn(2, *stage.matrix()).to(stage.dtype)
    state, adapter = torch.randint(2**62, (2,)), Dropout(1, stage.pick(0.0, 0.25, 0.5, 1.0), stage.size(40))
    factors = dropout_factors(state, adapter, *x.shape).float()
    dropped = torch.where(factors > 0, x.float() * factors, 0).to(x.dtype)
    assert_equal(stage.on_device(dropout)(x, adapter, state), dropped, "dropped")
    expected: Any = total + dropped
    stage.on_device(dropout, "total")(x, adapter, state, total=total)
    assert_equal(total, expected, "sum")


def _dropped_product(stage: Stage) -> None:
    rows, columns = stage.size(1200), stage.size(150) * stage.pick(1, 8, 8)
    shares = 0.0, 0.25, 0.5, 1.0
    adapters = [Dropout(stage.size(70, 1), stage.pick(*shares), stage.size(40)) for _ in range(stage.size(6, 1))]
    sizes, state = [packed_rank(adapter.rank) for adapter in adapters], torch.randint(2**62, (2,))
    shapes = {"wide": (rows, columns), "thin": (rows, sum(sizes)), "factor": (sum(sizes), columns)}
    given = {name: torch.randn(shape).to(stage.dtype) for name, shape in shapes.items()}
    result = stage.pick(*shapes)

    def product(wide: Tensor, thin: Tensor, factor: Tensor) -> Tensor:
        masks = [dropout_factors(state, adapter, rows, columns) for adapter in adapters]
        terms = list(zip(masks, thin.split(sizes, 1), factor.split(sizes), strict=True))
        if result == "wide":
            return torch.stack([mask * (left @ right) for mask, left, right in terms]).sum(0)
        if result == "thin":
            return torch.cat([(mask * wide) @ right.T for mask, _, right in terms], 1)
        return torch.cat([left.T @ (mask * wide) for mask, left, _ in terms])

    exact = product(*(x.double() for x in given.values()))
    sizes_of_terms = product(*(x.double().square() for x in given.values())).sqrt()
    dtype = stage.pick(stage.dtype, torch.float32) if result == "factor" else stage.dtype
    given[result] = torch.full(shapes[result], torch.nan, dtype=dtype)
    stage.on_device(dropped_product, result)(result, **given, adapters=adapters, random_state=state)
    assert_close(given[result], exact, floor=sizes_of_terms, name=result)


def _codebook(stage: Stage) -> None:
    size, block, outer_block = math.prod(stage.matrix()), stage.pick(8, 64, 4096), stage.pick(1, 256)
    codes, levels = torch.randint(256, (-(-size // 2),), dtype=torch.uint8), torch.randn(16)
    blocks, nested = -(-size // block), list[Any]()
    stored = scales = torch.randn(blocks)
    if stage.chance(0.5):
        stored = torch.randint(256, (blocks,), dtype=torch.uint8)
        nested = [torch.randn(256), torch.randn(-(-blocks // outer_block)), torch.randn(1), outer_block]
        scales = nested[0][stored.long()] * nested[1][torch.arange(blocks) // outer_block] + nested[2]
    nibbles = torch.stack([codes >> 4, codes & 15], 1).flatten()[:size].long()
    expected = (levels[nibbles] * scales[torch.arange(size) // block]).to(stage.dtype)

    def decode(*given: Any, out: Tensor) -> None:
        decode_codebook(CodebookValues(*(x.contiguous() if isinstance(x, Tensor) else x for x in given)), out)  # type: ignore[arg-type]

    out = torch.full_like(expected, torch.nan)
    stage.on_device(decode, "out")(codes, levels, stored, block, *nested, out=out)
    assert_equal(out, expected, "values")


CHECKS: Checks = {
    "adapter": {"pack_adapters": _pack_adapters, "adapter_dropout": _dropout, "dropped_product": _dropped_product},
    "codebook": {"decode_codebook": _codebook},
}
