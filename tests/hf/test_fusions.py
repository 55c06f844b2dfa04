"""The fusions that a patched model takes only at some sizes, or where no plug-in has their ops."""

import copy

import pytest
import torch

import warpsmith as ws
from support import plugins
from support.models import (
    FINE,
    assert_patch_changes_nothing,
    calls_of,
    loss_and_gradients,
    small_batch,
    small_model,
)
from warpsmith.hf import fused
from warpsmith.ops import grouped_steps
from warpsmith.selftest.compare import relative_error


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(fused, "_FUSED_ELEMENTS", 1)


@pytest.fixture
def anywhere(any_size, monkeypatch):
    monkeypatch.setattr(grouped_steps, "suits_hopper", lambda *_: True)


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
def test_swiglu_in_the_epilogues_gives_the_stock_step(device, family, anywhere):
    model = small_model(family, device, pad_token_id=0, eos_token_id=2)
    assert_patch_changes_nothing(model)
    calls = calls_of(ws.patch(model))
    assert (calls["grouped_mm_glu"], calls["grouped_mm_glu_backward"], calls["swiglu"]) == (2, 2, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_only_hopper_takes_swiglu_into_the_epilogues(gpu, dtype, any_size):
    model, batch = small_model("llama", gpu, dtype), small_batch(gpu, tokens=150)
    exact = loss_and_gradients(copy.deepcopy(model).double(), **batch)

    def error(model):
        results = loss_and_gradients(model, **batch)
        return relative_error(*(torch.cat([x.flatten() for x in of.values()]) for of in (results, exact)))

    stock = error(model)
    assert error(ws.patch(model)) < 1.2 * stock
    assert bool(calls_of(model)["grouped_mm_glu"]) == (ws.explain_backend("grouped_mm", gpu).backend == "sm90")


def test_other_activations_stay_out_of_the_epilogues(anywhere):
    assert calls_of(ws.patch(small_model(hidden_act="gelu")))["geglu"] == 2


def test_a_plugin_for_swiglu_keeps_its_calls(anywhere):
    plugins.register(rank=1)
    try:
        assert calls_of(ws.patch(small_model()))["grouped_mm_glu"] == 0
        assert plugins.calls()["swiglu_forward"] == 2
    finally:
        ws.plugins.unregister("mine")


@pytest.mark.parametrize("op", ["rms_norm", "rope"])
def test_a_plugin_for_the_norm_or_the_rotation_keeps_them_apart(op):
    ws.plugins.register(
        "mine", op, {"rope" if op == "rope" else "rms_norm_forward": plugins.declines}, device="cpu", rank=1
    )
    try:
        calls = calls_of(ws.patch(small_model("qwen3")))
    finally:
        ws.plugins.unregister("mine")
    assert (calls["rms_norm_rope"], calls["rope"]) == (0, 4)


@pytest.mark.parametrize("precision", ["bf16", FINE], ids=["bf16", "recipe"])
def test_the_norms_of_q_and_k_join_the_rotation(precision):
    calls = calls_of(ws.patch(small_model("qwen3"), precision))
    assert (calls["rms_norm_rope"], calls["rms_norm_rope_backward"], calls["rope"]) == (4, 4, 0)


def test_other_head_widths_keep_them_apart():
    model = small_model("qwen3", head_dim=24)
    assert_patch_changes_nothing(model)
    assert calls_of(ws.patch(model))["rope"] == 4


def test_a_hook_on_the_norm_of_k_is_called():
    model, seen = ws.patch(small_model("qwen3")), []
    model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda *given: seen.append(given[2].shape))
    assert calls_of(model)["rms_norm_rope"] == 2
    assert seen == [(2, 13, 2, 32)]
