"""Small random models of each family that `patch` knows, with options off their defaults."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import warpsmith as ws
from support.compare import assert_close

DENSE_OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
}
EXPERTS = 8
# The eager experts are the reference: a plain loop, for any dtype and device.
_SPARSE = {"num_experts_per_tok": 3, "router_aux_loss_coef": 0.5, "experts_implementation": "eager"}
SPARSE_OPTIONS = {
    "mixtral": _SPARSE | {"num_local_experts": EXPERTS, "intermediate_size": 24, "sliding_window": 5},
    "qwen3_moe": _SPARSE | {
        "num_experts": EXPERTS, "moe_intermediate_size": 24, "norm_topk_prob": True, "head_dim": 32,
        "use_sliding_window": True, "sliding_window": 5,
    },
    "olmoe": _SPARSE | {"num_experts": EXPERTS, "intermediate_size": 24, "attention_bias": True, "eos_token_id": 2},
    "deepseek_v3": _SPARSE | {
        "n_routed_experts": EXPERTS, "moe_intermediate_size": 24, "n_group": 4, "topk_group": 2,
        "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 24,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
    "gpt_oss": _SPARSE | {
        "num_local_experts": EXPERTS, "intermediate_size": 24, "head_dim": 16, "sliding_window": 5,
    },
}  # fmt: skip
FAMILY_OPTIONS = DENSE_OPTIONS | SPARSE_OPTIONS
VOCABULARY = 101


def small_model(family="llama", device="cpu", dtype=torch.float32, **options):
    shape = {"hidden_size": 64, "intermediate_size": 88, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = shape | {"num_hidden_layers": 2, "rms_norm_eps": 1e-3} | FAMILY_OPTIONS.get(family, {}) | options
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=VOCABULARY, **options))
    with torch.no_grad():
        choice_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
        for parameter in (*model.parameters(), *choice_biases):  # Zero biases and unit norms would hide mistakes.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device, dtype).train()


def small_batch(device="cpu", tokens=13):
    ids = torch.randint(VOCABULARY, (2, tokens), device=device)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels}


def loss_and_gradients(model, **batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_training(stock, patched, **batch):
    expected, actual = loss_and_gradients(stock, **batch), loss_and_gradients(patched, **batch)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], ulps=32, floor=1e-3, name=name)


def assert_patch_changes_nothing(model, **batch):
    patched = ws.patch(copy.deepcopy(model))
    assert_same_training(model, patched, **(batch or small_batch(model.device)))
    return ws.patch_report(patched)
