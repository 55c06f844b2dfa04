"""Runs a function forward and backward on tensors that several contenders share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.bench.timing import Contender, as_tuple


class Operands:
    """Inputs, of which the first `differentiated` get gradients, and the outputs' upstream gradients."""

    def __init__(self, inputs: Sequence[Tensor], differentiated: int, upstream: Sequence[Tensor]) -> None:
        self.inputs, self.differentiated, self.upstream = inputs, differentiated, upstream
        self._originals = [x.clone() for x in (*inputs, *upstream)]

    def restore(self) -> None:
        """Undoes what a contender has overwritten."""
        for tensor, original in zip((*self.inputs, *self.upstream), self._originals, strict=True):
            tensor.copy_(original)

    def run(self, function: Callable[..., Any], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
        """The outputs, then the gradients."""
        inputs = [x.to(dtype) if dtype and x.is_floating_point() else x for x in self.inputs]
        sources = [
            x if x.requires_grad and x.is_leaf else x.detach().requires_grad_()
            for x in inputs[: self.differentiated]
        ]
        outputs = as_tuple(function(*sources, *inputs[self.differentiated :]))
        upstream = [g.to(y.dtype) if y.dim() else None for g, y in zip(self.upstream, outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, sources, upstream)
        return *(y.detach() for y in outputs), *gradients

    def contenders(self, functions: dict[str, Callable[..., Any]]) -> list[Contender]:
        return [
            Contender(name, functools.partial(self.run, function), self.restore)
            for name, function in functions.items()
        ]
