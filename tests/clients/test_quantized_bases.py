"""Adapters on MXFP4 and block-FP8 checkpoints as they are stored, against PEFT on the same values as floats."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import warpsmith as ws
from support.checkpoints import adapted, write_quantized
from support.clients import assert_same_logs, make_trainer, settings, small_tokenizer, uneven_rows
from support.families import step
from support.lora import fused_adapters, overall_error, padded_batch
from support.models import EXPERTS
from support.steps import kernel_calls
from warpsmith.selftest.compare import assert_identical

#: The model, its `quantization_config`, and the adapters that run inside its layers.
BASES = {
    "mxfp4": ({"family": "gpt_oss", "intermediate_size": 96}, None, 6),
    "fp8": ({"family": "qwen2", "intermediate_size": 200}, None, 14),
    "fp8-experts": ({"family": "qwen3_moe", "moe_intermediate_size": 256, "hidden_size": 160}, None, 6),
    "fp8-latent": ({"family": "deepseek_v3", "q_lora_rank": None}, {"scale_fmt": "ue8m0"}, 2),
}


@pytest.mark.parametrize(("options", "quantization", "count"), BASES.values(), ids=BASES)
def test_gives_the_step_of_peft(options, quantization, count, device, tmp_path):
    (stock, ours), batch = adapted(tmp_path, device, options, quantization), padded_batch(device)
    assert sum(p.nbytes for p in ours.parameters()) < 0.6 * sum(p.nbytes for p in stock.parameters())
    actual, expected = step(ours, batch), step(stock, batch)
    assert actual.keys() == expected.keys()
    assert overall_error(actual, expected) < 1e-5
    assert len(fused_adapters(ours, batch)) == count
    ours.gradient_checkpointing_enable()
    assert_identical(step(copy.deepcopy(ours), batch), actual)
    with ours.disable_adapter(), stock.disable_adapter(), torch.no_grad():
        logits = [model.eval()(batch["input_ids"]).logits for model in (ours, stock)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss"])
def test_in_16_bits_and_in_fp8(family, device, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
    options = sizes | {"family": family} | ({} if family == "qwen3" else {"num_experts_per_tok": EXPERTS})
    (stock, ours), batch = adapted(tmp_path, device, options, dtype=torch.bfloat16), padded_batch(device, 70)
    exact = step(copy.deepcopy(stock).double(), batch)
    assert overall_error(step(ours, batch), exact) < 1.2 * overall_error(step(stock, batch), exact)
    if family == "gpt_oss":
        with pytest.warns(UserWarning, match="2 of GptOssExperts, which is stored in another format"):
            ws.patch(ours, "fp8")
        return
    with kernel_calls() as calls:
        error = overall_error(step(ws.patch(ours, "fp8"), batch), exact)
    assert error < 1.2 * overall_error(step(ws.patch(stock, "fp8"), batch), exact)
    assert calls["dequantize"] == 2  # Each MLP's activation, for its adapter, and no weight.


@pytest.mark.parametrize("base", ["mxfp4", "fp8-experts"])
def test_trainers_take_it_while_it_is_patched(base, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    models, rows = adapted(tmp_path, "cpu", BASES[base][0]), datasets.Dataset.from_list(uneven_rows())
    args = trl.SFTConfig(**settings(tmp_path / "run", "cpu", max_steps=2, gradient_accumulation_steps=1))
    stock, ours = (trl.SFTTrainer(m, args, train_dataset=rows, processing_class=small_tokenizer()) for m in models)
    for trainer in (stock, ours):
        trainer.train()
        trainer.state.log_history[-1].pop("total_flos")
    assert_same_logs(ours, stock)
    with pytest.raises(ValueError, match="do not support training"):
        make_trainer(ws.unpatch(models[1]), tmp_path / "run")


@pytest.mark.parametrize("base", ["mxfp4", "fp8"])
def test_a_compiled_graph_takes_it(base, tmp_path):
    _, ours = adapted(tmp_path, "cpu", BASES[base][0] | {"num_hidden_layers": 1})
    batch = padded_batch()
    del batch["attention_mask"]
    compiled = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(**batch).loss, ours(**batch).loss)


def test_patch_takes_the_fp8_model_that_transformers_loads_on_a_gpu(device, tmp_path, monkeypatch):
    stock = write_quantized(tmp_path, "qwen3_moe").to(device)
    if device.type == "cpu":  # There it would decode.
        monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    ours = ws.patch(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=str(device)).train())
    assert ours.hf_quantizer.is_trainable
    batch = padded_batch(device)
    actual, expected = step(ours, batch), step(stock, batch)
    assert overall_error(expected, actual) < 1e-5


def test_mxfp4_is_saved_as_it_came_and_never_merged_into(tmp_path):
    _, ours = adapted(tmp_path, "cpu", BASES["mxfp4"][0])
    ours.get_base_model().model.layers[0].mlp.experts.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="PEFT cannot add adapters to quantized experts, and experts has a hook"):
        step(ours, padded_batch())
    ours.unload().save_pretrained(tmp_path / "again")
    assert_identical(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "again", tmp_path)))


@pytest.mark.parametrize("base", BASES)
def test_a_cast_leaves_the_codes_and_scales(base, device, tmp_path):
    (stock, ours), batch = adapted(tmp_path, "cpu", *BASES[base][:2]), padded_batch(device)
    exact = step(stock.to(device), batch)
    rounded, ours = (copy.deepcopy(model).to(device, torch.bfloat16).float() for model in (stock, ours))
    assert overall_error(step(ours, batch), exact) < 2 * overall_error(step(rounded, batch), exact)
    assert not any("_apply" in vars(module) for module in ws.unpatch(ours).modules())


def test_adapters_on_fp8_are_not_rounded_to_it(tmp_path):
    config, ids = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), padded_batch()["input_ids"]
    stock = peft.get_peft_model(write_quantized(tmp_path, "qwen3"), config)
    stock.save_pretrained(folder := tmp_path / "adapter")
    ours, base = (ws.load_quantized(tmp_path, dtype=torch.float32) for _ in range(2))
    ours.load_adapter(str(folder))
    for model in (ours, peft.PeftModel.from_pretrained(base, folder, low_cpu_mem_usage=True)):
        torch.testing.assert_close(model(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)
