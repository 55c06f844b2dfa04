"""Times a whole training step: forward, backward and fused AdamW."""

import contextlib
import copy
import functools
import gc
import importlib
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import warpsmith
from warpsmith.bench.report import is_ours
from warpsmith.bench.timing import Contender, Setting, extra_bytes, graphs_memory, race, wall_clock
from warpsmith.layers.recipe import PRESETS as RECIPES
from warpsmith.layers.reuse import forget_casts
from warpsmith.presets import PRESETS
from warpsmith.usage import UsageError

_STEPS = 3  # In one timed run, unless rows are long. An untimed step comes first.
_ROOMY_SHARE = 0.7  # Of the card. Past it, the allocator's cache is emptied between contenders.
_TOLERANCE = 0.05  # On the norm of the gradients' difference from the stock model's.
_ROUNDING_TOLERANCE = 2  # Times the difference that rounding makes to the stock model itself.
_WIDEST_TOLERANCE = 0.75  # A gradient of zeros is off by 1.
_SHALLOW_LAYERS = 16
_QUANTIZED_TOLERANCE = 1.0  # A recipe rounds on purpose, so it only has to beat a gradient of zeros.
_CHECKED_TOKENS = 16384  # Of a row. The stock model's logits for more would not fit.
_WITH_HEAD = "warpsmith fp8, head too"
# These endings name the contenders that have our optimizer. Every other has PyTorch's.
_OUR_OPTIMIZER, _WITH_CASTS = ", our AdamW", ", our AdamW and its casts"
_ROTATION = "apply_rotary_pos_emb"

Forward = Callable[..., Any]
Variant = Callable[[Any], Forward]
Batch = dict[str, Tensor]


def _dropouts(model: Any) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(module for module in model.modules() if isinstance(module, torch.nn.Dropout))


def twin(model: Any) -> Any:
    """New modules on the same parameters, so that one set of weights and optimizer states serves all."""
    return copy.deepcopy(model, {id(shared): shared for shared in (*model.parameters(), *_dropouts(model))})


def with_liger(model: Any, **options: bool) -> Forward:
    # Liger also rebinds the rotation in the family's module. That holds only within its own model's attention.
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    namespace = vars(sys.modules[type(base).__module__])
    with mock.patch.dict(namespace):
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=base, **options)
        rotation = namespace[_ROTATION]
    if rotation is not (stock := namespace[_ROTATION]):
        for attention in [layer.self_attn for layer in base.get_decoder().layers if hasattr(layer, "self_attn")]:
            attention.register_forward_pre_hook(lambda *_: namespace.update({_ROTATION: rotation}))
            attention.register_forward_hook(lambda *_: namespace.update({_ROTATION: stock}), always_call=True)
    forward: Forward = model
    return forward


_VARIANTS: dict[str, Variant] = {
    "warpsmith": warpsmith.patch,
    "eager": lambda model: model,
    "compile": torch.compile,
    "liger": with_liger,
}


class Training:
    def __init__(self, model: Any, batches: Sequence[Batch], autocasts: bool = False) -> None:
        self.model, self.device, self._autocasts = model.train(), model.device, autocasts
        self.set_batches(batches)
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        first = self.batches[0]
        is_long = first["input_ids"].shape[1] > _CHECKED_TOKENS
        self.timed_steps = max(1 if is_long else _STEPS, len(self.batches))
        self._checked = {name: x[:, :_CHECKED_TOKENS] for name, x in first.items()} if is_long else first
        # A small rate, so that the weights stay typical of training and do not learn the batches.
        self.optimizer = torch.optim.AdamW(self._trained, lr=1e-6, fused=True)
        self.our_optimizer = warpsmith.optim.AdamW(self._trained, lr=1e-6)
        self.our_optimizer.state = self.optimizer.state
        self.is_sparse = hasattr(model.config, "num_experts_per_tok")

    def set_batches(self, batches: Sequence[Batch]) -> None:
        self.batches = [{name: x.to(self.device) for name, x in batch.items()} for batch in batches]

    @staticmethod
    def of_preset(name: str, dtype: torch.dtype, device: torch.device) -> "Training":
        preset = PRESETS[name]
        model = preset.build(device, dtype)
        ids = torch.randint(model.config.vocab_size, (preset.batch_size, preset.seq_len), device=device)
        return Training(model, [{"input_ids": ids, "labels": ids}])

    def backward(self, forward: Forward, batch: Batch | None = None) -> Tensor:
        with torch.autocast(self.device.type, self.model.dtype) if self._autocasts else contextlib.nullcontext():
            loss: Tensor = forward(**batch or self._checked, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def take_gradients(self) -> Tensor:
        gradients = torch.cat([parameter.grad.flatten() for parameter in self._trained])
        self.optimizer.zero_grad()
        return gradients

    def steps(self, forward: Forward, count: int, our_optimizer: bool = False) -> None:
        optimizer = self.our_optimizer if our_optimizer else self.optimizer
        for batch in itertools.islice(itertools.cycle(self.batches), count):
            self.backward(forward, batch)
            optimizer.step()
            optimizer.zero_grad()

    def lasting_bytes(self) -> int:
        """What is kept between steps: the weights and the optimizer's state."""
        states = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *states))


def _warm(steps: Callable[[int], None], training: Training) -> None:
    device = training.device
    is_full = device.type == "cuda" and (
        torch.cuda.memory_reserved(device) > _ROOMY_SHARE * torch.cuda.get_device_properties(device).total_memory
    )
    if is_full:
        torch.cuda.empty_cache()
    steps(len(training.batches) if is_full else 1)


def _error(gradients: Tensor, stock: Tensor) -> float:
    return float(gradients.sub_(stock).norm(dtype=torch.float32) / stock.norm(dtype=torch.float32))


def _tolerance(training: Training, model: Any, stock: Tensor) -> float:
    """Rounding sends some tokens to other experts and grows with depth, so such models get the room it takes."""
    if not training.is_sparse and model.config.num_hidden_layers <= _SHALLOW_LAYERS:
        return _TOLERANCE

    def jitter(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
        noise = torch.empty_like(embedded).uniform_(-1, 1)
        return embedded.addcmul(embedded.detach(), noise, value=torch.finfo(embedded.dtype).eps)

    with model.get_input_embeddings().register_forward_hook(jitter):
        training.backward(model)
    return min(max(_TOLERANCE, _ROUNDING_TOLERANCE * _error(training.take_gradients(), stock)), _WIDEST_TOLERANCE)


def _backends(training: Training, quantized: bool) -> str:
    middle = "scaled_mm" if quantized else "grouped_mm" if training.is_sparse else "swiglu"
    ops = ("rms_norm", "add_rms_norm", "attention", middle, "rope", "cross_entropy")
    return "+".join(sorted({warpsmith.explain_backend(op, training.device).backend for op in ops}))


def _check(training: Training, forwards: dict[str, Forward]) -> dict[str, dict[str, Any]]:
    """Times each one's first forward and backward pass, and compares its gradients with the stock model's."""
    facts: dict[str, dict[str, Any]] = {}
    stock, tolerance = None, _TOLERANCE
    for name, forward in forwards.items():
        start = time.perf_counter()
        loss = float(training.backward(forward))
        seconds = time.perf_counter() - start
        gradients = training.take_gradients()
        if stock is None:  # Only now, so that our first pass pays for the start-up of PyTorch's own libraries.
            model = twin(training.model)
            model.gradient_checkpointing_enable()  # Its activations may not fit otherwise.
            training.backward(model)
            stock = training.take_gradients()
            tolerance = _tolerance(training, model, stock)
        error = _error(gradients, stock)
        del gradients
        if name == "warpsmith" and not error < tolerance:
            raise UsageError(f"the patched model's gradients are {error:.1%} off the stock ones")
        quantized = any(precision in name for precision in RECIPES)
        limit = _QUANTIZED_TOLERANCE if quantized else tolerance
        facts[name] = {
            "first_pass_s": seconds,
            "loss": loss,
            "gradient_error": error,
            "gradient_tolerance": limit,
            "correct": error < limit,
        }
        if is_ours(name):
            facts[name]["backend"] = _backends(training, quantized)
    del stock  # A peer may keep a traceback, and with it this frame and its tensors.
    return facts


def make_room() -> None:
    """Frees what earlier models hold."""
    torch.compiler.reset()
    gc.collect()
    if torch.cuda.is_initialized():  # Or only the first model would be charged for them.
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def _contender(name: str, training: Training, forward: Forward, facts: dict[str, Any]) -> Contender:
    """The optimizer's casts last from the untimed step to the end of a run."""
    steps = functools.partial(training.steps, forward, our_optimizer=_OUR_OPTIMIZER in name)
    context = contextlib.ExitStack()

    def warm() -> None:
        if name.endswith(_WITH_CASTS):
            context.enter_context(warpsmith.reuse_weight_casts())
        _warm(steps, training)

    def run(count: int = training.timed_steps) -> None:
        with context:
            steps(count)

    warm()
    context.close()
    if training.device.type == "cuda":  # Not PyTorch's own peak, which has whatever a peer's kept traceback holds.
        forget_casts(training.model.parameters())  # Those of frozen weights count too.
        count = len(training.batches)
        if name.endswith(_WITH_CASTS):
            context.enter_context(warpsmith.reuse_weight_casts())
            count += 1
        extra = extra_bytes(training.device, functools.partial(run, count))
        facts["peak_gib"] = (training.lasting_bytes() + extra) / 2**30
        facts |= graphs_memory(training.device) if is_ours(name) else {}
    return Contender(name, run, warm, facts)


def time_step(preset: str, precisions: Sequence[str], setting: Setting) -> list[dict[str, Any]]:
    make_room()
    training = Training.of_preset(preset, setting.dtype, setting.device)
    peers = {name: _VARIANTS[name] for name in setting.peers}
    return time_training(preset, training, peers, precisions, setting, with_our_optimizer=True)


def time_training(
    label: str,
    training: Training,
    more: dict[str, Variant],
    precisions: Sequence[str],
    setting: Setting,
    with_our_optimizer: bool = False,
) -> list[dict[str, Any]]:
    """`more` has the peers, and further ways of ours to run the model."""
    device = setting.device
    count = training.timed_steps
    variants = {"warpsmith": _VARIANTS["warpsmith"]}
    variants |= {f"warpsmith {name}": functools.partial(warpsmith.patch, precision=name) for name in precisions}
    if "fp8" in precisions and with_our_optimizer:
        variants[_WITH_HEAD] = functools.partial(warpsmith.patch, precision="fp8", quantize_head=True)
    variants |= more
    forwards = {name: variant(twin(training.model)) for name, variant in variants.items()}
    dropouts = _dropouts(training.model).eval()  # Each contender would draw other masks.
    facts = _check(training, forwards)
    dropouts.train()
    for name, ending in (("warpsmith", _OUR_OPTIMIZER), (_WITH_HEAD, _OUR_OPTIMIZER), (_WITH_HEAD, _WITH_CASTS)):
        if with_our_optimizer and name in forwards:
            forwards[name + ending], facts[name + ending] = forwards[name], facts[name].copy()
    contenders = [_contender(name, training, forward, facts[name]) for name, forward in forwards.items()]
    records = race(contenders, lambda run: wall_clock(device)(run) / count, setting.repeats, is_warm=True)
    return [{"op": label, "shape": list(training.batches[0]["input_ids"].shape)} | record for record in records]
