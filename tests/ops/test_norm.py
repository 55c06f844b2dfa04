import functools

import pytest
import torch

import warpsmith as ws
from warpsmith import reference
from warpsmith.reference.norm import add_norm_inputs, norm_inputs
from warpsmith.selftest.compare import assert_close, assert_identical, assert_matches, evaluate, leaves

BF16 = torch.bfloat16


@pytest.mark.parametrize("mode", ["gemma", "llama", "none"])
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize(
    ("ours", "oracle", "inputs"),
    [(ws.rms_norm, reference.rms_norm, norm_inputs), (ws.add_rms_norm, reference.add_rms_norm, add_norm_inputs)],
    ids=["plain", "add"],
)
def test_offset_and_casting_modes(device, dtype, mode, offset, ours, oracle, inputs, fenced):
    ours = functools.partial(ours, eps=0.1, offset=offset, casting_mode=mode)
    assert_matches(ours, functools.partial(oracle, eps=0.1, offset=offset), inputs(45, 123, dtype, device), ulps=3)


@pytest.mark.parametrize(("mode", "code"), [("llama", 0), ("gemma", 1), ("none", -1)])
def test_each_mode_rounds_where_it_says(device, mode, code):
    x, weight = norm_inputs(64, 256, BF16, device).values()
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    expected = {
        "gemma": (x.float() * rstd * (weight.float() + 1)).to(BF16),
        "llama": ((x.float() * rstd).to(BF16) * (weight.float() + 1)).to(BF16),
        "none": x * rstd.to(BF16) * (weight + 1),
    }
    actual = ws.rms_norm(x, weight, offset=1.0, casting_mode=mode)
    assert torch.equal(actual, ws.rms_norm(x, weight, offset=1.0, casting_mode=code))
    for name, rounded in expected.items():
        differing = (actual != rounded).float().mean()  # The last bit of rstd tips a few roundings.
        assert differing < 0.002 if name == mode else differing > 0.1


def test_llama_weight_gradient_uses_the_rounded_row(device):
    x = norm_inputs(1, 256, BF16, device)["x"]
    weight = torch.ones(256, device=device, requires_grad=True)
    ws.rms_norm(x, weight, casting_mode="llama").sum().backward()
    assert torch.equal(weight.grad, ws.rms_norm(x)[0].float())


def test_without_a_weight_the_offset_is_unused(device, dtype, fenced):
    x = {"x": norm_inputs(9, 41, dtype, device)["x"]}
    assert_matches(functools.partial(ws.rms_norm, offset=5.0), reference.rms_norm, x)


@pytest.mark.sanitizer
@pytest.mark.parametrize("weight_dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("width", [64, 77])
def test_the_weight_keeps_its_own_dtype(device, dtype, weight_dtype, width, fenced):
    inputs = norm_inputs(9, width, dtype, device)
    inputs["weight"] = inputs["weight"].to(weight_dtype)
    results = assert_matches(ws.rms_norm, reference.rms_norm, inputs)
    assert (results["output 0"].dtype, results["gradient of weight"].dtype) == (dtype, weight_dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize("narrow", [BF16, torch.float16])
@pytest.mark.parametrize("width", [64, 77, 9001, 70001])
def test_an_fp32_residual_stays_fp32(device, narrow, width, fenced):
    inputs = add_norm_inputs(9, width, torch.float32, device)
    inputs["x"] = inputs["x"].to(narrow)
    results = assert_matches(ws.add_rms_norm, reference.add_rms_norm, inputs)
    assert results["output 0"].dtype == narrow
    assert torch.equal(results["output 1"], inputs["x"] + inputs["residual"])
    exact = evaluate(reference.add_rms_norm, inputs, torch.float64)
    assert_close(results["gradient of residual"], exact["gradient of residual"], torch.float32)


def test_a_narrower_residual_is_promoted(device):
    inputs = add_norm_inputs(9, 64, torch.float32, device)
    inputs["residual"] = inputs["residual"].to(BF16)
    assert assert_matches(ws.add_rms_norm, reference.add_rms_norm, inputs)["output 1"].dtype == torch.float32


def test_the_sum_is_rounded_before_the_statistics(device, dtype):
    x, weight, residual = add_norm_inputs(9, 200, dtype, device).values()
    y, total = ws.add_rms_norm(x, residual, weight)
    assert torch.equal(total, x + residual)
    again = ws.rms_norm(total, weight)  # Perhaps summed in another order.
    assert_close(y, again, ulps=1)
    assert dtype == torch.float32 or (y != again).float().mean() < 0.01


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("residual_dtype", [BF16, torch.float32])
def test_only_one_output_is_used(device, used, residual_dtype):
    inputs = add_norm_inputs(9, 64, BF16, device)
    inputs["residual"] = inputs["residual"].to(residual_dtype)
    weight = inputs.pop("weight")
    assert_matches(
        lambda **inputs: ws.add_rms_norm(**inputs, weight=weight)[used],
        lambda **inputs: reference.add_rms_norm(**inputs, weight=weight.double())[used],
        inputs,
    )


def test_a_gradient_shared_with_another_branch_survives(device, dtype):
    assert_matches(
        lambda x, weight: 2 * x + ws.rms_norm(x, weight),
        lambda x, weight: 2 * x + reference.rms_norm(x, weight),
        norm_inputs(9, 64, dtype, device),
    )


def test_x_and_residual_get_separate_gradient_tensors(device):
    inputs = leaves(add_norm_inputs(4, 16, BF16, device))
    sum(ws.add_rms_norm(**inputs)).sum().backward()
    assert inputs["x"].grad.data_ptr() != inputs["residual"].grad.data_ptr()


def test_statistics_do_not_overflow_fp16(device):
    x = torch.full((2, 4096), 60000.0, dtype=torch.float16, device=device)
    assert torch.equal(ws.rms_norm(x), torch.ones_like(x))


def test_a_nan_stays_in_its_row(device):
    inputs = norm_inputs(9, 13, BF16, device)
    clean = evaluate(ws.rms_norm, inputs)
    inputs["x"][4] = torch.nan
    others = [0, 1, 2, 3, 5, 6, 7, 8]
    dirty = evaluate(ws.rms_norm, inputs)
    names = ("output 0", "gradient of x")
    assert_identical({name: dirty[name][others] for name in names}, {name: clean[name][others] for name in names})


@pytest.mark.parametrize("norm", [ws.rms_norm, ws.layer_norm])
def test_the_weights_gradient_over_many_equal_narrow_rows(device, norm, monkeypatch):
    monkeypatch.setenv("WARPSMITH_SM_COUNT", "4")
    for _ in range(20):
        row, upstream, weight = torch.randn(3, 8, device=device)
        sums = [
            torch.autograd.grad(
                norm(row.expand(rows, 8), weight.requires_grad_()), weight, upstream.expand(rows, 8)
            )
            for rows in (3433, 1)
        ]
        torch.testing.assert_close(sums[0][0], 3433 * sums[1][0], rtol=2e-6, atol=0)


def test_zero_width(device, fenced):
    results = evaluate(ws.add_rms_norm, add_norm_inputs(3, 0, BF16, device))
    assert results["output 0"].shape == results["gradient of x"].shape == (3, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"casting_mode": "fp32"}, "casting_mode is 'fp32', expected 'gemma', 'llama' or 'none'"),
        ({"casting_mode": 2}, "casting_mode is '2'"),
        ({"eps": -1.0}, "eps is -1, expected"),
        ({"offset": float("nan")}, "offset is nan, expected"),
    ],
)
def test_bad_options(device, options, message):
    with pytest.raises(ValueError, match=message):
        ws.rms_norm(torch.ones(2, 4, device=device), **options)


def test_a_scalar_is_refused(device):
    with pytest.raises(ValueError, match=r"x has shape \[\], expected rank 1"):
        ws.rms_norm(torch.tensor(1.0, device=device))
