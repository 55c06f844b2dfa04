"""PEFT's adapters, added before `patch` or after it."""

import copy

import pytest
import torch

import warpsmith as ws
from support.clients import assert_trainers_agree, make_trainer
from support.models import are_unmade, assert_same_training, small_batch, small_model
from warpsmith.selftest.compare import assert_close

peft = pytest.importorskip("peft")


def lora(**options):
    defaults = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def adapted(model, config):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config))
    with torch.no_grad():
        for parameter in model.parameters():  # The copies in modules_to_save must differ from their originals.
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def stock_and_patched(config, patches_first=True, family="qwen3", device="cpu"):
    model = small_model(family, device)
    stock = adapted(copy.deepcopy(model), config)
    return stock, adapted(ws.patch(model), config) if patches_first else ws.patch(adapted(model, config))


SAVED = lora(modules_to_save=["lm_head", "input_layernorm", "q_norm", "model.norm"])
CASES = {
    "attention": ("qwen3", lora(), True),
    "all-linear": ("llama", lora(target_modules="all-linear", bias="all"), True),
    "head": ("qwen3", lora(target_modules=["lm_head", "down_proj"]), True),
    "saved": ("qwen3", SAVED, True),
    "tied-tokens": ("llama", lora(trainable_token_indices=list(range(50))), False),
    "experts": (
        "qwen3_moe",
        lora(target_parameters=["experts.gate_up_proj", "experts.down_proj", "gate.weight"]),
        True,
    ),
    "prompt": ("llama", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), True),
}


@pytest.mark.parametrize("patches_first", [True, False], ids=["patch-first", "adapter-first"])
@pytest.mark.parametrize("case", CASES)
def test_stock_loss_and_gradients(case, patches_first, device):
    family, config, is_fused = CASES[case]
    (stock, patched), batch = stock_and_patched(config, patches_first, family, device), small_batch(device)
    assert_same_training(stock, patched, **batch)
    assert are_unmade(patched(**batch).logits) == is_fused
    assert ("" in ws.patch_report(patched.get_base_model()).replaced) == is_fused


def test_the_fused_loss_reads_the_head_that_is_active():
    models, batch = stock_and_patched(SAVED), small_batch()

    def losses(model):
        torch.manual_seed(2)
        model.add_adapter("headless", lora())
        first = model(**batch).loss
        with model.disable_adapter():
            disabled = model(**batch).loss
        model.set_adapter("headless")
        return torch.stack([first, disabled, model(**batch).loss])

    expected, actual = map(losses, models)
    assert len(expected.unique()) == 3
    assert_close(actual, expected, ulps=8)


def test_one_prompt_gets_each_rows_own_embeddings():
    ids = small_batch()["input_ids"][:1].repeat(2, 1)
    models = stock_and_patched(lora(target_modules=["embed_tokens"]))
    options = {"input_ids": ids, "adapter_names": ["default", "__base__"], "use_cache": False}
    expected, actual = (model.eval()(**options).logits for model in models)
    assert_close(actual, expected, ulps=32)


def test_a_hook_on_a_saved_head_is_honoured():
    models = stock_and_patched(SAVED)
    for model in models:
        model.lm_head.register_forward_hook(lambda _module, _inputs, output: output * 2)
    assert_same_training(*models, **small_batch())


def test_a_merged_model_is_fused_again_and_generates_as_stock(device):
    models = stock_and_patched(lora(target_modules=["lm_head", "q_proj", "up_proj"]), device=device)
    stock, patched = (model.merge_and_unload().requires_grad_() for model in models)
    assert ws.patch_report(patched) == ws.patch_report(ws.patch(small_model("qwen3", device)))
    assert_same_training(stock, patched, **small_batch(device))
    prompt = small_batch(device)["input_ids"]
    options = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    assert torch.equal(stock.eval().generate(prompt, **options), patched.eval().generate(prompt, **options))


def test_a_saved_adapter_loads_on_a_stock_model(tmp_path):
    base = small_model("qwen3")
    patched = adapted(ws.patch(copy.deepcopy(base)), SAVED)
    patched.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).train()
    assert_same_training(stock, patched, **small_batch())


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16-weights"])
def test_trainer_with_checkpointing(bf16, device, tmp_path):
    def make(model):
        config = lora(target_modules="all-linear")
        return make_trainer(adapted(model, config), tmp_path, gradient_checkpointing=True, bf16=bf16)

    model = small_model(device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    assert assert_trainers_agree(model, make, 0.05 if bf16 else 1e-4)[1]["linear_cross_entropy"] > 0
