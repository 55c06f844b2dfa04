"""Lets transformers' Trainer go on while the GPU runs a patched model's backward pass.

Trainer asks whether each step's loss is finite, and on the GPU that question queues behind the backward pass. Only
then does it count FLOPs, clip, update and clear the gradients, which with adapters takes as long as a forward pass.
So the loss is sent to the host before the backward pass, and answers from there.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warpsmith.hf import binding, guards
from warpsmith.hf.registration import after_import
from warpsmith.layers.transfers import Arriving


class _SentLoss(Tensor):
    """Only Trainer's loop gets one, after any subclass's `training_step` has returned."""

    on_device: Tensor
    on_host: Arriving

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return func(torch.from_numpy(args[0].on_host.wait()))
        args, kwargs = tree_map_only(cls, lambda loss: loss.on_device, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, a function of this instance or module calls `wrapper` with the former one first."""
    attributes, method = vars(owner), getattr(owner, name)
    former = {name: attributes[name]} if name in attributes else {}
    attributes[name] = ours = functools.update_wrapper(functools.partial(wrapper, method), method)
    try:
        yield
    finally:
        if attributes.get(name) is ours:
            del attributes[name]
            attributes.update(former)


def _value_of(x: Any) -> Any:
    """Equal for tensors that are sure to hold the same one number. None for anything else."""
    is_plain = isinstance(x, Tensor) and not guards.tensor_obstacle(x) and not x.dim()
    return (x.data_ptr(), x.dtype, x._version) if is_plain else None


def _training_step(trainer: Any, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    sent = {}

    def send(backward: Callable[..., Any], /, loss: Any, **options: Any) -> Any:
        if value := _value_of(loss):
            sent[value] = Arriving(loss.detach().float()), loss.detach()  # So that no other gets its address.
        return backward(loss, **options)

    with _wrapped(trainer.accelerator, "backward", send):
        loss = training_step(*args, **kwargs)
    if (value := _value_of(loss)) not in sent:
        return loss
    answering = loss.as_subclass(_SentLoss)
    answering.on_device, answering.on_host = loss, sent[value][0]
    return answering


def _unwrapping_quickly() -> Any:
    """To unwrap a model, as DPO and KTO do twice a step, accelerate looks for compiled regions in every module.

    It uses the answer only for a model that holds its original.
    """
    utils, name = sys.modules.get("accelerate.utils.other"), "has_compiled_regions"
    if not hasattr(utils, name):
        return nullcontext()
    return _wrapped(utils, name, lambda stock, model: "_orig_mod" in vars(model) and stock(model))


def _connect(module: ModuleType) -> None:
    stock = module.Trainer.train

    @functools.wraps(stock)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(binding.installed, self.model.modules())):
            return stock(self, *args, **kwargs)
        with _wrapped(self, "training_step", functools.partial(_training_step, self)), _unwrapping_quickly():
            return stock(self, *args, **kwargs)

    module.Trainer.train = train


@functools.cache
def connect() -> None:
    """It imports nothing of transformers'."""
    after_import({"transformers.trainer": _connect})
