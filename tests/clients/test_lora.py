"""PEFT's LoRA inside the layers' products, against PEFT's own arithmetic on the stock model."""

import copy

import pytest
import torch
import transformers

import warpsmith as ws
from support.families import MULTIMODAL, SPECIMENS, assert_same_step, specimen, step
from support.lora import ON_EXPERTS, config, fused_adapters, overall_error, padded_batch, pair
from support.models import EXPERTS, FINE, VOCABULARY, are_unmade, assert_same_training, small_batch, small_model
from support.recipes import WeightCasts
from support.steps import layer_runs
from warpsmith.hf.projections import projection
from warpsmith.layers.adapters import Adapter
from warpsmith.layers.decoder import DecoderLayer
from warpsmith.layers.encoded import decoded
from warpsmith.layers.node import Inputs
from warpsmith.ops.adapters import Dropout
from warpsmith.selftest.checks.adapter import dropout_factors
from warpsmith.selftest.compare import assert_identical

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:`hidden_state` is deprecated", "ignore:.*lora_bias")
EVERY_PROJECTION = r".*layers\.\d+\.(self_attn|mlp|feed_forward)\.(shared_experts?\.)?[a-z_]+_proj"


@pytest.mark.parametrize("name", SPECIMENS)
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_every_family(name, use_dora):
    model, batch = specimen(name)
    # PEFT would take an MLP's names for the experts' too, and has no DoRA for those.
    has_experts = any(parameter.dim() == 3 and "experts" in key for key, parameter in model.named_parameters())
    targets = r".*layers\.\d+\.self_attn\.[a-z_]+_proj" if use_dora and has_experts else EVERY_PROJECTION
    targets = {"gemma4": "(?!.*vision)", "deepseek_v4": "(?!.*o_a_proj)"}.get(name, "") + targets  # PEFT has none.
    on_experts = ON_EXPERTS["target_parameters"] if has_experts and not use_dora else None
    if name not in (*MULTIMODAL, "phi3"):  # Without its padding, a model with dropout draws other masks.
        mask = torch.ones_like(batch["input_ids"])
        mask[0, -3:] = 0
        batch |= {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}
    assert_same_step(
        *pair(model, target_modules=f"{targets}|.*lm_head", target_parameters=on_experts, use_dora=use_dora), batch
    )


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"r": 1, "lora_alpha": 1}, 14),
        ({"r": 70, "use_rslora": True}, 14),
        ({"rank_pattern": {"k_proj": 3, "up_proj": 9}, "alpha_pattern": {"v_proj": 1}}, 14),
        ({"target_modules": ["k_proj", "down_proj"]}, 4),
        ({"target_modules": ["o_proj"], "layers_to_transform": [1]}, 1),
        ({"target_modules": ["up_proj", "v_proj"], "lora_bias": True}, 4),
        ({"bias": "all"}, 14),
        ({"use_dora": True, "bias": "all"}, 14),
        ({"use_dora": True, "target_modules": ["k_proj", "up_proj", "lm_head"]}, 5),
        ({"target_modules": ["lm_head"], "lora_bias": True}, 1),
    ],
    ids=["rank-1", "rslora", "patterns", "some", "one", "lora-bias", "biases", "dora", "some-dora", "head"],
)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_options(family, options, count, checkpoints, device):
    (stock, patched), batch = pair(small_model(family, device), **options), padded_batch(device)
    if checkpoints:
        patched.gradient_checkpointing_enable()
    assert_same_training(stock, patched, **batch)
    assert len(fused_adapters(patched, batch)) == count


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_adapters_on_experts(family, checkpoints, device):
    options = ON_EXPERTS | ({"target_modules": ["o_proj"]} if family == "deepseek_v3" else {})
    (stock, patched), batch = pair(small_model(family, device), **options), padded_batch(device)
    if checkpoints:
        patched.gradient_checkpointing_enable()
    assert_same_training(stock, patched, **batch)
    assert len(fused_adapters(patched, batch)) == (2 if family == "deepseek_v3" else 6)


def test_what_is_left_to_peft_is_right_and_reported():
    stock, _ = pair(small_model(), target_modules=["up_proj"], use_dora=True)
    stock.add_adapter("other", config(target_modules=["up_proj"]))
    stock.add_adapter("variant", config(target_modules=["up_proj"], init_lora_weights="mica"))
    for names, reason in ((["default", "other"], "DoRA beside another active adapter"), (["variant"], "of PEFT's")):
        stock.base_model.set_adapter(names)
        patched = ws.patch(copy.deepcopy(stock))
        assert_same_step(stock, patched, padded_batch())
        assert reason in ws.patch_report(patched.get_base_model()).left["model.layers.0.mlp"]


def test_adapters_are_switched_stacked_disabled_and_merged():
    stock, _ = pair(small_model())
    stock.add_adapter("other", config(r=3, target_modules=["q_proj", "down_proj"]))
    models, batch = (stock, ws.patch(copy.deepcopy(stock))), padded_batch()
    for change, count in (
        (lambda model: model.set_adapter("other"), 4),
        (lambda model: model.base_model.set_adapter(["default", "other"]), 18),
        (lambda model: model.merge_adapter(), 0),
        (lambda model: model.base_model.disable_adapter_layers(), 0),
        (lambda model: model.base_model.enable_adapter_layers(), 18),
    ):
        for model in models:
            change(model)
            model.get_input_embeddings().requires_grad_()
        actual, expected = (step(model, batch) for model in reversed(models))
        assert actual.keys() == expected.keys()
        assert overall_error(actual, expected) < 1e-5
        assert len(fused_adapters(models[1], batch)) == count


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("narrow", [False, True], ids=["fp32-adapters", "bf16-adapters"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3_moe", ON_EXPERTS),
        ("qwen2", {"use_dora": True, "target_modules": f"{EVERY_PROJECTION}|lm_head"}),
    ],
    ids=["dense", "experts", "dora-and-head"],
)
def test_16_bits_are_as_accurate_as_peft(family, options, narrow, autocast, device):
    """Over several draws, since one's ratio moves by a tenth with the CPU's order of summing."""

    def errors(seed):
        torch.manual_seed(seed)
        model = small_model(family, device, torch.bfloat16, num_experts_per_tok=EXPERTS)
        stock = peft.get_peft_model(model, config(r=16, **options), autocast_adapter_dtype=not narrow)
        batch = padded_batch(device, 150)
        exact, models = step(copy.deepcopy(stock).double(), batch), (ws.patch(copy.deepcopy(stock)), stock)
        return [overall_error(step(each, batch, autocast), exact) for each in models]

    ours, theirs = map(sum, zip(*map(errors, range(4)), strict=True))
    assert ours < 1.2 * theirs


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"use_dora": True}), ("qwen3_moe", ON_EXPERTS)],
    ids=["dense", "dora", "experts"],
)
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [(FINE, torch.float32, 0.05), ("fp8", torch.bfloat16, 0.3)],
    ids=["fine", "fp8"],
)
def test_adapters_in_a_recipe(family, options, precision, dtype, tolerance, device):
    widths = {"intermediate_size" if family == "llama" else "moe_intermediate_size": 128}
    model = small_model(family, device, dtype, num_experts_per_tok=EXPERTS, **widths)
    (stock, patched), batch = pair(model, precision, **options), padded_batch(device)
    actual = step(patched, batch)
    assert overall_error(actual, step(stock, batch)) < tolerance
    assert len(fused_adapters(patched, batch)) == (14 if family == "llama" else 6)
    patched.gradient_checkpointing_enable()
    for memory in (0, 1):
        assert_identical(step(ws.patch(patched, precision, memory=memory), batch), actual)


def test_fp8_casts_the_base_once_and_follows_a_merge(device, monkeypatch):
    (_, model), batch = pair(small_model("llama", device, intermediate_size=128), "fp8"), padded_batch(device)
    model.get_input_embeddings().requires_grad_()
    casts = WeightCasts(monkeypatch, *(x for name, x in model.named_parameters() if "down_proj.base" in name))
    model.gradient_checkpointing_enable()
    for count in (2, 0):
        step(model, batch)
        assert casts.take() == count
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        assert_identical(step(model, batch), step(copy.deepcopy(model), batch))


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16", 1e-5), (FINE, 0.05), ("fp8", 0.3)], ids=["bf16", "fine", "fp8"]
)
def test_dropout_with_a_known_mask(precision, tolerance, use_dora, device):
    stock, patched = pair(
        small_model("llama", device, intermediate_size=128), precision, lora_dropout=0.3, use_dora=use_dora
    )
    batch = small_batch(device) | {"use_cache": False}
    with layer_runs() as runs:
        actual = step(patched, batch)
    owners = {parameter.data_ptr(): name.partition(".lora_A")[0] for name, parameter in patched.named_parameters()}
    for run in runs:
        for adapter in run.steps(Adapter):
            a, state = run.inputs[adapter.a], run.inputs[adapter.random_state]
            mask = dropout_factors(state, Dropout(4, 0.3, adapter.a), 26, a.shape[1]).view(2, 13, -1).to(a)
            assert 0.2 < (mask == 0).float().mean() < 0.4
            module = stock.get_submodule(owners[a.data_ptr()]).lora_dropout.default
            module.forward = lambda x, mask=mask: x * mask
    assert overall_error(actual, step(stock, batch)) < tolerance


@pytest.mark.parametrize("hooked", [False, True], ids=["replayed", "checkpointed"])
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_dropout_repeats_under_checkpointing(hooked, use_dora, device):
    _, model = pair(small_model("llama", device, torch.bfloat16), lora_dropout=0.3, use_dora=use_dora)
    batch = padded_batch(device)
    for layer in model.get_base_model().model.layers if hooked else ():
        layer.mlp.register_forward_pre_hook(lambda *_: None)
    expected = step(model, batch)
    model.gradient_checkpointing_enable()
    for memory in (0, 1):
        assert_identical(step(ws.patch(model, memory=memory), batch), expected)
    assert model(**batch).loss != expected["loss"]


@pytest.mark.parametrize("precision", ["bf16", FINE], ids=["bf16", "fine"])
@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_dora_beside_a_trained_projection(precision, dropout, device):
    options = {"target_modules": ["gate_proj"], "use_dora": True, "lora_dropout": dropout}
    models, batch = pair(small_model("llama", device), precision, **options), padded_batch(device)
    for model in models:
        model.get_base_model().model.layers[1].mlp.down_proj.requires_grad_()
    assert overall_error(step(models[1], batch), step(models[0], batch)) < (1e-5 if precision == "bf16" else 0.05)
    assert len(fused_adapters(models[1], batch)) == 2


def test_an_adapted_head_holds_one_chunk_of_logits_and_makes_all_on_request():
    (stock, patched), batch = (
        pair(small_model(num_hidden_layers=1), target_modules=["lm_head"]),
        small_batch(tokens=300),
    )
    assert_same_training(stock, patched, **batch, num_items_in_batch=7)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape) or x, lambda x: x):
        output = patched(**batch)
    assert [size[0] for size in sizes if size[1:] == (VOCABULARY,)] == [600 - 512]
    assert are_unmade(output.logits)
    output.loss.backward()
    torch.optim.SGD(patched.parameters(), 1.0).step()
    torch.testing.assert_close(output.logits, stock(**batch).logits)


def test_nothing_is_kept_for_a_frozen_weight():
    _, model = pair(small_model("mistral", num_hidden_layers=1), target_modules=["q_proj"])
    with layer_runs() as runs:
        hidden = model.get_base_model().model(small_batch()["input_ids"], use_cache=False).last_hidden_state
    assert [type(run.program.step) for run in runs] == [DecoderLayer]
    saved = hidden.grad_fn.next_functions[0][0].saved_tensors
    # The first norm's input and result, the second's input, the rank, q, k and v, attention, and gate and up.
    assert sorted(x.shape[-1] for x in saved if x.shape[:-1].numel() == 26 and x.is_floating_point()) == [
        8, 64, 64, 64, 128, 176, 256
    ]  # fmt: skip


def in_4_bits(folder, device, **options):
    pytest.importorskip("bitsandbytes")
    small_model("qwen3", attention_bias=True, intermediate_size=128).save_pretrained(folder)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map=str(device)
    )
    return model.train()


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
def test_4_bit_weights_decode_to_bitsandbytes_bits(kind, nested, device, dtype):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(320, 136, False, compress_statistics=nested, quant_type=kind).to(dtype).to(device)
    inputs = Inputs(torch.empty(0, dtype=dtype, device=device))
    (part,) = projection(inputs, torch.nn.ModuleDict({"layer": layer}), ["layer"], None).encoded
    expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(decoded([part], inputs.tensors[1:], expected.dtype), expected)


@pytest.mark.parametrize(("memory", "use_dora"), [(None, False), (0, False), (1, False), (0, True)])
def test_qlora(memory, use_dora, device, tmp_path):
    model = in_4_bits(tmp_path, device, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    stock, batch = peft.get_peft_model(model, config(use_dora=use_dora)), padded_batch(device)
    expected = step(stock, batch)
    if memory is not None:
        stock.gradient_checkpointing_enable()
    assert overall_error(step(ws.patch(stock, memory=memory or 0), batch), expected) < 1e-5
    assert len(fused_adapters(stock, batch)) == 14
