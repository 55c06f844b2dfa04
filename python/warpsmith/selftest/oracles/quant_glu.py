"""The backward pass of a gated activation from FP8 to FP8. Past a gate of 18 every `exp` gives the same bits."""

from typing import Any

import torch
from torch import Tensor

from warpsmith import quant
from warpsmith.ops.glu import PLAIN_SWIGLU, Glu
from warpsmith.quant import QuantFormat, QuantizedTensor
from warpsmith.quant.casts import glu_backward_cast
from warpsmith.reference import quant as oracle
from warpsmith.reference.activation import glu_gradients
from warpsmith.reference.codecs import Array
from warpsmith.selftest.compare import Device
from warpsmith.selftest.oracles.quant import FP8_COLUMNS, FP8_ROWS, FP8_TILES, array, assert_cast, quantized, sample

CLAMPED = Glu(alpha=1.702, limit=24.0, up_offset=1.0)
#: On saturated gates they have SiLU's bits.
GELUS = Glu(activation="gelu"), Glu(activation="gelu_tanh")


def inputs_of(
    rows: int, width: int, device: Device, format: QuantFormat = FP8_ROWS, saturated: bool = True
) -> tuple[QuantizedTensor, Array, Tensor, Tensor]:
    """The preactivation and its values, `grad_y` and `row_scale`."""
    gate = 20 + 12 * torch.rand(rows, width) if saturated else 3 * torch.randn(rows, width)
    x = torch.cat([gate, 12 * torch.randn(rows, width)], 1).to(device)
    return *quantized(x, format), sample(rows, width, device=device), torch.randn(rows).to(device)


def expected_casts(
    grad: Tensor, scaled_y: Tensor, rowwise: QuantFormat, columnwise: QuantFormat
) -> list[oracle.Cast]:
    pairs = (grad, rowwise), (grad, columnwise), (scaled_y, columnwise)
    return [oracle.cast(array(values.bfloat16()), format) for values, format in pairs]


def assert_dots(row_dots: Tensor, terms: Tensor) -> None:
    terms = terms.view(len(terms), terms.shape[1] // 128, 128)
    wanted, actual = terms.sum(2), row_dots.cpu().double()
    assert (row_dots.dtype, row_dots.shape) == (torch.float32, wanted.shape)
    finite = wanted.isfinite()
    assert ((actual - wanted).abs() <= 2e-6 * terms.abs().sum(2))[finite].all()
    assert not actual[~finite].isfinite().any()


def check(
    x: QuantizedTensor,
    values: Array,
    grad_y: Tensor,
    row_scale: Tensor | None,
    rowwise: QuantFormat = FP8_ROWS,
    columnwise: QuantFormat = FP8_COLUMNS,
    glu: Glu = PLAIN_SWIGLU,
) -> None:
    *casts, row_dots = quant.glu_backward(x, grad_y, rowwise, columnwise, row_scale=row_scale, glu=glu)
    grad, scaled_y, terms = glu_gradients(torch.from_numpy(values), grad_y, row_scale, glu, torch.float32)
    expected = expected_casts(grad, scaled_y, rowwise, columnwise)
    for cast, wanted in zip(casts, expected, strict=True):
        assert_cast(cast, wanted)
    wants: dict[str, Any] = {
        "columnwise": (False, True),
        "floats": (True, True),
        "dots": False,
        "may_overwrite": False,
    }
    tiles = FP8_TILES.replace(rule=columnwise.rule, layout=columnwise.layout)
    by_rows, pair, floats, _ = glu_backward_cast(glu, grad_y, x, (rowwise, columnwise, tiles), row_scale, **wants)
    assert_cast(by_rows, expected[0])
    assert_cast(pair[1], oracle.cast(array(scaled_y.bfloat16()), tiles))
    for actual, exact in zip(floats, (grad, scaled_y), strict=True):
        torch.testing.assert_close(actual.cpu(), exact.bfloat16(), rtol=0, atol=0, equal_nan=True)
    if row_scale is None:
        assert row_dots is None
    else:
        assert row_dots is not None
        assert_dots(row_dots, terms)
