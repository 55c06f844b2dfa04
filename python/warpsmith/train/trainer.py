"""The training loop."""

import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

import warpsmith
from warpsmith import backends
from warpsmith.nn import Engram, HyperConnection
from warpsmith.train.batches import Batches, tokenize
from warpsmith.train.checkpoint import Checkpoint, save_checkpoint
from warpsmith.train.documents import builtin_documents, read_documents
from warpsmith.train.metrics import METRICS_FILE, peak_memory_gib, progress
from warpsmith.train.models import load_model, load_tokenizer, set_balance_loss
from warpsmith.train.settings import Settings
from warpsmith.usage import UsageError

_TABLE_LR_FACTOR = 5


@contextmanager
def _deferred_interrupts() -> Iterator[list[int]]:
    """Collects the first Ctrl-C or SIGTERM, so that the loop can stop between steps. A second acts at once."""
    received: list[int] = []

    def handle(number: int, _frame: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _determinism() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _read_data(settings: Settings) -> list[str]:
    if not settings.data:
        return builtin_documents()
    options = (settings.data_format, settings.text_field)
    return [document for path in settings.data for document in read_documents(Path(path), *options)]


def new_optimizer(model: torch.nn.Module, settings: Settings, **options: Any) -> torch.optim.AdamW:
    tables = [module.table for module in model.modules() if isinstance(module, Engram)]
    parameters = [p for p in model.parameters() if p.requires_grad and not any(p is table for table in tables)]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if tables:
        # Few steps reach any one row. Decay would act on it in all the others.
        groups.append({"params": tables, "weight_decay": 0.0, "lr_factor": _TABLE_LR_FACTOR})
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True, **options)


class Trainer:
    """Constructing one loads and checks everything, and writes nothing."""

    def __init__(self, settings: Settings, device: torch.device, resumed: Checkpoint | None) -> None:
        self.settings, self.device = settings, device
        self.step = resumed.step if resumed else 0
        if settings.stock and settings.precision != "bf16":
            raise UsageError(f"--stock runs no {settings.precision} matmuls; leave out one of it and --precision")
        documents = _read_data(settings)

        torch.manual_seed(settings.seed)
        source = str(resumed.folder.resolve()) if resumed else settings.model
        self.model = load_model(
            source, device, torch.bfloat16 if settings.dtype == "bf16" else torch.float32
        ).train()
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
            self.model.gradient_checkpointing_enable()
        self.optimizer = new_optimizer(self.model, settings, lr=settings.lr)
        if resumed:
            resumed.restore(self.optimizer, device)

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
        return (
            f"Model: {settings.model}, {self.model.num_parameters():,} parameters, {settings.dtype}, {kernels}\n"
            f"Device: {self.device} ({backends.describe_device(self.device)})\n"
            f"Data: {data}, {self.token_count:,} tokens;"
            f" {settings.grad_accum} x {settings.batch_size} x {settings.seq_len} tokens a step"
        )

    def _accumulate_gradients(self) -> dict[str, list[torch.Tensor]]:
        """Returns each batch's losses."""
        settings = self.settings
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        for part in range(settings.grad_accum):
            ids = self.batches[self.step * settings.grad_accum + part].to(self.device)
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
        with warpsmith.reuse_weight_casts() if settings.grad_accum > 1 else nullcontext():
            parts = self._accumulate_gradients()

        parameters = list(self.model.parameters())
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if settings.max_grad_norm > 0:
            torch.nn.utils.clip_grads_with_norm_(parameters, settings.max_grad_norm, norm)
        self.step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate(self.step) * group.get("lr_factor", 1)
        self.optimizer.step()
        self.optimizer.zero_grad()

        means = {name: torch.stack(values).mean().item() for name, values in parts.items()}
        metrics = {"step": self.step, **means, "grad_norm": norm.item()}
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            raise UsageError(
                f"step {self.step} has loss {metrics['loss']:g} and gradient norm {metrics['grad_norm']:g};"
                " nothing from it was saved. Try a lower --lr"
            )
        tokens = settings.grad_accum * settings.batch_size * settings.seq_len
        return metrics | {
            "lr": settings.learning_rate(self.step),
            "tokens_per_s": round(tokens / (time.perf_counter() - start), 1),
            "peak_memory_gib": round(peak_memory_gib(self.device), 3),
        }

    def train(self, run: Path) -> None:
        """Raises KeyboardInterrupt if it was told to stop, after saving."""
        settings, losses, saved = self.settings, [], None
        with (
            _determinism() if settings.deterministic else nullcontext(),
            _deferred_interrupts() as interrupts,
            progress(run, self.step, settings.steps) as record,
        ):
            stopping = False
            while not stopping:
                metrics = self._train_step()
                record(metrics)
                losses.append(metrics["loss"])
                stopping = self.step == settings.steps or bool(interrupts)
                if settings.save_every and (stopping or self.step % settings.save_every == 0):
                    state = (self.batches.fingerprint, self.model, self.tokenizer, self.optimizer)
                    saved = save_checkpoint(run, self.step, settings, *state)
        print(f"Loss went from {losses[0]:.3f} to {losses[-1]:.3f}. Metrics: {run / METRICS_FILE}")
        if saved:
            print(f"Checkpoint: {saved}")
        if self.step < settings.steps:
            print(
                f"Stopped at step {self.step}." + (f" Go on with: warpsmith train --resume {run}" if saved else "")
            )
            raise KeyboardInterrupt
