"""The strongest peer that users can put together: Liger's loss, each layer compiled, and FlashAttention."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.bench import step
from warpsmith.bench.attention import flash_attention, pytorch_flash_attention
from warpsmith.bench.job_list import Job


def _fa4(_module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, **given: Any) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
    window = given.get("sliding_window")
    options = {
        "softmax_scale": given.get("scaling"),
        "window_size": (window - 1, 0) if window else (None, None),
        "learnable_sink": given.get("s_aux"),
    }
    return flash_attention(q, k, v, given.get("cu_seq_lens_q"), given.get("max_length_q"), **options), None


def _fa2(_module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, **given: Any) -> tuple[Tensor, None]:
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
    return pytorch_flash_attention(q, k, v, given["cu_seq_lens_q"], given["max_length_q"]), None


def as_one_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Chats as transformers' flattening collator gives them."""
    if (mask := batch.get("attention_mask")) is not None:
        present = mask.bool()
        columns = {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": mask.cumsum(1) - 1}
        batch = {name: x[present][None] for name, x in columns.items()} | {"use_cache": False}
    if (positions := batch.get("position_ids")) is None:
        return batch
    starts = F.pad((positions[0] == 0).nonzero()[:, 0], (0, 1), value=positions.shape[1]).int()
    longest = int(starts.diff().max())
    lengths = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
    return batch | lengths


def assemble(model: Any, attend: Any, compiles: bool) -> step.Forward:
    # The compiler does better on the stock layers than on Liger's.
    forward = step.with_liger(model, **dict.fromkeys(("rms_norm", "swiglu", "rope") if compiles else (), False))
    importlib.import_module("torch._dynamo").config.recompile_limit = 256
    for layer in model.get_decoder().layers if compiles else ():
        layer.compile()
    if attend is None:
        return forward
    name = f"unpadded{attend.__name__}"
    importlib.import_module("transformers").AttentionInterface.register(name, torch.compiler.disable(attend))
    model.config._attn_implementation = name
    rows: dict[Tensor, dict[str, Any]] = {}  # A collator would make them outside the step.

    def on_one_row(**batch: Any) -> Any:
        if batch["input_ids"] not in rows:
            rows[batch["input_ids"]] = as_one_row(batch)
        return forward(**rows[batch["input_ids"]])

    return on_one_row


def _in_fp8(model: Any, attend: Any) -> step.Forward:
    """torchao's default recipe, which is its fastest, on the decoder layers."""
    importlib.import_module("torchao.float8").convert_to_float8_training(model.get_decoder().layers)
    return assemble(model, attend, compiles=True)


def variants(peers: Sequence[str], job: Job, precisions: Sequence[str] = ()) -> dict[str, step.Variant]:
    """SDPA is left out where it would get a dense mask, unless there is nothing else. 4-bit layers are Liger's."""
    if not {"compile", "liger"} <= set(peers):
        return {}
    chosen: dict[str, Any] = {"assembled": _fa4} if "fa4" in peers else {}
    if not chosen and job.tokens is None:
        chosen["assembled, FlashAttention 2"] = _fa2
    if job.suits_sdpa or not chosen:
        chosen["assembled, stock attention"] = None
    found: dict[str, step.Variant] = {
        name: functools.partial(assemble, attend=attend, compiles=not job.is_4bit)
        for name, attend in chosen.items()
    }
    if "torchao" in peers and "fp8" in precisions and not (job.rank or "num_experts" in job.model.config):
        found |= {f"{name}, torchao fp8": functools.partial(_in_fp8, attend=each) for name, each in chosen.items()}
    return found
