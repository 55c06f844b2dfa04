"""The training loop on one rank of a job."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from warpsmith.distributed import clip_gradients, gradient_norm, parallelize
from warpsmith.optim import empty_state
from warpsmith.presets import PRESETS, register_own_models
from warpsmith.train.checkpoint import Checkpoint, checkpoint_folder
from warpsmith.train.models import empty_model, load_model, named_weights, set_weight
from warpsmith.train.optimizer import new_optimizer, parameter_groups
from warpsmith.train.process import seed_generators
from warpsmith.train.ranks import Ranks
from warpsmith.train.shards import Shards, save_shards
from warpsmith.train.trainer import Trainer

_META = torch.device("meta")


@torch.no_grad()
def _take_share(target: Tensor, whole: Tensor) -> None:
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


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


class ShardedTrainer(Trainer):
    """The model is sharded while it has no memory, and then filled from a checkpoint's shards or by rank 0."""

    job: Ranks

    def _load_model(self, source: str) -> Any:
        job, outline = self.job, None
        self._stopping = False
        self._shards: Shards | None = None
        self._whole: dict[str, Tensor] = {}
        if self.resumed and self.resumed.is_sharded:
            with job.together():
                self._shards = Shards(self.resumed.folder)
                return self._shards.empty_model(_META)
        register_own_models()
        with job.together():
            if job.leads:
                # A preset's weights come from its device's generator, as they do in a plain process.
                device = self.device if source in PRESETS else torch.device("cpu")
                whole = load_model(source, device, self.settings.weight_dtype)
                self._whole = {name: weight.detach().cpu() for name, weight in named_weights(whole).items()}
                dtypes = {name: weight.dtype for name, weight in self._whole.items()}
                outline = whole.config, whole.generation_config, dtypes
        outline = job.from_leader(outline)
        assert outline
        with job.together():
            return empty_model(*outline, _META)

    def _start(self) -> torch.optim.Optimizer:
        job, model, options = self.job, self.model, self.job.options
        names = {parameter: name for name, parameter in model.named_parameters()}
        numbered = [names[p] for group in parameter_groups(model, self.settings) for p in group["params"]]
        with job.fitting_mesh():
            if self.settings.stock and options.expert_parallel > 1:
                raise ValueError("stock experts cannot be divided; leave out one of it and --stock")
            parallelize(model, job.layout, sequence_parallel=options.sequence_parallel, send_fp8=options.send_fp8)
        job.limit_waits()
        self.reuses_casts &= job.layout.shard == 1  # The casts are of whole weights.
        self.adds_in_place &= job.size == 1
        with job.together():
            _allocate(model, self.device)
            optimizer = new_optimizer(model, self.settings, lr=self.settings.lr)
            if self._shards:
                self._shards.restore_weights(model)
                self._shards.restore_optimizer(model, optimizer)
            elif self.resumed:
                self._restore_whole_optimizer(self.resumed, optimizer, numbered)
        if not self._shards:
            self._share_weights()
        return optimizer

    def _share_weights(self) -> None:
        """A device holds one whole tensor at a time."""
        for name, weight in named_weights(self.model).items():
            whole = torch.empty(weight.shape, dtype=weight.dtype, device=self.device)
            if self.job.leads:
                whole.copy_(self._whole.pop(name))
            dist.broadcast(whole, 0)
            _take_share(weight, whole)

    def _restore_whole_optimizer(self, checkpoint: Checkpoint, optimizer: Any, numbered: list[str]) -> None:
        with checkpoint.optimizer_file(mmap=True) as saved:
            for number, state in saved["optimizer"]["state"].items():
                parameter = self.model.get_parameter(numbered[number])
                optimizer.state[parameter] = empty_state(parameter)
                for kind, tensor in optimizer.state[parameter].items():
                    _take_share(tensor, state[kind])

    def _batch(self, part: int) -> Tensor:
        batch = part * self.job.data_ranks + self.job.data_rank
        seed_generators(self.device, self.settings.seed, self.step, batch)
        return self.batches[self.step * self.settings.grad_accum * self.job.data_ranks + batch]

    def _clip(self) -> Tensor:
        parameters, limit = list(self.model.parameters()), self.settings.max_grad_norm
        return clip_gradients(parameters, limit) if limit > 0 else gradient_norm(parameters)

    def _read(self, scalars: dict[str, Tensor]) -> dict[str, float]:
        """Their means over the ranks. The wish to stop travels with them, so a step has just this one wait."""
        wish = torch.full((), len(self.interrupts), dtype=torch.float32, device=self.device)
        totals = torch.stack([*(scalar.float() for scalar in scalars.values()), wish])
        dist.all_reduce(totals)
        *values, wishes = totals.tolist()
        self._stopping = wishes > 0
        return {name: value / self.job.size for name, value in zip(scalars, values, strict=True)}

    def _is_interrupted(self) -> bool:
        return self._stopping

    def _save(self, run: Path) -> Path:
        folder, fingerprint = checkpoint_folder(run, self.step), self.batches.fingerprint
        checkpoint = Checkpoint(folder, self.step, self.settings, fingerprint, self.job.data_ranks, is_sharded=True)
        save_shards(self.job, checkpoint, self.model, self.tokenizer, self.optimizer)
        return folder
