"""The CuTe DSL's NVFP4 quantize-transpose against the built-in one."""

import pytest
import torch

import warpsmith as ws
from support.plugins import calls
from warpsmith import backends, quant
from warpsmith.reference import quant as quant_oracle
from warpsmith.selftest.compare import assert_equal
from warpsmith.selftest.oracles.quant import array, assert_cast

ROW, SWIZZLED = (ws.QuantFormat.preset("nvfp4", layout=layout) for layout in ("row", "swizzled"))
BF16 = torch.bfloat16


@pytest.fixture
def cuda(examples, monkeypatch):
    ws.plugins.load(examples / "cute_nvfp4.py")
    if backends.why_no_gpu() is not None:
        pytest.skip("no GPU")
    if "cute" not in ws.available_backends("cuda"):
        pytest.skip("needs nvidia-cutlass-dsl, and sm_89 or later")
    monkeypatch.setenv("WARPSMITH_STRICT", "1")
    return torch.device("cuda")


def assert_same_bits(actual, expected):
    for ours, built_in in zip(actual, expected, strict=True):
        for name, a, b in zip(("codes", "scales"), ours.buffers(), built_in.buffers(), strict=False):
            assert_equal(a, b, name)
        torch.testing.assert_close(ours.amax, built_in.amax, rtol=0, atol=0, equal_nan=True)  # Any NaN will do.


def check(x, format=ROW, **options):
    actual = quant.quantize_both(x, format, backend="cute", **options)
    assert ws.last_backend("quantize") == "cute"
    assert_same_bits(actual, quant.quantize_both(x, format, **options))
    return actual


@pytest.mark.parametrize("format", [ROW, SWIZZLED], ids=["row", "swizzled"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("shape", [(16, 16), (128, 256), (48, 400), (3, 112, 80), (4112, 1040)], ids=str)
def test_the_same_bits_as_the_built_in(cuda, format, dtype, shape, fenced):
    check((torch.randn(shape, device=cuda) * torch.randn(shape, device=cuda).mul(2).exp2()).to(dtype), format)


def test_the_same_bits_as_the_oracle(cuda):
    x = torch.randn(144, 272, device=cuda).to(BF16)
    for result in check(x):
        assert_cast(result, quant_oracle.cast(array(x), result.format))


@pytest.mark.parametrize("size", [0.0, 1e-39, 1e-36, 1.0, 1e37])
@pytest.mark.parametrize(
    "special", [-0.0, float("nan"), -float("nan"), -float("inf")], ids=["-0", "nan", "-nan", "-inf"]
)
def test_extreme_values(cuda, size, special):
    x = (torch.randn(64, 160, device=cuda) * size).to(BF16)
    x[3, 5], x[16:32, 32:48], x[48:, :16] = special, special, 0
    check(x)


def test_every_bf16_value_under_given_amaxes(cuda):
    x = torch.arange(-(2**15), 2**15, device=cuda).short().view(BF16).view(256, 256)
    for amaxes in ([2688.0, 6.0], [1e-30, 3e38], [0.0, 0.37]):
        check(x, amax=tuple(torch.tensor([amax], device=cuda) for amax in amaxes))


def test_it_follows_the_stream_into_a_graph(cuda):
    static, fresh = torch.randn(2, 256, 384, device=cuda).to(BF16)
    check(static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = quant.quantize_both(static, ROW, backend="cute")
    static.copy_(fresh / 8)
    graph.replay()
    assert_same_bits(replayed, quant.quantize_both(fresh / 8, ROW))


DECLINED = {
    "both directions": lambda x, **options: (ws.quantize(x, ROW, **options),),
    "plain NVFP4": lambda x, **options: quant.quantize_both(x, ROW, ROW.columnwise(hadamard=True), **options),
    "only casts to": lambda x, **options: quant.quantize_both(x, "mxfp4", **options),
    "no gather": lambda x, **options: quant.quantize_both(
        x, ROW, gather=torch.arange(16).to(x.device).int(), **options
    ),
    "no swiglu": lambda x, **options: quant.quantize_both(x, ROW, swiglu=quant.Swiglu(), **options),
    "x is torch.float32": lambda x, **options: quant.quantize_both(x.float(), ROW, **options),
    "whole blocks": lambda x, **options: quant.quantize_both(x[:17], ROW, **options),
    "from 1 to": lambda x, **options: quant.quantize_both(x[:0], ROW, **options),
    "contiguous": lambda x, **options: quant.quantize_both(x.T, ROW, **options),
    "aligned": lambda x, **options: quant.quantize_both(x.flatten()[1:257].view(16, 16), ROW, **options),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_it_declines_what_it_does_not_handle(cuda, reason, monkeypatch):
    monkeypatch.delenv("WARPSMITH_STRICT")
    x = torch.randn(32, 64, device=cuda).to(BF16)
    with pytest.warns(ws.FallbackWarning, match=reason):
        actual = DECLINED[reason](x, backend="cute")
    assert calls() == {"quantize": 0}
    for ours, built_in in zip(actual, DECLINED[reason](x), strict=True):
        assert all(map(torch.equal, ours.buffers(), built_in.buffers()))
