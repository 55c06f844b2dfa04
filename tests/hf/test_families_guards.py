"""What `patch` leaves in the families that depart from Llama: on request, or because a user has changed it."""

import copy
import functools
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import warpsmith as ws
from support.families import assert_same_step, converted, specimen, step
from support.models import VOCABULARY, assert_same_results
from support.steps import kernel_calls, layer_runs
from warpsmith.hf.deferred import DeferredLogits
from warpsmith.selftest.compare import assert_close

HEADS = ["granite", "falcon_h1", "gemma2", "gemma4", "llama4", "qwen2_vl"]
ENTRIES = {
    "rms_norm": "rms_norm_forward",
    "layer_norm": "layer_norm_forward",
    "rope": "rope",
    "experts": "expert_mapping",
    "plan": "attention_forward",
    "loss": "cross_entropy",
}


def report_if_unchanged(stock, batch, **options):
    patched = ws.patch(copy.deepcopy(stock), **options)
    assert_same_step(stock, patched, batch)
    return ws.patch_report(patched)


def scale_output(module):
    module.register_forward_hook(lambda _module, _inputs, output: output * 1.5)


@pytest.mark.parametrize("part", [*ENTRIES, "mlp"])
def test_a_part_is_left_on_request(part):
    stock, batch = specimen("qwen3_vl_moe")
    assert "left on request" in report_if_unchanged(stock, batch, leave=[part]).left.values()
    with kernel_calls() as calls, layer_runs() as runs:
        ws.patch(stock, leave={part})(**batch)
    missed = {name for name, start in ENTRIES.items() if not any(entry.startswith(start) for entry in calls)}
    missed |= set() if any(run.dense_mlps() for run in runs) else {"mlp"}
    assert missed == {part} | ({"plan"} if part == "rope" else set())
    assert "left on request" not in ws.patch_report(ws.patch(stock)).left.values()


def test_bad_parts_are_named():
    model = ws.patch(specimen("llama")[0])
    with pytest.raises(ValueError, match="leave has 'swiglu', expected names out of 'rms_norm', "):
        ws.patch(model, leave=["swiglu"])
    with pytest.raises(TypeError, match="leave is 'rope', expected a collection of names"):
        ws.patch(model, leave="rope")
    assert ws.patch_report(model).replaced


@pytest.mark.parametrize("name", HEADS)
def test_a_head_bias_is_scaled_and_capped_too(name, device):
    stock, batch = specimen(name, device)
    stock.set_output_embeddings(nn.Linear(64, VOCABULARY, device=device))
    assert report_if_unchanged(stock, batch).replaced[""] == "linear_cross_entropy"


@pytest.mark.parametrize("name", HEADS)
def test_a_hook_on_the_head_is_called(name):
    stock, batch = specimen(name)
    scale_output(stock.get_output_embeddings())
    assert report_if_unchanged(stock, batch).left[""] == "lm_head has a hook"


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("name", ["phi3", "gemma2", "falcon_h1", "llama4", "qwen3_next"])
def test_lora_on_every_projection(name):
    model, batch = specimen(name)
    targets = r".*(attn|mlp|feed_forward|expert)\.[a-z_]+_proj|.*lm_head"
    stock = get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    patched = ws.patch(copy.deepcopy(stock))
    # In FP32 the stock model's own rounding takes up to half of the tolerance.
    assert_same_results(step(patched, batch), step(*converted(stock, batch, "cpu", torch.float64)))
    report = ws.patch_report(patched)
    assert "linear_cross_entropy" in report.replaced["base_model.model"]
    assert not [key for key in report.left if "lora_" in key]
    gate = "geglu" if name == "gemma2" else "swiglu"
    assert f"one gate-and-up matmul, {gate}, adapters" in report.replaced.values()


@pytest.mark.parametrize(
    ("name", "module", "owner", "reason"),
    [
        ("gemma2", "model.layers.0.pre_feedforward_layernorm", "model.layers.0", "has a hook"),
        ("gemma2", "model.layers.0.post_attention_layernorm", "model.layers.0", None),
        ("phi3", "model.layers.0.self_attn.qkv_proj", "model.layers.0.self_attn", "qkv_proj has a hook"),
        ("phi3", "model.layers.0.mlp.gate_up_proj", "model.layers.0.mlp", "gate_up_proj has a hook"),
        ("glm4", "model.layers.0.mlp.activation_fn", "model.layers.0.mlp", "activation_fn has a hook"),
        ("falcon_h1", "model.layers.0.feed_forward.gate_proj", "model.layers.0.feed_forward", "has a hook"),
        ("llama4_text", "model.layers.1.feed_forward.experts", "model.layers.1.feed_forward", "experts has a hook"),
    ],
)
def test_hooks_are_honoured_and_reported(name, module, owner, reason):
    stock, batch = specimen(name)
    scale_output(stock.get_submodule(module))
    left = report_if_unchanged(stock, batch).left
    assert reason in left[owner] if reason else owner not in left


def test_a_hook_on_a_heads_first_norm_sees_the_stock_axes():
    stock, batch = specimen("gemma3_text")
    norm = stock.model.layers[0].self_attn.q_norm
    norm.register_forward_hook(lambda _module, _inputs, output: output * torch.arange(4.0)[:, None, None])
    assert report_if_unchanged(stock, batch).left["model.layers.0.self_attn"].endswith("q_norm has a hook")


def test_a_hook_that_gives_llama4_more_experts_is_honoured():
    stock, batch = specimen("llama4_text")
    router = stock.model.layers[1].feed_forward.router
    router.register_forward_hook(lambda _module, _inputs, output: (output[1].sigmoid(), output[1]))
    assert report_if_unchanged(stock, batch).left["model.layers.1.feed_forward"] == "router has a hook"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {"hidden_activation": "gelu_new", "final_logit_softcapping": None}),
        ("gemma2", {"hidden_activation": "silu"}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("phi3", {"hidden_act": "quick_gelu"}),
        ("falcon_h1", {"hidden_act": "gelu", "lm_head_multiplier": -0.5}),
        ("llama4_text", {"num_experts_per_tok": 1, "use_qk_norm": False}),
        ("llama4_text", {"hidden_act": "gelu"}),
        ("deepseek_v4", {"hidden_act": "gelu"}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_other_options(name, options, device):
    report_if_unchanged(*specimen(name, device, **options))


@pytest.mark.parametrize("name", ["llama", "hunyuan_v1_dense"])
def test_a_replaced_rotation_is_called(name, monkeypatch):
    stock, batch = specimen(name)
    monkeypatch.setattr(
        sys.modules[type(stock).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q * 2, k.flip(2).tanh())
    )
    assert "not transformers' own" in report_if_unchanged(stock, batch).left["model.layers.0.self_attn"]


def test_a_norm_that_computes_something_else_is_left(monkeypatch):
    stock, batch = specimen("gemma")
    monkeypatch.setattr(type(stock.model.norm), "_norm", lambda self, x: x / x.abs().mean(-1, keepdim=True))
    assert "model.norm" in report_if_unchanged(stock, batch).left


def test_a_layer_norm_outside_the_known_families_is_left():
    model = nn.ModuleDict({"tower": specimen("llava")[0], "norm": nn.LayerNorm(4)})
    assert ws.patch_report(ws.patch(model)).left["norm"] == "is not patched"


def test_a_text_tower_of_an_unknown_family_keeps_the_fused_loss():
    report = report_if_unchanged(*specimen("llava", model_type="cohere"))
    assert report.replaced[""] == "linear_cross_entropy"
    assert not [name for name in report.replaced if "language_model" in name]


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: 2 * torch.tanh(logits / 3) / 5,
        lambda logits: logits.tanh().tanh().float(),
        lambda logits: logits * -2 / torch.tensor(3.0),
        lambda logits: (logits * 2).clamp(max=0.5),
        lambda logits: torch.cat([logits + 1, logits - 1, logits[..., :2], logits], -1),
    ],
)
def test_deferred_logits_follow_whatever_a_forward_does(finish):
    head, hidden = nn.Linear(8, 5), torch.randn(3, 8)
    actual = finish(DeferredLogits(head, hidden))
    if isinstance(actual, DeferredLogits):
        actual = torch.tanh(nn.functional.linear(*actual.operands()) / actual.cap) * actual.cap
    assert_close(actual, finish(head(hidden)), ulps=4)


@pytest.mark.filterwarnings("error")
def test_patching_again_under_a_wrapper_does_not_warn():
    norm = ws.patch(specimen("llama")[0].model.norm)
    norm.forward = functools.partial(lambda inner, x: inner(x), norm.forward)
    assert ws.patch_report(ws.patch(norm)).replaced == {"": "rms_norm"}
