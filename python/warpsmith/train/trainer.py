"""A training step and an evaluation, on one rank or many."""

import math
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

import warpsmith
from warpsmith.distributed import clip_gradients
from warpsmith.nn import Engram, HyperConnection
from warpsmith.presets import PRESETS
from warpsmith.train.checkpoint import Checkpoint
from warpsmith.train.data.batches import Batch, make_batch, shuffled
from warpsmith.train.job import Job
from warpsmith.train.metrics import peak_memory_gib
from warpsmith.train.models import Source, set_balance_loss
from warpsmith.train.optimizer import new_optimizer
from warpsmith.train.placement import place_model
from warpsmith.train.plan import Data, Plan
from warpsmith.train.probe import keeps_documents_apart
from warpsmith.train.process import seed_generators
from warpsmith.train.restoring import restore_optimizer
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError


class Trainer:
    """Constructing one loads and checks everything, and writes nothing in the run's folder."""

    def __init__(
        self, job: Job, settings: Settings, source: Source, data: Data, resumed: Checkpoint | None
    ) -> None:
        self.job, self.settings, self.data, self._source = job, settings, data, source
        self.step, self.rows = (resumed.step, resumed.rows) if resumed else (0, 0)
        #: False from the start of an update until its loss is known to be finite.
        self.is_intact = True
        self.placed = place_model(job, source, settings, resumed)
        self.model = self.placed.model
        with job.together():
            self._check_vocabulary()
            self._balance = set_balance_loss(self.model, settings.balance_loss)
        self._no_balance = {"output_router_logits": False} if hasattr(self.model, "router_aux_loss_coef") else {}
        with job.together():
            packs = self._packs(resumed)
            self.plan = Plan(data, settings, packs, job.data_ranks, resumed)
            self.settings = self.plan.settings
            self.optimizer = new_optimizer(self.model, settings, lr=settings.lr)
            if resumed:
                restore_optimizer(resumed, self.model, self.optimizer)
        job.require_same("how they pack the data", packs)

    def _packs(self, resumed: Checkpoint | None) -> bool:
        """A resumed run keeps its rows."""
        before = resumed and resumed.packs
        if before is False:
            return False
        packs = self.settings.model in PRESETS or keeps_documents_apart(
            self.model, self._plain_loss, self.job.device
        )
        if before and not packs:
            raise UsageError(
                "the run packs documents, which its model would now mix; resume with its own --stock and mesh"
            )
        return packs

    def _check_vocabulary(self) -> None:
        vocabulary = len(self.model.get_input_embeddings().weight)
        for corpus in self.data.corpora:
            if (highest := corpus.summary.highest_token) >= vocabulary:
                raise UsageError(f"{corpus.name} has token {highest}, but the model has only {vocabulary} tokens")

    def describe(self) -> str:
        settings, fused = self.settings, len(warpsmith.patch_report(self.model).replaced)
        kernels = f"{fused} modules on warpsmith's kernels" if fused else "stock kernels"
        if not fused and any(isinstance(module, Engram | HyperConnection) for module in self.model.modules()):
            kernels += " except in Engram and the hyper-connections, which have none"
        kernels += "" if settings.precision == "bf16" else f", matmuls in {settings.precision}"
        size = f"{self.model.num_parameters():,} parameters"
        if self._source.quantization:
            size += (
                ", quantized" if getattr(self.model, "is_quantized", False) else ", decoded from quantized weights"
            )
        if settings.lora:
            trained = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
            size += f", {trained:,} of them in adapters of rank {settings.lora}"
        lines = (
            f"Model: {settings.model}, {size}, {settings.dtype}, {kernels}",
            self.job.describe(),
            self.plan.describe(),
        )
        return "\n".join(lines)

    def _call(self, **inputs: Any) -> Any:
        with torch.autocast(self.job.device.type, torch.bfloat16, enabled=self.settings.dtype == "mixed"):
            return self.model(**inputs, use_cache=False)

    def _plain_loss(self, **inputs: Any) -> Any:
        return self._call(**inputs, **self._no_balance).loss

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        """The loss is then the batch's own mean, also from a model that ignores `num_items_in_batch`."""
        tensors = {"input_ids": batch.input_ids, "labels": batch.labels}
        if self.plan.packs:
            tensors["position_ids"] = batch.position_ids
        inputs = {name: tensor.to(self.job.device, non_blocking=True) for name, tensor in tensors.items()}
        return inputs | {"num_items_in_batch": max(batch.targets, 1)}

    def _shares(self, first: int, count: int, stop: int) -> list[range]:
        """The positions of this rank's next `count` batches."""
        job, size = self.job, self.settings.batch_size
        starts = (first + (part * job.data_ranks + job.data_rank) * size for part in range(count))
        return [range(start, min(start + size, stop)) for start in starts]

    def _accumulate_gradients(self, batches: list[Batch]) -> dict[str, Tensor]:
        """Each batch weighs by its targets. Returns losses whose mean over the ranks is the step's."""
        job, totals = self.job, defaultdict[str, Any](int)
        targets = torch.tensor([batch.targets for batch in batches], dtype=torch.float32).to(job.device)
        weights = targets / job.mean(targets.sum())
        for part, batch in enumerate(batches):
            seed_generators(job.device, self.settings.seed, self.step, part * job.data_ranks + job.data_rank)
            output = self._call(**self._inputs(batch), **self._balance)
            losses = {"loss": output.loss, "balance_loss": output.get("aux_loss")}
            del output  # A stock model's logits would outlive their use.
            (losses["loss"] * weights[part]).backward()
            for name, loss in losses.items():
                if isinstance(loss, Tensor):
                    totals[name] += loss.detach() * weights[part]
        if job.size > 1 and not self.placed.is_sharded:
            gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
            means = job.mean(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, mean in zip(gradients, means.split([x.numel() for x in gradients]), strict=True):
                gradient.copy_(mean.view_as(gradient))
        return totals

    def reusing_casts(self) -> AbstractContextManager[None]:
        """Round all the steps, where a step has several batches and the casts cost little more memory."""
        settings, job = self.settings, self.job
        has_whole_weights = not self.placed.is_sharded or job.options.replicate == job.data_ranks
        repays = settings.grad_accum > 1 and (settings.precision != "bf16" or not settings.checkpointing)
        return warpsmith.reuse_weight_casts() if repays and has_whole_weights else nullcontext()

    def _update(self) -> Any:
        """Returns the gradients' norm, from before they were clipped."""
        if isinstance(self.optimizer, warpsmith.optim.AdamW):
            self.optimizer.step()
            return self.optimizer.grad_norm
        norm = clip_gradients(self.model.parameters(), self.settings.max_grad_norm or math.inf)
        self.optimizer.step()
        return norm

    def train_step(self, interrupts: list[int]) -> tuple[dict[str, float], bool]:
        """Returns its metrics, and whether any rank has been told to stop."""
        job, settings, plan, start = self.job, self.settings, self.plan, time.perf_counter()
        batches = [
            make_batch(plan.rows, (shuffled(at, len(plan.rows), settings.seed) for at in share), settings.seq_len)
            for share in self._shares(self.rows, settings.grad_accum, plan.total_rows)
        ]
        in_place = settings.grad_accum > 1 and not self.placed.is_sharded
        with warpsmith.accumulate_in_place() if in_place else nullcontext():
            scalars = self._accumulate_gradients(batches)

        self.is_intact = False
        self.step, self.rows = self.step + 1, min(self.rows + plan.step_rows, plan.total_rows)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate(self.step) * group.get("lr_factor", 1)
        scalars["grad_norm"] = self._update()
        self.optimizer.zero_grad()

        # The wish to stop travels with the losses, so that a step has one wait for the device.
        counts = sum(batch.tokens for batch in batches), len(interrupts)
        values = [*scalars.values(), *(torch.full((), count, device=job.device) for count in counts)]
        *means, tokens, wishes = job.mean(torch.stack([value.float() for value in values])).tolist()
        metrics = {"step": self.step, **dict(zip(scalars, means, strict=True))}
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            with job.together():
                raise UsageError(
                    f"step {self.step} has loss {metrics['loss']:g} and gradient norm {metrics['grad_norm']:g};"
                    " nothing from it was saved. Try a lower --lr"
                )
        self.is_intact = True
        return metrics | {
            "lr": settings.learning_rate(self.step),
            "tokens_per_s": round(tokens * job.data_ranks / (time.perf_counter() - start), 1),
            "peak_memory_gib": round(peak_memory_gib(job.device), 3),
        }, wishes > 0

    @torch.no_grad()
    def evaluate(self) -> float:
        """The mean loss of all held-out targets, without any balance loss."""
        job, settings, rows = self.job, self.settings, self.plan.held_out
        options = {"skip_logits": True} if "" in warpsmith.patch_report(self.model).replaced else {}
        totals = torch.zeros(2, dtype=torch.float64, device=job.device)
        self.model.eval()
        for share in self._shares(0, math.ceil(len(rows) / (settings.batch_size * job.data_ranks)), len(rows)):
            batch = make_batch(rows, share, settings.seq_len)
            totals[0] += self._plain_loss(**self._inputs(batch), **options).double() * batch.targets
            totals[1] += batch.targets
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, FSDPModule):  # The outermost stays gathered for a backward pass.
                module.reshard()
        loss, targets = job.mean(totals).tolist()
        return float(loss / targets)
