"""The training loop."""

import math
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import warpsmith
from warpsmith.nn import Engram, HyperConnection
from warpsmith.train.batches import Batches, tokenize
from warpsmith.train.checkpoint import Checkpoint, save_checkpoint
from warpsmith.train.documents import builtin_documents, read_documents
from warpsmith.train.job import Job
from warpsmith.train.metrics import METRICS_FILE, ignore, peak_memory_gib, progress
from warpsmith.train.models import load_model, load_tokenizer, set_balance_loss
from warpsmith.train.optimizer import new_optimizer as new_optimizer
from warpsmith.train.process import deferred_interrupts, determinism, seed_generators
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError


def _read_data(settings: Settings) -> list[str]:
    if not settings.data:
        return builtin_documents()
    options = (settings.data_format, settings.text_field)
    return [document for path in settings.data for document in read_documents(Path(path), *options)]


class Trainer:
    """Constructing one loads and checks everything, and writes nothing."""

    def __init__(
        self, settings: Settings, device: torch.device, resumed: Checkpoint | None, job: Job | None = None
    ) -> None:
        self.job = job = job or Job(device)
        self.settings, self.device, self.resumed = settings, device, resumed
        self.step = resumed.step if resumed else 0
        self.interrupts: list[int] = []
        with job.together():
            if settings.stock and settings.precision != "bf16":
                raise UsageError(
                    f"--stock runs no {settings.precision} matmuls; leave out one of it and --precision"
                )
            documents = _read_data(settings)

        torch.manual_seed(settings.seed)
        source = str(resumed.folder.resolve()) if resumed else settings.model
        self.model = self._load_model(source).train()
        with job.together():
            self.call_options = {"use_cache": False, **set_balance_loss(self.model, settings.balance_loss)}
            self.tokenizer = load_tokenizer(source if resumed else settings.tokenizer or source)
            tokens = tokenize(documents, self.tokenizer)
            self.token_count = len(tokens)
            self.batches = Batches(tokens, settings.seq_len, settings.batch_size, settings.seed)
            self._check_fit(int(tokens.max()))
            if resumed and resumed.data_fingerprint != self.batches.fingerprint:
                raise UsageError(
                    f"the data is not what {resumed.folder} was trained on; give the same text with --data"
                )
            if not settings.stock:
                self._patch()
            if settings.checkpointing:
                # Later releases of transformers warn about the second name.
                enable = getattr(self.model, "activation_checkpointing_enable", None)
                (enable or self.model.gradient_checkpointing_enable)()
        job.require_same("the tokens of the data", self.batches.fingerprint)
        self.reuses_casts = self.adds_in_place = settings.grad_accum > 1
        self.optimizer = self._start()

    def _load_model(self, source: str) -> Any:
        if self.resumed and self.resumed.is_sharded:
            from warpsmith.train.shards import Shards

            return Shards(self.resumed.folder).whole_model(self.device)
        return load_model(source, self.device, self.settings.weight_dtype)

    def _start(self) -> torch.optim.Optimizer:
        """Returns the optimizer, with everything as it was at the checkpoint."""
        optimizer = new_optimizer(self.model, self.settings, lr=self.settings.lr)
        if self.resumed and self.resumed.is_sharded:
            from warpsmith.train.shards import Shards

            Shards(self.resumed.folder).restore_optimizer(self.model, optimizer)
            seed_generators(self.device, self.settings.seed, self.step, 0)
        elif self.resumed:
            self.resumed.restore(optimizer, self.device)
        return optimizer

    def _patch(self) -> None:
        settings = self.settings
        try:
            warpsmith.patch(
                self.model,
                settings.precision,
                bf16_layers=settings.bf16_layers,
                quantize_head=settings.quantize_head,
            )
        except ValueError as error:
            raise UsageError(str(error).replace("patch: bf16_layers", "--bf16-layers")) from None
        if settings.precision != "bf16" and not warpsmith.patch_report(self.model).replaced:
            name = type(self.model).__name__
            raise UsageError(f"--precision is {settings.precision}, but warpsmith cannot patch a {name}")

    def _check_fit(self, highest_token: int) -> None:
        vocabulary = self.model.get_input_embeddings().num_embeddings
        if highest_token >= vocabulary:
            raise UsageError(
                f"the tokenizer gave token {highest_token}, but the model has only {vocabulary} tokens"
            )
        longest = getattr(self.model.config, "max_position_embeddings", None)
        if longest is not None and self.settings.seq_len > longest:
            raise UsageError(f"--seq-len is {self.settings.seq_len}, expected at most the model's {longest}")

    def describe(self) -> str:
        settings, fused = self.settings, len(warpsmith.patch_report(self.model).replaced)
        kernels = f"{fused} modules on warpsmith's kernels" if fused else "stock kernels"
        if not fused and any(isinstance(module, Engram | HyperConnection) for module in self.model.modules()):
            kernels += " except in Engram and the hyper-connections, which have none"
        kernels += "" if settings.precision == "bf16" else f", matmuls in {settings.precision}"
        data = ", ".join(settings.data) or "Python's language reference"
        ranks = "" if self.job.data_ranks == 1 else f"{self.job.data_ranks} data ranks x "
        note = ""
        if self.resumed and (before := self.resumed.settings.batch_size) != settings.batch_size:
            note = f"\nBatches had {before} sequences until now, so any balance loss will differ a little."
        return (
            f"Model: {settings.model}, {self.model.num_parameters():,} parameters, {settings.dtype}, {kernels}\n"
            f"{self.job.describe()}\n"
            f"Data: {data}, {self.token_count:,} tokens;"
            f" {ranks}{settings.grad_accum} x {settings.batch_size} x {settings.seq_len} tokens a step{note}"
        )

    def _batch(self, part: int) -> torch.Tensor:
        return self.batches[self.step * self.settings.grad_accum + part]

    def _clip(self) -> torch.Tensor:
        """Returns the gradients' norm from before."""
        parameters = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if self.settings.max_grad_norm > 0:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.max_grad_norm, norm)
        return norm

    def _read(self, scalars: dict[str, torch.Tensor]) -> dict[str, float]:
        return {name: scalar.item() for name, scalar in scalars.items()}

    def _is_interrupted(self) -> bool:
        return bool(self.interrupts)

    def _save(self, run: Path) -> Path:
        state = (self.batches.fingerprint, self.model, self.tokenizer, self.optimizer)
        return save_checkpoint(run, self.step, self.settings, *state)

    def _accumulate_gradients(self) -> dict[str, list[torch.Tensor]]:
        """Returns each batch's losses."""
        settings = self.settings
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        for part in range(settings.grad_accum):
            ids = self._batch(part).to(self.device)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=settings.dtype == "mixed"):
                output = self.model(input_ids=ids, labels=ids, **self.call_options)
            losses = {"loss": output.loss, "balance_loss": output.get("aux_loss")}
            del output  # A stock model's logits would outlive their use.
            # Every sequence is full, so the mean of the parts' means is the step's mean.
            (losses["loss"] / settings.grad_accum).backward()
            for name, loss in losses.items():
                if isinstance(loss, torch.Tensor):
                    parts[name].append(loss.detach())
        return parts

    def _train_step(self) -> dict[str, float]:
        settings, start = self.settings, time.perf_counter()
        with (
            warpsmith.reuse_weight_casts() if self.reuses_casts else nullcontext(),
            warpsmith.accumulate_in_place() if self.adds_in_place else nullcontext(),
        ):
            parts = self._accumulate_gradients()

        norm = self._clip()
        self.step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate(self.step) * group.get("lr_factor", 1)
        self.optimizer.step()
        self.optimizer.zero_grad()

        means = {name: torch.stack(values).mean() for name, values in parts.items()}
        metrics = {"step": self.step, **self._read(means | {"grad_norm": norm})}
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            with self.job.together():
                raise UsageError(
                    f"step {self.step} has loss {metrics['loss']:g} and gradient norm {metrics['grad_norm']:g};"
                    " nothing from it was saved. Try a lower --lr"
                )
        tokens = self.job.data_ranks * settings.grad_accum * settings.batch_size * settings.seq_len
        return metrics | {
            "lr": settings.learning_rate(self.step),
            "tokens_per_s": round(tokens / (time.perf_counter() - start), 1),
            "peak_memory_gib": round(peak_memory_gib(self.device), 3),
        }

    def train(self, run: Path) -> Path | None:
        """Returns the last checkpoint. Raises KeyboardInterrupt if it was told to stop, after saving."""
        settings, job, losses, saved = self.settings, self.job, [], None
        with determinism() if settings.deterministic else nullcontext(), deferred_interrupts() as self.interrupts:
            with progress(run, self.step, settings.steps) if job.leads else nullcontext(ignore) as record:
                stopping = False
                while not stopping:
                    metrics = self._train_step()
                    record(metrics)
                    losses.append(metrics["loss"])
                    stopping = self.step == settings.steps or self._is_interrupted()
                    if settings.save_every and (stopping or self.step % settings.save_every == 0):
                        saved = self._save(run)
            with job.together():
                job.say(f"Loss went from {losses[0]:.3f} to {losses[-1]:.3f}. Metrics: {run / METRICS_FILE}")
                if saved:
                    job.say(f"Checkpoint: {saved}")
                if self.step < settings.steps:
                    advice = f" Go on with: {job.command(f'--resume {run}')}" if saved else ""
                    job.say(f"Stopped at step {self.step}.{advice}")
        if self.step < settings.steps:
            raise KeyboardInterrupt
        return saved
