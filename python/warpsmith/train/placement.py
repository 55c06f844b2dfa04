"""Brings the model of a run onto its ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import warpsmith
from warpsmith.distributed import parallelize
from warpsmith.presets import PRESETS, register_own_models
from warpsmith.train.adapters import adapt, inject
from warpsmith.train.checkpoint import Checkpoint
from warpsmith.train.job import Job
from warpsmith.train.models import Source, empty_model, load_base, named_weights, set_weight
from warpsmith.train.ranks import Ranks
from warpsmith.train.restoring import fill_model, gathered_model, outline_model, take_share
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError

_META = torch.device("meta")


@dataclass(frozen=True)
class Placed:
    model: Any
    #: PEFT's wrapper, if the model has adapters.
    adapter: Any
    #: Otherwise each rank has all of it.
    is_sharded: bool


def _prepare(model: Any, settings: Settings, divides_layers: bool = False) -> None:
    """Without `--checkpointing` a model keeps what fits, unless its ranks would have to agree on that."""
    model.train()
    if not settings.stock:
        options = {"bf16_layers": settings.bf16_layers, "quantize_head": settings.quantize_head}
        try:
            warpsmith.patch(model, settings.precision, memory=0 if settings.checkpointing else "auto", **options)  # type: ignore[arg-type]
        except ValueError as error:
            raise UsageError(str(error).replace("patch: bf16_layers", "--bf16-layers")) from None
    replaced = warpsmith.patch_report(model).replaced
    if settings.precision != "bf16" and not replaced:
        raise UsageError(
            f"--precision is {settings.precision}, but warpsmith cannot patch a {type(model).__name__}"
        )
    is_planned = any(text.startswith("planned") for text in replaced.values())
    if settings.checkpointing or (is_planned and model.supports_gradient_checkpointing and not divides_layers):
        # Later releases of transformers warn about the second name.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


@torch.no_grad()
def _allocate(model: Any, device: torch.device) -> None:
    """Gives the weights memory. Other buffers keep their values, and tied weights stay tied."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    ties = {name: first[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    kept = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if not buffer.is_meta}
    model.to_empty(device=device)
    for name, buffer in kept.items():
        model.get_buffer(name).copy_(buffer)
    for name, original in ties.items():
        set_weight(model, name, model.get_parameter(original))


def _shard(job: Ranks, model: Any, settings: Settings) -> None:
    """While it has no memory."""
    options = job.options
    with job.together():
        _prepare(model, settings, options.expert_parallel > 1 or options.tensor_parallel > 1)
    with job.fitting_mesh():
        if settings.stock and options.expert_parallel > 1:
            raise ValueError("stock experts cannot be divided; leave out one of it and --stock")
        parallelize(model, job.layout, sequence_parallel=options.sequence_parallel, send_fp8=options.send_fp8)
    job.limit_waits()
    with job.together():
        _allocate(model, job.device)


def _from_leader(job: Ranks, source: Source, settings: Settings) -> Placed:
    """Rank 0 alone loads the model, and a device holds one whole tensor at a time."""
    register_own_models()
    wholes: dict[str, Tensor] = {}
    outline: Any = None
    with job.together():
        if job.leads:
            # A preset's weights come from its device's generator, as they do in a plain process.
            model = load_base(
                source, job.device if source.base in PRESETS else torch.device("cpu"), settings.weight_dtype
            )
            dtypes = {name: weight.dtype for name, weight in named_weights(model).items()}
            adapter = adapt(model, source, settings)
            outline = model.config, model.generation_config, dtypes, adapter and adapter.active_peft_config
            wholes = {name: weight.detach().cpu() for name, weight in named_weights(model).items()}
    config, generation_config, dtypes, adapter_config = job.from_leader(outline)
    with job.together():
        model = empty_model(config, generation_config, dtypes, _META)
        adapter = adapter_config and inject(model, adapter_config)
    _shard(job, model, settings)
    for name, weight in named_weights(model).items():
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=job.device)
        if job.leads:
            whole.copy_(wholes.pop(name))
        dist.broadcast(whole, 0)
        take_share(weight, whole)
    return Placed(model, adapter, is_sharded=True)


def place_model(job: Job, source: Source, settings: Settings, resumed: Checkpoint | None) -> Placed:
    """Loaded, patched and in training mode. A quantized base cannot be sharded, so each rank holds it whole."""
    torch.manual_seed(settings.seed)
    needs_patch = source.quantization in ("fp8", "mxfp4")
    keeps_quantized = bool(source.quantization and settings.lora) and not (needs_patch and settings.stock)
    shards = resumed if resumed and resumed.is_sharded else None
    if isinstance(job, Ranks) and job.size > 1 and not keeps_quantized:
        if not shards:
            return _from_leader(job, source, settings)
        with job.together():
            model = outline_model(shards, _META)
        _shard(job, model, settings)
        with job.together():
            fill_model(shards, model)
        return Placed(model, None, is_sharded=True)
    with job.together():
        if mesh := job.options.flags("expert_parallel", "tensor_parallel"):
            raise UsageError(f"{mesh} cannot divide quantized weights; leave it out")
        if shards:
            model = gathered_model(shards, job.device)
        else:
            model = load_base(source, job.device, settings.weight_dtype, keeps_quantized)
        adapter = adapt(model, source, settings)
        _prepare(model, settings)
    return Placed(model, adapter, is_sharded=False)
