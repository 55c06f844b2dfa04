import pytest
import torch

import warpsmith as ws
from support.groups import SIZES, assert_pinned_backend_ran
from warpsmith import reference
from warpsmith.selftest.oracles.groups import assert_exact, ends_of, integers

BF16 = torch.bfloat16
SHAPE = (136, 264)


def operands(sizes, dtype, device, shape=SHAPE, make=integers):
    a, b = (make(sum(sizes) + 3, width, dtype=dtype, device=device) for width in shape)
    a[-3:] = b[-3:] = torch.nan
    return a, b, ends_of(sizes, device)


def buffers(count, dtype, device, column_major=False, shape=SHAPE):
    """Separate buffers of NaN in no order of address, each inside a wider one."""
    rows, columns = shape[::-1] if column_major else shape
    frames = [torch.full((rows + 2, columns + 16), torch.nan, dtype=dtype, device=device) for _ in range(count)][
        ::-1
    ]
    views = [frame[1:-1, 8:-8] for frame in frames]
    return [view.T for view in views] if column_major else views, frames


@pytest.mark.sanitizer
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "fp32 out"])
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("sizes", list(SIZES.values())[:3], ids=list(SIZES)[:3])
def test_overwrites_discrete_buffers_and_nothing_else(device, dtype, sizes, column_major, wide):
    a, b, ends = operands(sizes, dtype, device)
    outs, frames = buffers(len(sizes), torch.float32 if wide else dtype, device, column_major)
    ws.grouped_weight_gradient(a, b, ends, out=ws.ExpertBuffers(outs))
    assert_pinned_backend_ran(device, dtype)
    assert_exact(torch.stack(outs), reference.grouped_mm(a.double().T, b.double(), ends))
    assert all((~frame.isnan()).sum() == SHAPE[0] * SHAPE[1] for frame in frames)


@pytest.mark.parametrize("out_dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [SHAPE, (520, 768), (13, 7)], ids=str)
def test_dense_and_discrete_outputs_have_the_same_bits(device, out_dtype, shape):
    sizes = [300, 0, 1, 129] * 4
    a, b, ends = operands(sizes, BF16, device, shape, make=torch.randn)
    dense = torch.full((len(sizes), *shape), torch.nan, dtype=out_dtype, device=device)
    ws.grouped_weight_gradient(a, b, ends, out=dense)
    for _ in range(2):  # The second finds the first's descriptors in its workspace.
        outs = [torch.full_like(dense[0], torch.nan) for _ in sizes]
        ws.grouped_weight_gradient(a, b, ends, out=ws.ExpertBuffers(outs))
        assert torch.equal(torch.stack(outs), dense)
    assert torch.equal(dense.to(BF16), ws.grouped_mm(a.T, b, ends))


@pytest.mark.sanitizer
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("column_major", [False, True])
def test_accumulates_in_float32_and_leaves_empty_groups_alone(device, dtype, discrete, column_major):
    sizes = SIZES["empty first, last and adjacent"]
    a, b, ends = operands(sizes, dtype, device)
    before = integers(len(sizes), *SHAPE, dtype=torch.float32, device=device) + 4096.5
    before[0], before[2] = -0.0, 1e-42  # Adding a zero would change the first, and flushing the second.
    out = before.mT.contiguous().mT if column_major else before.clone()
    for _ in range(2):
        ws.grouped_weight_gradient(a, b, ends, out=ws.ExpertBuffers(out) if discrete else out, accumulate=True)
    assert_pinned_backend_ran(device, dtype)
    assert_exact(out, before.double() + 2 * reference.grouped_mm(a.double().T, b.double(), ends))
    assert torch.equal(out[[0, 2]].view(torch.int32), before[[0, 2]].view(torch.int32))


@pytest.mark.sanitizer
@pytest.mark.parametrize("column_major", [False, True])
def test_accumulates_in_the_operands_dtype_as_a_separate_addition_would(device, dtype, column_major):
    sizes = SIZES["empty first, last and adjacent"]
    a, b, ends = operands(sizes, dtype, device)
    before = torch.randn(len(sizes), *SHAPE, dtype=dtype, device=device)
    out = before.mT.contiguous().mT if column_major else before.clone()
    ws.grouped_weight_gradient(a, b, ends, out=out, accumulate=True)
    assert_pinned_backend_ran(device, dtype)
    assert torch.equal(out, before + reference.grouped_mm(a.double().T, b.double(), ends).to(dtype))


@pytest.mark.parametrize("sm_count", [1, 7, 114])
@pytest.mark.parametrize("out_dtype", [BF16, torch.float32], ids=str)
def test_short_groups_repeat_bit_for_bit(gpu, sm_count, out_dtype, monkeypatch):
    """Each block changes its output's descriptor on nearly every tile."""
    monkeypatch.setenv("WARPSMITH_SM_COUNT", str(sm_count))
    sizes = [(5 * e) % 9 for e in range(150)]
    a, b, ends = operands(sizes, BF16, gpu, (384, 256))
    exact = reference.grouped_mm(a.double().T, b.double(), ends)
    out = torch.empty(exact.shape, dtype=out_dtype, device=gpu)
    discrete = ws.ExpertBuffers(out)
    for _ in range(10):
        out.fill_(torch.nan)
        ws.grouped_weight_gradient(a, b, ends, out=discrete)
        assert_exact(out, exact)
    assert_pinned_backend_ran(gpu, BF16)


def test_follows_a_buffer_that_was_given_new_memory(device):
    a, b, ends = operands([5, 6], BF16, device, (8, 8))
    outs = [torch.zeros(8, 8, device=device) for _ in range(2)]
    discrete, old = ws.ExpertBuffers(outs), outs[1].detach()
    outs[1].data = torch.zeros(8, 8, device=device)
    ws.grouped_weight_gradient(a, b, ends, out=discrete)
    assert_exact(torch.stack(outs), reference.grouped_mm(a.double().T, b.double(), ends))
    assert not old.any()


def test_autograd_notices_that_the_output_changed(device):
    a, b, ends = operands([5], BF16, device, (8, 8))
    out = torch.zeros(1, 8, 8, device=device)
    product = (torch.ones_like(out, requires_grad=True) * out).sum()
    ws.grouped_weight_gradient(a, b, ends, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.compiles
@pytest.mark.parametrize("discrete", [False, True])
def test_compiles_as_one_graph(device, discrete):
    a, b, ends = operands([5, 6], BF16, device, (8, 16))
    outs = [torch.ones(8, 16, device=device) for _ in range(2)] if discrete else torch.ones(2, 8, 16, device=device)
    out = ws.ExpertBuffers(outs) if discrete else outs
    torch.compiler.reset()
    torch.compile(ws.grouped_weight_gradient, fullgraph=True)(a, b, ends, out=out, accumulate=True)
    assert_exact(torch.stack(list(outs)), 1 + reference.grouped_mm(a.double().T, b.double(), ends))


def test_bad_outputs_are_refused(device):
    a, b, ends = operands([5, 6], BF16, device, (8, 16))
    out = torch.zeros(2, 8, 16, device=device)
    for options, error, message in (
        ({"out": out.half(), "accumulate": True}, TypeError, "out has dtype float16, expected bfloat16 or float32"),
        ({"out": list(out)}, TypeError, "out is of type list, expected a tensor or ExpertBuffers"),
        ({"out": out[:1]}, ValueError, r"out has shape \[1, 8, 16\], expected \[2, 8, 16\]"),
        ({"out": out[:1].expand(2, 8, 16)}, ValueError, "out overlaps itself"),
        ({"out": ws.ExpertBuffers(out[:1])}, ValueError, r"out_pointers has shape \[1\], expected \[2\]"),
    ):
        with pytest.raises(error, match=message):
            ws.grouped_weight_gradient(a, b, ends, **options)
    for outs, message in (
        ([], "no buffers came"),
        ([out[0], out[1].T], "buffer 1 is torch.float32 .16, 8."),
        ([out[0, :, 1:]], "buffer 0 starts at 0x.*, expected a multiple of 16"),
        ([out[0], out[0]], "a buffer came twice"),
    ):
        with pytest.raises(ValueError, match=message):
            ws.ExpertBuffers(outs)
