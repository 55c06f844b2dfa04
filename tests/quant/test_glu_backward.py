"""The backward pass of a gated activation, from FP8 to FP8.

Past a gate of 18 the sigmoid is 1 whatever the `exp`, so such gates let every bit be compared. Ordinary gates are
compared with FP64.
"""

import dataclasses

import numpy as np
import pytest
import torch

import warpsmith as ws
from warpsmith import quant, reference
from warpsmith.ops.glu import Glu
from warpsmith.reference import quant as oracle
from warpsmith.selftest.layouts import LAYOUTS
from warpsmith.selftest.oracles.quant import FP8_COLUMNS as COLUMNS
from warpsmith.selftest.oracles.quant import FP8_ROWS as ROWS
from warpsmith.selftest.oracles.quant import array, assert_same, preset
from warpsmith.selftest.oracles.quant_glu import CLAMPED, assert_dots, check, expected_casts, inputs_of


def ranks(codes):
    """In the order of their values, with one zero."""
    return np.where(codes < 128, codes, 128 - codes.astype(int))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("rows", "width"), [(0, 128), (5, 0), (1, 128), (131, 256), (144, 128), (256, 384)])
def test_any_number_of_rows(device, fenced, rows, width):
    x, values, grad_y, row_scale = inputs_of(rows, width, device)
    check(x, values, grad_y, row_scale)
    check(x, values, grad_y, None, glu=CLAMPED)


@pytest.mark.parametrize("rule", ["amax", "ceil"])
@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize("transposed_scales", [False, True])
def test_each_rule_and_layout_of_scales(device, fenced, rule, layout, transposed_scales):
    choices = {"rule": rule, "layout": layout, "transposed_scales": transposed_scales}
    rowwise, columnwise = ROWS.replace(**choices), COLUMNS.replace(**choices, amax_floor=0.5)
    for rows in (130, 144):
        check(*inputs_of(rows, 256, device, rowwise), rowwise, columnwise, CLAMPED)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout(device, fenced, layout):
    x, values, grad_y, row_scale = inputs_of(144, 128, device)
    check(x, values, layout(grad_y), layout(row_scale))
    codes = torch.zeros(144, 256 + 3, dtype=torch.uint8, device=device)[:, 3:].copy_(x.codes)
    check(dataclasses.replace(x, codes=codes), values, grad_y[:1, :1].expand(144, 128), row_scale[:1].expand(144))


@pytest.mark.parametrize("glu", [Glu(), CLAMPED], ids=["swiglu", "clamped"])
def test_nan_and_inf_spoil_only_their_blocks(device, fenced, glu):
    x, values, grad_y, row_scale = inputs_of(208, 256, device)
    grad_y[1, 2], grad_y[130, 200], row_scale[7] = torch.nan, -torch.inf, torch.nan
    for row, column in ((9, 5), (199, 300)):
        x.codes[row, column], values[row, column] = 0x7F, np.nan
    check(x, values, grad_y, row_scale, glu=glu)


@pytest.mark.parametrize("glu", [Glu(), Glu(alpha=1.702, limit=2.0, up_offset=1.0)], ids=["swiglu", "clamped"])
def test_ordinary_gates_against_autograd(device, fenced, glu):
    x, values, grad_y, row_scale = inputs_of(256, 256, device, saturated=False)
    *casts, row_dots = quant.glu_backward(x, grad_y, ROWS, COLUMNS, row_scale=row_scale, glu=glu)
    exact = torch.from_numpy(values).double().requires_grad_()
    y = reference.gated(exact, glu)
    scaled_y = row_scale.cpu()[:, None] * y
    scaled_y.backward(grad_y.cpu().double())
    for cast, wanted in zip(casts, expected_casts(exact.grad, scaled_y, ROWS, COLUMNS), strict=True):
        np.testing.assert_allclose(array(cast.scale_grid()), wanted.grid, rtol=2**-7)
        moved = np.abs(ranks(array(cast.codes)) - ranks(oracle.data_bytes(wanted)))
        assert moved.max() <= 1
        assert moved.mean() < 1e-3
    assert_dots(row_dots, grad_y.cpu() * y.detach())


def test_leading_axes_compiling_and_opcheck(device):
    def buffers(x, grad_y, row_scale):
        assert quant.fuses_glu_backward(x.format, ROWS, COLUMNS, grad_y.shape[-1], CLAMPED)
        *casts, row_dots = quant.glu_backward(x, grad_y, ROWS, COLUMNS, row_scale=row_scale, glu=CLAMPED)
        return [*(buffer for cast in casts for buffer in cast.buffers()), row_dots]

    x, _, grad_y, row_scale = inputs_of(6, 128, device)
    expected = buffers(x, grad_y, row_scale)
    assert ws.last_backend("glu_backward_quantize") == device.type
    torch.compiler.reset()
    compiled = torch.compile(buffers, fullgraph=True, backend="aot_eager")
    actual = compiled(dataclasses.replace(x, shape=(2, 3, 256)), grad_y.view(2, 3, 128), row_scale)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)
    glu = dataclasses.astuple(Glu(limit=7.0))
    arguments = *glu, grad_y, *x.operands(), ROWS.text, COLUMNS.text, row_scale, ""
    assert set(torch.library.opcheck(torch.ops.warpsmith.glu_backward_quantize, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": preset("mxfp8")}, "preactivation has the format mxfp8, expected E4M3"),
        ({"rowwise": ROWS.replace(square=True)}, "rowwise is .*, expected E4M3 .* 1 x 128"),
        ({"rowwise": ROWS.replace(rule="floor")}, "rowwise is .*, expected .* the amax or ceil rule"),
        ({"columnwise": ROWS.columnwise()}, "columnwise is .*, expected .* 128 x 1 with transposed_data"),
        ({"columnwise": COLUMNS.replace(element="e5m2")}, "columnwise is .*, expected E4M3"),
        ({"width": 64}, "the gate has 64 columns, expected a multiple of 128"),
        ({"glu": Glu(interleaved=True)}, "glu is interleaved"),
    ],
)
def test_what_is_not_fused_is_refused(change, message):
    call = {"format": ROWS, "rowwise": ROWS, "columnwise": COLUMNS, "width": 128, "glu": Glu()} | change
    assert not quant.fuses_glu_backward(*call.values())
    format, rowwise, columnwise, width, glu = call.values()
    x, _, grad_y, _ = inputs_of(2, width, "cpu", format)
    with pytest.raises(ValueError, match=message):
        quant.glu_backward(x, grad_y, rowwise, columnwise, glu=glu)
    operands = *dataclasses.astuple(glu), grad_y, *x.operands(), rowwise.text, columnwise.text, None, ""
    with pytest.raises(ValueError, match=r"glu_backward_quantize: .*, expected"):
        torch.ops.warpsmith.glu_backward_quantize(*operands)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"preactivation": torch.ones(2, 256)}, TypeError, "preactivation is of type Tensor"),
        ({"grad_y": torch.ones(2, 128)}, TypeError, "grad_y has dtype float32, expected bfloat16"),
        ({"grad_y": torch.ones(3, 128)}, ValueError, r"grad_y has shape \[3, 128\], expected \[2, 128\]"),
        ({"row_scale": torch.ones(3)}, ValueError, r"row_scale has shape \[3\], expected \[2\]"),
        ({"row_scale": torch.ones(2).half()}, TypeError, "row_scale has dtype float16, expected float32"),
        ({"glu": Glu(limit=0.0)}, ValueError, "limit is 0, expected a positive number"),
        ({"glu": Glu(alpha=torch.nan)}, ValueError, "alpha is nan"),
    ],
)
def test_bad_arguments(change, error, message):
    x, _, grad_y, _ = inputs_of(2, 128, "cpu")
    with pytest.raises(error, match=message):
        quant.glu_backward(
            **{"preactivation": x, "grad_y": grad_y, "rowwise": ROWS, "columnwise": COLUMNS} | change
        )
