"""Times a model through each of the interfaces that users call."""

import argparse
import contextlib
import importlib
import statistics
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from warpsmith.bench.job_list import Job
from warpsmith.bench.report import Record
from warpsmith.bench.step import Batch, Forward
from warpsmith.bench.timing import Contender, Setting, race, spread, wall_clock
from warpsmith.train import command as train

_BATCHES = 2
_NEW_TOKENS = 16
_UNCOUNTED_STEPS = 3

#: Takes the job, the model and what runs its forward pass.
Use = Callable[[Job, Any, Forward, Setting], Record]


def _with_images(batch: Batch, config: Any) -> Batch:
    """The first quarter of each row is a square image, at Qwen3-VL's four patches to a token."""
    ids, tower = batch["input_ids"].clone(), config.vision_config
    side = int((ids.shape[1] / 4) ** 0.5)
    ids[ids == config.image_token_id] += 1
    ids[:, 1 : 1 + side**2] = config.image_token_id
    is_image, width = ids == config.image_token_id, 3 * tower.temporal_patch_size * tower.patch_size**2
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(is_image, -100),
        "mm_token_type_ids": is_image.int(),
        "pixel_values": torch.randn(len(ids) * 4 * side**2, width),
        "image_grid_thw": torch.tensor([[1, 2 * side, 2 * side]] * len(ids)),
    }


def _batches(job: Job, model: Any) -> list[Batch]:
    batches = job.batches(_BATCHES, model.config.get_text_config().vocab_size)
    if hasattr(model.config, "vision_config"):
        batches = [_with_images(batch, model.config) for batch in batches]
    return [{name: x.to(model.device) for name, x in batch.items()} for batch in batches]


def _timed(run: Callable[[Batch], Any], batches: list[Batch], setting: Setting) -> Record:
    def each() -> None:
        for batch in batches:
            run(batch)

    clock = wall_clock(setting.device)
    return race([Contender("", each)], lambda run: clock(run) / len(batches), setting.repeats)[0]


def _models_loss(forward: Forward, batch: Batch) -> Any:
    return forward(**batch, use_cache=False).loss


def loss_of_logits(forward: Forward, batch: Batch) -> Tensor:
    logits = forward(**{name: x for name, x in batch.items() if name != "labels"}, use_cache=False).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch["labels"][:, 1:].flatten())


def loop(
    job: Job,
    model: Any,
    forward: Forward,
    setting: Setting,
    loss_of: Callable[[Forward, Batch], Tensor] = _models_loss,
    autocast: torch.dtype | None = None,
) -> Record:
    """The gradients' norm is the geometric mean of each parameter's, so that the largest hide no others."""
    device, batches = setting.device.type, _batches(job, model.train())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    scaler = GradScaler(device, 2.0**10, enabled=autocast == torch.float16)

    def backward(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_of(forward, batch)
        scaler.scale(loss).backward()
        return loss.detach()

    def step(batch: Batch) -> None:
        backward(batch)
        scaler.step(optimizer)
        scaler.update()

    loss = float(backward(batches[0]))
    norms = [float(weight.grad.norm(dtype=torch.float32)) for weight in trained if weight.grad is not None]
    typical = statistics.geometric_mean(filter(None, norms)) / scaler.get_scale()
    return _timed(step, batches, setting) | {"loss": loss, "gradient_norm": typical}


def compiled_loop(job: Job, model: Any, forward: Forward, setting: Setting) -> Record:
    """Layers that are compiled one by one stay so."""
    is_compiled = model.get_decoder().layers[0]._compiled_call_impl is not None
    return loop(job, model, forward if is_compiled else torch.compile(forward), setting)


def sharded_loop(job: Job, model: Any, forward: Forward, setting: Setting) -> Record:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        mesh = init_device_mesh(setting.device.type, (1,))
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=mesh)
        return loop(job, model, forward, setting)
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def evaluation(
    job: Job,
    model: Any,
    forward: Forward,
    setting: Setting,
    loss_of: Callable[[Forward, Batch], Tensor] = lambda forward, batch: forward(**batch).loss,
) -> Record:
    batches = _batches(job, model.eval())
    loss = float(loss_of(forward, batches[0]))
    return _timed(lambda batch: loss_of(forward, batch), batches, setting) | {"loss": loss}


def generation(job: Job, model: Any, _forward: Forward, setting: Setting, **options: Any) -> Record:
    """Greedy, from prompts padded on the left. The loss is that of the likeliest token after fixed ones."""
    ids = _batches(job, model.eval())[0]["input_ids"].flip(1)
    prompts = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    options |= {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
    fixed = {"sequence_bias": [[[1], 1e4]], "output_logits": True, "return_dict_in_generate": True}
    loss = -float(model.generate(**prompts, **options, **fixed).logits[-1].log_softmax(1).amax(1).mean())
    return _timed(lambda batch: model.generate(**batch, **options), [prompts], setting) | {"loss": loss}


def command(flags: list[str], setting: Setting) -> Record:
    """`warpsmith train`, on its own text."""
    trainer, parser = importlib.import_module("warpsmith.train.trainer").Trainer, argparse.ArgumentParser()
    take_step, clock, times, results = trainer.train_step, wall_clock(setting.device), [], []

    def timed_step(*args: Any) -> Any:
        times.append(clock(lambda: results.append(take_step(*args))))
        return results[-1]

    train.add_arguments(parser)
    steps, device = str(_UNCOUNTED_STEPS + setting.repeats), str(setting.device)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(trainer, "train_step", timed_step):
        more = ["--steps", steps, "--save-every", "0", "--no-charts", "--device", device, "--out", f"{folder}/run"]
        with contextlib.redirect_stdout(None):
            train.run(parser.parse_args([*flags, *more]))
    first, _ = results[0]
    return spread(times[_UNCOUNTED_STEPS:]) | {"loss": first["loss"], "gradient_norm": first["grad_norm"]}
