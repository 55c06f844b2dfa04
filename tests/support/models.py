"""Small random models of each family that `patch` knows, with options off their defaults."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

FAMILY_OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
}
VOCABULARY = 101


def small_model(family="llama", device="cpu", dtype=torch.float32, **options):
    shape = {"hidden_size": 64, "intermediate_size": 88, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = shape | {"num_hidden_layers": 2, "rms_norm_eps": 1e-3} | FAMILY_OPTIONS.get(family, {}) | options
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=VOCABULARY, **options))
    with torch.no_grad():
        for parameter in model.parameters():  # Zero biases and unit norms would hide mistakes.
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
