"""A patched model under the tensor parallelism of transformers, and of PyTorch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

import warpsmith as ws
from support.dtensors import S1, R, line
from support.families import step
from support.jobs import whole
from support.models import FINE, assert_same_results, small_batch, small_model
from warpsmith.selftest.compare import relative_error


def _step(model, batch):
    return {name: whole(x) for name, x in step(model, batch).items()}


def _stock(family, device):
    model = small_model(family, device, tie_word_embeddings=False)
    model.resize_token_embeddings(104, mean_resizing=False)  # transformers needs even shares.
    return model


def _by_transformers(model, mesh):
    if not hasattr(model, "_resolve_parallel_plans"):  # 5.17 reads the model's own plan.
        return apply_tensor_parallelism(model, mesh)
    return apply_tensor_parallelism(model, mesh, model._resolve_parallel_plans(DistributedConfig(tp_size=2))[0])


def _by_pytorch(model, mesh, by_tokens):
    outputs = S1 if by_tokens else R
    plan = {
        f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("*.q", "*.k", "*.v", "mlp.gate", "mlp.up")
    }
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel(output_layouts=outputs) for name in ("*.o", "mlp.down")}
    plan = {name.replace("*.*", "*.self_attn"): style for name, style in plan.items()}
    plan["lm_head"] = ColwiseParallel(output_layouts=R)
    if by_tokens:
        gathered = {
            "input_kwarg_layouts": {"hidden_states": S1},
            "desired_input_kwarg_layouts": {"hidden_states": R},
        }
        plan |= {
            "model.layers.*.*_layernorm": SequenceParallel(),
            "model.layers.*.self_attn": PrepareModuleInput(**gathered),
            "model.layers.*.mlp": PrepareModuleInput(input_layouts=S1, desired_input_layouts=R),
            "model.layers.0": PrepareModuleInput(input_layouts=R, desired_input_layouts=S1, use_local_output=True),
            "model.norm": PrepareModuleInput(input_layouts=S1, desired_input_layouts=R, use_local_output=True),
        }
    return parallelize_module(model, mesh, plan)


@pytest.mark.ranks(2)
def test_a_patched_model_gives_the_stock_step(device, tmp_path):
    mesh, batch = line(device), small_batch(device, 12) | {"use_cache": False}
    stock = _stock("llama", device)
    expected = step(stock, batch)
    for split in (
        lambda model: _by_transformers(model, mesh),
        lambda model: _by_pytorch(model, mesh, by_tokens=False),
        lambda model: _by_pytorch(model, mesh, by_tokens=True),
    ):
        for model in (split(ws.patch(copy.deepcopy(stock))), ws.patch(split(copy.deepcopy(stock)))):
            assert_same_results(_step(model, batch), expected)
        name, quantized = "model.embed_tokens.weight", _step(ws.patch(model, FINE), batch)
        assert relative_error(quantized[name], expected[name]) < 0.1

    for family in ("qwen3", "qwen3_moe"):
        stock, folder = _stock(family, device), tmp_path / family
        stock.save_pretrained(folder)
        dist.barrier()
        plain, patched = (
            AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2)).train()
            for _ in range(2)
        )
        # Shard by shard, since PyTorch cannot gather those of packed experts.
        steps = [step(model, batch) for model in (ws.patch(patched), plain)]
        assert_same_results(*(tree_map_only(DTensor, DTensor.to_local, results) for results in steps))
        with torch.no_grad():
            assert_same_results(*({"logits": model.eval()(**batch).logits} for model in (patched, stock)))
