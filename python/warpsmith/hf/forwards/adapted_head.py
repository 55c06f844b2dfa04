"""An `lm_head` with PEFT's adapters on it, within the fused loss."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warpsmith.hf import stored
from warpsmith.hf.deferred import DeferredLogits, finished
from warpsmith.hf.projections import lone_projection
from warpsmith.layers import head_adapted
from warpsmith.layers.head_logits import lazy_logits
from warpsmith.layers.node import Inputs
from warpsmith.layers.recipe import Recipe


def obstacle(head: Any) -> str | None:
    if found := stored.obstacle_to(lone_projection, head, "lm_head", None):
        return found
    if torch.compiler.is_compiling():
        return "lm_head has adapters, in a compiled graph"
    return "lm_head has adapters, and is trained itself" if head.weight.requires_grad else None


def _logits(step: Any, dtype: torch.dtype, scale: float, cap: float | None, *tensors: Any) -> Tensor:
    """After the two that `lazy_logits` watches, the tensors are those of the step's slots, with the first last."""
    return finished(head_adapted.logits(step, dtype, tensors[-1], *tensors[2:-1]), scale, cap)


@dataclass(eq=False)
class AdaptedLogits(DeferredLogits):
    def for_output(self) -> Any:
        step, weight = lone_projection(inputs := Inputs(self.hidden), self.head, "lm_head", None), self.head.weight
        copies = [
            x.clone() if x.requires_grad else x for x in inputs.tensors[1:]
        ]  # They outlast an optimizer's step.
        formula = functools.partial(_logits, step, inputs.dtype, self.scale, self.cap)
        shape = *self.hidden.shape[:-1], self.head.out_features
        return lazy_logits(formula, (weight, None, *copies, self.hidden), shape, inputs.dtype)

    def summed_loss(self, hidden: Tensor, target: Tensor, recipe: Recipe | None, ignore_index: int) -> Any:
        """Of these rows of its hidden states."""
        describe = functools.partial(lone_projection, module=self.head, name="lm_head", recipe=recipe)
        operands = self.head.out_features, hidden, target, self.scale * (self.cap or 1.0)
        return head_adapted.summed_cross_entropy(describe, *operands, softcap=self.cap, ignore_index=ignore_index)
