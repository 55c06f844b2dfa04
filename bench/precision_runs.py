"""Training runs for precision_curves.py, several at a time on one GPU."""

import contextlib
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import warpsmith as ws
from warpsmith.presets import END_OF_TEXT, PRESETS, Preset
from warpsmith.train.models import set_balance_loss
from warpsmith.train.optimizer import new_optimizer
from warpsmith.train.settings import Settings

_SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "num_key_value_heads": 4}
_PRESETS = {
    "dense": Preset("llama", PRESETS["tiny"].config | _SHAPE | {"intermediate_size": 768}, 16, 256, 2e-3),
    "moe": Preset(
        "qwen3_moe", PRESETS["tiny-moe"].config | _SHAPE | {"moe_intermediate_size": 384}, 16, 256, 2e-3, 0.01
    ),
}
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_PIECE = 1 << 14  # Tokens. Every twentieth piece of the text is held out.
_HELD_OUT_BATCHES = 8
_EAGER_STEPS = 2  # They make the optimizer's state and load the kernels, which a graph cannot.

# transformers builds a mask for its own "sdpa" while a graph is captured, and none for another name.
AttentionInterface.register("causal", sdpa_attention_forward)


class Task(NamedTuple):
    build: Callable[[torch.device], Any]
    #: A document's tokens, and the one that ends it.
    encode: Callable[[str], Sequence[int]]
    batch_size: int
    seq_len: int
    lr: float
    steps: int
    balance_loss: float | None = None


def pretraining() -> dict[str, Task]:
    """Small models from random weights, on bytes."""
    return {
        name: Task(
            lambda device, preset=preset: preset.build(device, torch.float32),  # type: ignore[misc]
            lambda text: [*text.encode(), END_OF_TEXT],
            *(preset.batch_size, preset.seq_len, preset.lr, 1000, preset.balance_loss),
        )
        for name, preset in _PRESETS.items()
    }


def finetuning(name: str) -> dict[str, Task]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    task = Task(
        lambda device: AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device),
        lambda text: [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id],
        batch_size=4,
        seq_len=512,
        lr=1e-4,
        steps=500,
    )
    return {Path(name).name: task}


def library_sources() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = (
        path for path in sorted(root.rglob("*.py")) if not _SKIPPED_FOLDERS & set(path.relative_to(root).parts)
    )
    return [path for path in paths if path.read_bytes().strip()]


def read_text(paths: Sequence[Path], task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and those held out."""
    tokens = np.concatenate(
        [np.array(task.encode(path.read_text(encoding="utf-8-sig")), np.int32) for path in paths]
    )
    is_held = np.arange(len(tokens)) // _PIECE % 20 == 0
    return tokens[~is_held], tokens[is_held]


def draw_batches(tokens: np.ndarray, shape: Task, count: int, seed: int, device: torch.device) -> Tensor:
    """Full rows of one stream, so that a step has one shape and can be a graph. Each pass is shuffled anew."""
    rows, needed = (
        tokens[: len(tokens) // shape.seq_len * shape.seq_len].reshape(-1, shape.seq_len),
        count * shape.batch_size,
    )
    passes = range(-(-needed // len(rows)))
    order = np.concatenate([np.random.default_rng([seed, epoch]).permutation(len(rows)) for epoch in passes])
    return torch.from_numpy(rows[order[:needed]]).long().view(count, shape.batch_size, -1).to(device)


class Run:
    """Has `warpsmith train --dtype mixed`'s step, with the batches and the schedule on the device.

    A precision that ends in "+head" holds for the head too.
    """

    def __init__(self, shape: Task, precision: str, seed: int, batches: Tensor) -> None:
        device, steps = batches.device, len(batches)
        settings = Settings(lr=shape.lr, steps=steps, warmup_steps=steps // 20)
        torch.manual_seed(seed)
        name, _, head = precision.partition("+")
        self.model = ws.patch(shape.build(device).train(), name, quantize_head=bool(head))
        self.model.config._attn_implementation = "causal"
        self.options = {"use_cache": False, **set_balance_loss(self.model, shape.balance_loss)}
        self.batches, self.losses = batches, torch.zeros(steps, device=device)
        self.rates = torch.tensor([settings.learning_rate(step + 1) for step in range(steps)], device=device)
        self.index, self.rate = torch.zeros(1, dtype=torch.long, device=device), self.rates[0].clone()
        self.optimizer = new_optimizer(self.model, settings, lr=self.rate, capturable=batches.is_cuda)
        self.done = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.stream = torch.cuda.Stream() if batches.is_cuda else None

    def _losses(self, ids: Tensor) -> tuple[Tensor, Any]:
        """With the balance loss and without."""
        with torch.autocast(ids.device.type, torch.bfloat16, cache_enabled=False):
            output = self.model(input_ids=ids, labels=ids, **self.options)
        balance = output.get("aux_loss")
        return output.loss, output.loss - (0 if balance is None else self.model.router_aux_loss_coef * balance)

    def _step(self) -> None:
        loss, plain = self._losses(self.batches[self.index][0])
        loss.backward()
        self.rate.copy_(self.rates[self.index][0])
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.index_copy_(0, self.index, plain.detach().float().view(1))
        self.index += 1

    def advance(self) -> None:
        """On a GPU, a step is a replay of one graph on the run's own stream."""
        if self.stream is not None and self.done == _EAGER_STEPS:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self._step()
        with contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            if self.graph is None:
                self._step()
            else:
                self.graph.replay()
        self.done += 1

    @torch.no_grad()
    def held_out_loss(self, batches: Tensor) -> float:
        parts = batches.flatten(0, 1).chunk(_HELD_OUT_BATCHES)
        return float(sum(self._losses(ids)[1].float() * len(ids) for ids in parts)) / sum(map(len, parts))


def train_together(runs: Sequence[Run]) -> None:
    """A small model's kernels leave most of a GPU idle, so the runs' streams overlap."""
    synchronize = torch.cuda.synchronize if runs[0].batches.is_cuda else lambda: None
    synchronize()
    for _ in range(len(runs[0].batches)):
        for run in runs:
            run.advance()
    synchronize()
