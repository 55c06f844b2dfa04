"""What the tests of adapters share."""

import copy

import pytest
import torch

import warpsmith as ws
from support.models import small_batch
from support.steps import layer_runs
from warpsmith.layers.adapters import Adapter
from warpsmith.selftest.compare import relative_error

peft = pytest.importorskip("peft")
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}


def config(**options):
    return peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    )


def padded_batch(device="cpu", tokens=13):
    batch = small_batch(device, tokens)
    mask = torch.arange(tokens, device=device) < torch.tensor([[tokens], [tokens - 4]], device=device)
    return batch | {
        "attention_mask": mask.long(),
        "labels": batch["labels"].masked_fill(~mask, -100),
        "use_cache": False,
    }


def pair(model, precision="bf16", **options):
    stock = peft.get_peft_model(model, config(**options))
    for name, parameter in stock.named_parameters():
        if "magnitude" in name:  # DoRA starts with scales of 1.
            parameter.detach().mul_(0.5 + torch.rand_like(parameter))
    return stock, ws.patch(copy.deepcopy(stock), precision)


def fused_adapters(model, batch):
    with layer_runs() as runs:
        model(**batch)
    return [adapter for run in runs for adapter in run.steps(Adapter)]


def overall_error(actual, exact):
    return relative_error(*(torch.cat([results[key].flatten() for key in exact]) for results in (actual, exact)))
