"""Times a whole training step: forward, backward and fused AdamW."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import warpsmith
from warpsmith.bench.timing import Contender, peak_bytes, race, wall_clock
from warpsmith.presets import PRESETS
from warpsmith.usage import UsageError

_STEPS = 3  # In one timed run, after an untimed step that refills the allocator's cache.
_TOLERANCE = 0.05  # On the norm of the gradients' difference from the stock model's.

Forward = Callable[..., Any]


def _twin(model: Any) -> Any:
    """New modules on the same parameters, so that one set of weights and optimizer states serves all."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _liger(model: Any) -> Forward:
    # Liger also rebinds names in the family's module. They hold only while its model runs.
    namespace = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(namespace):
        before = dict(namespace)
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=model)
        rebound = {name: value for name, value in namespace.items() if before.get(name) is not value}

    def forward(**batch: Any) -> Any:
        stock = {name: namespace[name] for name in rebound}
        namespace.update(rebound)
        try:
            return model(**batch)
        finally:
            namespace.update(stock)

    return forward


_VARIANTS: dict[str, Callable[[Any], Forward]] = {
    "warpsmith": warpsmith.patch,
    "eager": lambda model: model,
    "compile": torch.compile,
    "liger": _liger,
}


class Training:
    def __init__(self, preset: str, dtype: torch.dtype, device: torch.device) -> None:
        shape = PRESETS[preset]
        self.device, self.model = device, shape.build(device, dtype).train()
        self.ids = torch.randint(self.model.config.vocab_size, (shape.batch_size, shape.seq_len), device=device)
        # A small rate, so that the weights stay typical of training and do not learn the one batch.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)

    def backward(self, forward: Forward) -> None:
        forward(input_ids=self.ids, labels=self.ids, use_cache=False).loss.backward()

    def take_gradients(self) -> Tensor:
        gradients = torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])
        self.optimizer.zero_grad()
        return gradients

    def steps(self, forward: Forward, count: int) -> None:
        for _ in range(count):
            self.backward(forward)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def warm(self, forward: Forward) -> None:
        torch.cuda.empty_cache()
        self.steps(forward, 1)


def _check(training: Training, forwards: dict[str, Forward]) -> dict[str, dict[str, Any]]:
    """Times each one's first forward and backward pass, and compares its gradients with the stock model's."""
    facts, gradients = {}, {}
    for name, forward in forwards.items():
        facts[name] = {
            "first_pass_s": wall_clock(training.device)(functools.partial(training.backward, forward)) / 1e3
        }
        gradients[name] = training.take_gradients()
    training.backward(training.model)
    stock = training.take_gradients()
    for name in forwards:
        error = float((gradients.pop(name) - stock).norm(dtype=torch.float32) / stock.norm(dtype=torch.float32))
        facts[name] |= {"gradient_error": error, "correct": error < _TOLERANCE}
    if not facts["warpsmith"]["correct"]:
        raise UsageError(
            f"the patched model's gradients are {facts['warpsmith']['gradient_error']:.1%} off the stock ones"
        )
    return facts


def time_step(
    preset: str, dtype: torch.dtype, device: torch.device, peers: Sequence[str], repeats: int
) -> list[dict[str, Any]]:
    training = Training(preset, dtype, device)
    forwards = {name: _VARIANTS[name](_twin(training.model)) for name in ("warpsmith", *peers)}
    facts = _check(training, forwards)
    ops = ("rms_norm", "add_rms_norm", "swiglu", "rope", "cross_entropy")
    facts["warpsmith"]["backend"] = "+".join(sorted({str(warpsmith.last_backend(op)) for op in ops}))

    contenders = []
    for name, forward in forwards.items():
        training.warm(forward)
        if (peak := peak_bytes(device, functools.partial(training.steps, forward, 1))) is not None:
            facts[name]["peak_gib"] = peak / 2**30
        run = functools.partial(training.steps, forward, _STEPS)
        contenders.append(Contender(name, run, functools.partial(training.warm, forward), facts[name]))
    records = race(contenders, lambda run: wall_clock(device)(run) / _STEPS, repeats)
    return [{"op": preset, "shape": list(training.ids.shape)} | record for record in records]
