"""`memory="auto"`: what is kept follows what is free, batch by batch."""

import copy

import pytest
import torch

import warpsmith as ws
from support.families import step
from support.lora import config, peft
from support.models import VOCABULARY, loss_and_gradients, small_batch, small_model
from support.steps import layer_runs
from warpsmith.layers import keeping
from warpsmith.selftest.compare import assert_identical


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"], ids=["fused-whole", "other-layers"])
def test_less_is_kept_of_a_longer_batch_and_the_bits_are_the_same(family, monkeypatch):
    plain = ws.patch(small_model(family, num_hidden_layers=3))
    model = ws.patch(copy.deepcopy(plain), memory="auto")
    model.gradient_checkpointing_enable()
    monkeypatch.setattr(keeping, "_free_and_total", lambda _: (4e6, 4e6))
    replays = []
    for tokens in (4, 24, 150, 300):
        batch, _ = small_batch(tokens=tokens) | {"use_cache": False}, model.zero_grad()
        with layer_runs() as forward:
            loss = model(**batch).loss
        with layer_runs() as backward:
            loss.backward()
        replays.append(len(backward) + sum(6 - len(run.program.stores) for run in forward if run.program.stores))
        assert_identical(step(model, batch), step(plain, batch))
    assert replays[0] == 0
    assert replays == sorted(replays)
    assert len(set(replays)) > 2


@pytest.mark.parametrize(
    ("precision", "has_adapters", "is_hooked"),
    [("bf16", False, False), ("bf16", False, True), ("fp8", False, False), ("fp8", True, False)],
    ids=["full", "other-layers", "fp8", "fp8-lora"],
)
def test_a_longer_batch_after_short_ones_fits(precision, has_adapters, is_hooked, device):
    if device.type != "cuda":
        pytest.skip("only a GPU's memory can be capped")
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 8}
    with device:
        model = small_model("mistral", device, torch.bfloat16, **shape, head_dim=128, sliding_window=None)
    for layer in model.model.layers if is_hooked else ():
        layer.mlp.register_forward_pre_hook(lambda *_: None)
    model = peft.get_peft_model(model, config()) if has_adapters else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-6, fused=True)

    def train(rows):
        ids = torch.randint(VOCABULARY, (rows, 1024), device=device)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved(device) + (6 << 30)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info(device)[1])
    try:
        model.gradient_checkpointing_enable()
        ws.patch(model, precision)
        train(24)  # So it can fit.
        torch.cuda.empty_cache()
        optimizer.state.clear()
        ws.patch(model, precision, memory="auto")
        for rows in (1, 2, 1, 4, 6, 10, 16, 24, 2, 24):
            train(rows)
        model.gradient_checkpointing_disable()
        with pytest.raises(torch.OutOfMemoryError):
            train(32)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("has_ranks", [False, True])
def test_a_layer_whose_hooks_may_reach_other_ranks_is_replayed_though_it_fits(has_ranks, monkeypatch):
    model, calls = ws.patch(small_model(), memory="auto"), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda *_: calls.append(None))
    monkeypatch.setattr(keeping, "_free_and_total", lambda _: (1e11, 1e11))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: has_ranks)
    loss_and_gradients(model, **small_batch())
    assert len(calls) == 1 + has_ranks
