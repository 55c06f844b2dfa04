import functools

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from warpsmith import reference
from warpsmith._core.native import native
from warpsmith.reference.activation import swiglu_inputs
from warpsmith.selftest.compare import assert_close, assert_matches, evaluate


@pytest.mark.parametrize(("gate", "down"), [(0.7, 1.3), (1.5, 0.5)])
def test_multipliers(device, dtype, gate, down, fenced):
    options = {"gate_multiplier": gate, "down_multiplier": down}
    ours, oracle = (functools.partial(function, **options) for function in (ws.swiglu, reference.swiglu))
    assert_matches(ours, oracle, swiglu_inputs(63, 41, dtype, device))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_rounds_where_pytorch_does(device, narrow):
    gate, up = swiglu_inputs(64, 512, narrow, device).values()
    assert (ws.swiglu(gate, up) != F.silu(gate) * up).float().mean() < 0.002


@pytest.mark.parametrize("width", [64, 431])
def test_packed_has_the_bits_of_two_tensors(device, dtype, width):
    inputs = swiglu_inputs(7, width, dtype, device)
    apart = evaluate(ws.swiglu, inputs)
    packed = evaluate(ws.swiglu, {"gate": torch.cat(list(inputs.values()), -1)})
    assert torch.equal(packed["output 0"], apart["output 0"])
    assert torch.equal(
        packed["gradient of gate"], torch.cat([apart["gradient of gate"], apart["gradient of up"]], -1)
    )


@pytest.mark.sanitizer
def test_the_backward_pass_can_repeat_the_forward(device, dtype, fenced):
    gate, up = swiglu_inputs(7, 123, dtype, device).values()
    *grads, again = (torch.empty_like(gate) for _ in range(3))
    native.swiglu_backward(torch.ones_like(gate), gate, up, *grads, again, 0.7, 1.3, "")
    assert torch.equal(again, ws.swiglu(gate, up, gate_multiplier=0.7, down_multiplier=1.3))


def test_saturated_gates_stay_finite(device, dtype):
    gate = torch.tensor([-1e4, -200, -88.5, -20, 0, 20, 88.5, 200, 1e4], dtype=dtype, device=device)
    inputs = {"gate": gate, "up": torch.full_like(gate, 0.25)}
    actual, exact = evaluate(ws.swiglu, inputs), evaluate(reference.swiglu, inputs, torch.float64)
    for name in exact:
        for index in range(len(gate)):
            assert_close(actual[name][index], exact[name][index], floor=1e-20, name=f"{name} at {gate[index]}")


def test_a_scalar(device):
    inputs = {name: x[0, 0] for name, x in swiglu_inputs(1, 1, torch.float32, device).items()}
    assert_matches(ws.swiglu, reference.swiglu, inputs)


def test_an_odd_packed_width_is_refused(device):
    with pytest.raises(ValueError, match=r"packed gate has shape \[2, 7\], expected an even last axis"):
        ws.swiglu(torch.ones(2, 7, device=device))


@pytest.fixture(params=["tanh", "none"])
def form(request):
    return request.param


def geglus(form):
    return [functools.partial(module.geglu, approximate=form) for module in (ws, reference)]


@pytest.mark.sanitizer
def test_geglu_packed_and_apart(device, dtype, form, fenced):
    inputs = swiglu_inputs(9, 431, dtype, device)
    apart = assert_matches(*geglus(form), inputs)
    packed = assert_matches(*geglus(form), {"gate": torch.cat(list(inputs.values()), -1)})
    assert torch.equal(packed["output 0"], apart["output 0"])
    *grads, again = (torch.empty_like(inputs["up"]) for _ in range(3))
    native.geglu_backward(torch.ones_like(again), *inputs.values(), *grads, again, form, "")
    assert torch.equal(again, apart["output 0"])


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_geglu_rounds_where_pytorch_does(device, narrow, form):
    gate, up = (x / 2 for x in swiglu_inputs(64, 512, narrow, device).values())
    expected = F.gelu(gate.double(), approximate=form).to(narrow) * up
    assert (ws.geglu(gate, up, approximate=form) != expected).float().mean() < 0.002


def test_saturated_gelu_stays_finite(device, dtype, form):
    gate = torch.tensor([20, 88.5, 1e4, torch.finfo(dtype).max], dtype=dtype, device=device)
    gate = torch.cat([gate, -gate])
    results = evaluate(geglus(form)[0], {"gate": gate, "up": torch.ones_like(gate)}, upstream=lambda y, _: y**0)
    assert torch.equal(results["output 0"], gate.relu())
    assert torch.equal(results["gradient of gate"], (gate > 0).to(dtype))


def test_an_unknown_gelu_is_refused(device):
    with pytest.raises(ValueError, match="approximate is 'erf', expected 'tanh' or 'none'"):
        ws.geglu(torch.ones(2, 8, device=device), approximate="erf")
