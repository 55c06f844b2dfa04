"""Small random models of nine families, with options off their defaults. families.py has all the others."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import warpsmith as ws
from support.steps import kernel_calls
from warpsmith.hf.deferred import CompiledLogits
from warpsmith.selftest.compare import assert_close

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
SHAPE = {"hidden_size": 64, "intermediate_size": 88, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"num_hidden_layers": 2, "rms_norm_eps": 1e-3}
# Twelve bits leave so little noise that a mistake in the wiring shows.
_ROWS = ws.QuantFormat("e5m6", (1, 16), amax_floor=1e-20)
_PAIR = _ROWS, _ROWS.columnwise(transposed_data=True)
FINE = ws.Recipe(_PAIR, _PAIR, _PAIR, _ROWS)


@torch.no_grad()
def randomized(model):
    """Zero biases and unit norms would hide mistakes."""
    buffers = dict(model.named_buffers())
    for tensor in (*model.parameters(), *(buffers[name] for name in buffers if name.endswith("correction_bias"))):
        tensor.add_(torch.randn_like(tensor), alpha=0.1)
    for name in (name for name in buffers if name.endswith("tid2eid")):  # Each token's experts, by its id.
        buffers[name].copy_(torch.rand(len(buffers[name]), EXPERTS).topk(buffers[name].shape[1]).indices)
    return model


def small_model(family="llama", device="cpu", dtype=torch.float32, **options):
    options = SHAPE | FAMILY_OPTIONS.get(family, {}) | options
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=VOCABULARY, **options))
    return randomized(model).to(device, dtype).train()


def small_batch(device="cpu", tokens=13):
    ids = torch.randint(VOCABULARY, (2, tokens), device=device)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels}


def padded_batch(device="cpu", tokens=13):
    batch = small_batch(device, tokens)
    mask = torch.ones_like(batch["labels"])
    mask[1, -3:] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def loss_and_gradients(model, **batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def calls_of(model):
    """How often a step calls each entry of the library."""
    with kernel_calls() as calls:
        loss_and_gradients(model, **small_batch(model.device))
    return calls


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], ulps=32, floor=1e-3, name=name)


def assert_same_training(stock, patched, **batch):
    expected = loss_and_gradients(stock, **batch)
    assert_same_results(loss_and_gradients(patched, **batch), expected)


def assert_patch_changes_nothing(model, **batch):
    patched = ws.patch(copy.deepcopy(model))
    assert_same_training(model, patched, **(batch or small_batch(model.device)))
    return ws.patch_report(patched)


def are_unmade(logits):
    """Whether a call has skipped these logits, and nothing has read them since."""
    return logits.made is None if isinstance(logits, CompiledLogits) else not getattr(logits, "is_made", True)
