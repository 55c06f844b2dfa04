"""LoRA inside the layers under DDP and FSDP2, against PEFT on the stock model in one process."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import warpsmith as ws
from support.checkpoints import adapted
from support.jobs import fsdp, job_step, single_step
from support.lora import ON_EXPERTS, pair
from support.models import VOCABULARY, assert_same_results, small_model
from support.steps import layer_runs
from warpsmith.layers import keeping
from warpsmith.layers.adapters import Adapter
from warpsmith.layers.decoder import DecoderLayer
from warpsmith.selftest.compare import relative_error

peft = pytest.importorskip("peft")


def padded_batches(device, idle):
    """Rank 0 pads on the right and rank 1 on the left, to another length. The `idle` rank has no target."""
    generator, batches = torch.Generator().manual_seed(1), []
    for rank, lengths in enumerate(((13, 7), (4, 9, 11))):
        ids = torch.randint(VOCABULARY, (len(lengths), max(lengths)), generator=generator)
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        mask = mask.flip(1) if rank else mask
        labels = ids.masked_fill(~mask | (mask.cumsum(1) <= 2) | (rank == idle), -100)
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
        batches.append({name: tensor.to(device) for name, tensor in batch.items()})
    return batches


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "targets", "count"),
    [("llama", {"target_modules": "all-linear"}, 14), ("qwen3_moe", ON_EXPERTS, 6)],
    ids=["dense", "experts"],
)
def test_gives_the_step_of_peft(device, family, targets, count):
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets)
    stock = peft.get_peft_model(small_model(family, device), config)
    for wrap, patch_first, checkpoints in itertools.product((DistributedDataParallel, fsdp), *[(True, False)] * 2):
        model = copy.deepcopy(stock)
        if checkpoints:
            model.gradient_checkpointing_enable()
        model = wrap(ws.patch(model)) if patch_first else ws.patch(wrap(model))
        for idle in (None, 1):
            batches = padded_batches(device, idle)
            with layer_runs() as runs:
                actual = job_step(model, batches[dist.get_rank()])
            assert_same_results(actual, single_step(stock, batches))
            assert len(actual) == 1 + 2 * count
            assert sum(len(list(run.steps(Adapter))) for run in runs) >= count


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"], ids=["fused-whole", "other-layers"])
def test_dora_and_the_head_where_one_rank_alone_has_room(family, device):
    targets = {"target_modules": ["o_proj", "lm_head"], "use_dora": True}
    stock, batches = pair(small_model(family, device), **targets)[0], padded_batches(device, None)
    room = 1e11 * dist.get_rank()
    for wrap in (DistributedDataParallel, fsdp):
        model = ws.patch(copy.deepcopy(stock), memory="auto")
        model.gradient_checkpointing_enable()
        with mock.patch.object(keeping, "_free_and_total", return_value=(room, room)), layer_runs() as runs:
            actual = job_step(wrap(model), batches[dist.get_rank()])
        assert_same_results(actual, single_step(stock, batches))
        layers = [run for run in runs if type(run.program.step) is DecoderLayer]
        are_whole = family == "qwen3" and device.type == "cpu"  # On a GPU, FP32 has the stock attention.
        assert [run.program.stores for run in layers] == [None if room else ("low_rank",)] * 2 * are_whole


@pytest.mark.ranks(2)
def test_quantized_bases_under_ddp(device, tmp_path):
    for family in ("gpt_oss", "qwen3_moe"):
        torch.manual_seed(0)
        options = {"family": family, "intermediate_size": 32, "num_hidden_layers": 1}
        with mock.patch.object(dist, "is_initialized", return_value=False):  # Or rank 0 alone would save.
            stock, ours = adapted(tmp_path / f"{family}-{dist.get_rank()}", device, options)
        batches = padded_batches(device, None)
        wrapped = DistributedDataParallel(ours, init_sync=family == "gpt_oss")  # Gloo cannot broadcast FP8.
        actual = job_step(wrapped, batches[dist.get_rank()])
        assert_same_results(actual, single_step(stock, batches))


@pytest.mark.ranks(2)
def test_16_bits_are_as_accurate_as_peft(device):
    config = peft.LoraConfig(r=8, init_lora_weights=False, target_modules="all-linear")
    stock, batches = peft.get_peft_model(small_model("qwen3", device), config), padded_batches(device, None)
    exact = single_step(copy.deepcopy(stock).double(), batches)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for wrap, autocast in ((DistributedDataParallel, True), (lambda model: fsdp(model, mp_policy=policy), False)):
        errors = []
        for model in (ws.patch(copy.deepcopy(stock)), copy.deepcopy(stock)):
            actual = job_step(wrap(model), batches[dist.get_rank()], autocast)
            errors.append(
                relative_error(*(torch.cat([x[key].flatten() for key in exact]) for x in (actual, exact)))
            )
        assert errors[0] < 1.2 * errors[1]
