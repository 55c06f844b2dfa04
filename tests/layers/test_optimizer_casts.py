"""Within `reuse_weight_casts`, our optimizer writes the next step's casts. None of them is ever stale."""

import contextlib
import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import warpsmith as ws
from support.recipes import WeightCasts
from warpsmith.layers import reuse
from warpsmith.selftest.compare import assert_identical

SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]}


def new_model(device, dtype=torch.bfloat16, precision="fp8"):
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=2, intermediate_size=128, **SIZES, **EXPERTS)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).train()
    return ws.patch(model, precision, quantize_head=precision == "fp8" and dtype == torch.bfloat16)


def gradients(model):
    ids = torch.arange(24, device=model.device).view(2, 12)
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_only_the_first_step_casts_its_weights(device, dtype, checkpoints, monkeypatch):
    model = new_model(device, dtype)
    if checkpoints:
        model.gradient_checkpointing_enable()
    optimizer, casts = ws.optim.AdamW(model.parameters(), 0.01), WeightCasts(monkeypatch, *model.parameters())
    with ws.reuse_weight_casts():
        gradients(model)
        assert casts.take() > 0
        for _ in range(2):
            optimizer.step()
            after = gradients(model)
        assert casts.take() == 0
    assert_identical(after, gradients(model))


def test_the_update_has_the_same_bits(device):
    results = []
    for context in (ws.reuse_weight_casts, contextlib.nullcontext):
        model = new_model(device)
        optimizer = ws.optim.AdamW(model.parameters(), 0.01, max_grad_norm=0.1)
        with context():
            for _ in range(2):
                gradients(model)
                optimizer.step()
        results.append(model.state_dict())
    assert_identical(*results)


def test_master_weights_get_their_16_bit_copies(device):
    model = new_model(device, torch.float32, "bf16")
    weight, optimizer = model.model.layers[1].mlp.experts.down_proj, ws.optim.AdamW(model.parameters(), 0.01)
    with ws.reuse_weight_casts():
        gradients(model)
        optimizer.step()
        after = gradients(model)
        assert reuse.narrowed(weight, torch.bfloat16, True) is reuse.narrowed(weight, torch.bfloat16, True)
    assert_identical(after, gradients(model))
    assert not reuse._written


def test_a_compiled_step_clips_and_casts():
    results = []
    for wrap in (lambda step: step, lambda step: torch.compile(step, backend="eager")):
        torch.manual_seed(0)
        layer = ws.nn.Linear(128, 128, precision="fp8", dtype=torch.bfloat16)
        optimizer = ws.optim.AdamW(layer.parameters(), 0.01, max_grad_norm=0.1)
        with ws.reuse_weight_casts():
            for _ in range(2):
                layer(torch.ones(1, 128, dtype=torch.bfloat16)).square().sum().backward()
                wrap(optimizer.step)()
        results.append(layer.state_dict() | {"norm": optimizer.grad_norm})
    assert_identical(*results)


def through_data(model, _):
    for weight in model.parameters():
        weight.data.mul_(1.5)


@torch.no_grad()
def in_place(model, _):
    torch._foreach_mul_(list(model.parameters()), 1.5)


def new_storage(model, _):
    for weight in model.parameters():
        weight.data = 1.5 * weight.data


def another_optimizer(model, _):
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


@torch.no_grad()
def an_evaluation_of_other_weights(model, _):
    """As of their moving average."""
    ids = torch.arange(4, device=model.device)[None]
    for factor in (0.5, 2):
        with torch.autocast(model.device.type, torch.bfloat16):
            model(input_ids=ids, labels=ids)
        for weight in model.parameters():
            weight.data.mul_(factor * 1.5)


def a_second_step(_, optimizer):
    optimizer.step()


def a_skipped_step(model, optimizer):
    gradients(model)
    optimizer.found_inf = torch.ones((), device=model.device)
    optimizer.step()


def a_step_of_one_part(model, optimizer):
    gradients(model)
    model.model.layers[0].self_attn.k_proj.weight.grad = None
    optimizer.step()


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "fp8"), (torch.float32, "bf16")])
@pytest.mark.parametrize(
    "change",
    [
        through_data,
        an_evaluation_of_other_weights,
        in_place,
        new_storage,
        another_optimizer,
        a_second_step,
        a_skipped_step,
        a_step_of_one_part,
    ],
)
def test_any_other_write_makes_them_void(device, dtype, precision, change):
    model = new_model(device, dtype, precision)
    optimizer = ws.optim.AdamW(model.parameters(), 0.01)
    with ws.reuse_weight_casts():
        gradients(model)
        optimizer.step()
        change(model, optimizer)
        after = gradients(model)
    assert_identical(after, gradients(copy.deepcopy(model)))
