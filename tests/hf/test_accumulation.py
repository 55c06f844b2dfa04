"""`ws.accumulate_in_place`."""

import contextlib
import copy

import pytest
import torch

import warpsmith as ws
from support.models import assert_same_results, small_batch, small_model
from warpsmith.reference.gemm import moe_inputs
from warpsmith.selftest.compare import assert_identical, leaves

WEIGHTS = "gate_up", "down"


def accumulated(model, batches, in_place):
    """The gradients, and the names of those that never reached autograd in the last pass."""
    model, nodes, spared = copy.deepcopy(model), [], set()
    with ws.accumulate_in_place() if in_place else contextlib.nullcontext():
        for batch in batches:
            loss = model(**batch).loss
            spared.clear()
            for name, parameter in model.named_parameters():
                nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
                nodes[-1].register_prehook(lambda grads, name=name: spared.add(name) if grads[0] is None else None)
            loss.backward()
    return {name: p.grad for name, p in model.named_parameters()}, {name.split(".", 3)[-1] for name in spared}


_QKV = {f"self_attn.{name}_proj.weight" for name in "qkvo"}
_MLP = {f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
_EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", _QKV | _MLP),
        ("qwen3", _QKV | _MLP),
        ("qwen3_moe", _QKV | _EXPERTS | {"mlp.gate.weight"}),
        ("gpt_oss", _QKV | _EXPERTS | {"mlp.router.weight"}),
    ],
)
def test_gives_the_gradients_that_autograd_would(device, family, expected, checkpoints):
    model, batches = ws.patch(small_model(family, device)), [small_batch(device) for _ in range(3)]
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    plain, spared = accumulated(model, batches, False)
    assert not spared
    in_place, spared = accumulated(model, batches, True)
    assert spared == expected
    assert_same_results(in_place, plain)


@pytest.fixture
def layer(device):
    inputs = leaves(moe_inputs(150, 64, torch.bfloat16, device))
    for name in WEIGHTS:
        inputs[name] = torch.nn.Parameter(inputs[name].detach())
        inputs[name].grad = torch.randn_like(inputs[name])
    return inputs


def gradients(layer):
    return {name: layer[name].grad.clone() for name in WEIGHTS}


@pytest.mark.sanitizer
def test_the_experts_get_autograds_bits(layer):
    twin = copy.deepcopy(layer)
    for name, gradient in gradients(layer).items():
        twin[name].grad = gradient
    ws.moe(**twin).square().sum().backward()
    with ws.accumulate_in_place():
        ws.moe(**layer).square().sum().backward()
    assert_identical(gradients(layer), gradients(twin))


@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_quantized_experts_add_to_16_bit_gradients(device, precision):
    layer = ws.nn.MoE(32, 16, 3, 2, precision=precision, device=device, dtype=torch.bfloat16)
    x, results = torch.randn(5, 32, device=device, dtype=torch.bfloat16), []
    for context in (ws.accumulate_in_place, contextlib.nullcontext):
        layer.zero_grad()
        with context():
            for factor in (1, 3):
                layer(factor * x).square().sum().backward()
        results.append({name: weight.grad for name, weight in layer.named_parameters()})
    assert_identical(*results)


def test_a_pass_for_other_gradients_leaves_grad_alone(layer):
    before = gradients(layer)
    with ws.accumulate_in_place():
        (gradient,) = torch.autograd.grad(ws.moe(**layer).sum(), layer["down"])
        ws.moe(**layer).sum().backward(inputs=[layer["x"]])
    assert gradient.any()
    assert_identical(gradients(layer), before)


def test_a_hook_on_the_weight_sees_its_gradient(layer):
    seen = []
    layer["gate_up"].register_hook(lambda gradient: seen.append(gradient.shape))
    layer["down"].register_post_accumulate_grad_hook(lambda weight: seen.append(weight.shape))
    with ws.accumulate_in_place():
        ws.moe(**layer).sum().backward()
    assert sorted(seen) == sorted(layer[name].shape for name in WEIGHTS)


def test_a_function_between_the_parameter_and_the_op_is_not_skipped(layer):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, gradient: gradient * 0)

    before = gradients(layer)
    with ws.accumulate_in_place():
        ws.moe(**layer | {name: Stop.apply(layer[name]) for name in WEIGHTS}).sum().backward()
    assert_identical(gradients(layer), before)
