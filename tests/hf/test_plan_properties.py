"""Drawn batches and calls: on real tokens, a patched model gives the stock results."""

import copy
import random

import pytest
import torch

import warpsmith as ws
from support.families import SPECIMENS, specimen
from warpsmith.hf.planner import Planner
from warpsmith.selftest.compare import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:`hidden_state` is deprecated")
#: Phi-3's specimen has dropout, and DeepSeek-V4 is not planned.
NAMES = [name for name in SPECIMENS if name not in ("phi3", "deepseek_v4")]


def draw_batch(draw):
    rows, tokens = draw.randint(1, 4), draw.choice([2, 3, 5, 9, 20, 70])
    ids, places = torch.randint(3, 60, (rows, tokens)), torch.arange(tokens)
    prompt = draw.choice([0, draw.randint(1, tokens)])
    ids[:, :prompt] = ids[0, :prompt].clone()
    lengths = torch.randint(2, tokens + 1, (rows, 1))
    masks = {"right": places < lengths, "left": places.flip(0) < lengths, "inner": torch.rand(ids.shape) < 0.7}
    masks["inner"][:, :2] = True
    kind = draw.choice([*masks, "packed", "whole"])
    batch, mask = {"input_ids": ids}, masks.get(kind, torch.ones_like(ids, dtype=torch.bool))
    if kind in masks:
        batch["attention_mask"] = mask.to(draw.choice([torch.int64, torch.int32, torch.bool]))
    if kind == "packed":
        batch["position_ids"] = places % lengths
    has_label = mask & mask.roll(1, 1) & (torch.rand(ids.shape) < 0.7)
    if has_label[:, 1:].any() and draw.random() < 0.7:
        batch["labels"] = ids if kind == "whole" else ids.masked_fill(~has_label, -100)
    return batch | draw.choice([{}, {"use_cache": False}, {"output_hidden_states": True}]), mask


def results(model, batch, mask):
    output = model(**batch)
    (output.loss if "labels" in batch else output.logits[mask].square().mean()).backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    states = [x[mask] for x in (output.logits, *output.get("hidden_states", ()))]
    return *states, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("seed", range(150))
def test_a_drawn_call(seed, monkeypatch):
    if seed % 2:  # As for small layers on a GPU.
        monkeypatch.setattr(Planner, "_filled", lambda _, _device, tokens: tokens + -tokens % 16)
    draw = random.Random(seed)
    stock = specimen(draw.choice(NAMES))[0].train(draw.random() < 0.7)
    if draw.random() < 0.4:
        stock.gradient_checkpointing_enable({"use_reentrant": draw.random() < 0.3})
    torch.manual_seed(seed)
    batch, mask = draw_batch(draw)
    patched = ws.patch(copy.deepcopy(stock), memory=draw.choice([0, 1]))
    for actual, expected in zip(results(patched, batch, mask), results(stock, batch, mask), strict=True):
        assert relative_error(actual.detach(), expected.detach()) < 1e-3
