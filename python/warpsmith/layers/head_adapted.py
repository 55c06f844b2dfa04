"""The cross-entropy of a head that has adapters, which is a `Projection` on a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from warpsmith.layers.head import default_chunk_tokens
from warpsmith.layers.node import Inputs, run
from warpsmith.layers.projection import Projection
from warpsmith.ops.cross_entropy import cross_entropy

_MANY_TOKENS = 1 << 30


def logits(step: Projection, dtype: torch.dtype, hidden: Tensor, *others: Tensor) -> Tensor:
    """Runs a step that was described before, on the tensors of its slots."""
    inputs = Inputs(hidden)
    inputs.tensors, inputs.dtype = [hidden, *others], dtype
    return run(step, inputs)[0]


def _summed(step: Projection, inputs: Inputs, target: Tensor, scale: float, options: dict[str, Any]) -> Any:
    made = logits(step, inputs.dtype, *inputs.tensors)
    with torch.autocast(made.device.type):  # So the loss is FP32, with no copy of the logits.
        return cross_entropy(made if scale == 1 else made * scale, target, reduction="sum", **options)


def summed_cross_entropy(
    describe: Callable[[Inputs], Projection],
    classes: int,
    hidden: Tensor,
    target: Tensor,
    scale: float,
    **options: Any,
) -> Any:
    """Of `scale` times the logits. The last chunk's are kept, and the backward pass makes the others again."""
    size = default_chunk_tokens(_MANY_TOKENS, classes * hidden.element_size(), hidden.is_cuda)
    *others, last = [
        (describe(inputs := Inputs(rows)), inputs, own, scale, options)
        for rows, own in zip(hidden.split(size), target.split(size), strict=True)
    ]
    return sum([checkpoint(_summed, *chunk, use_reentrant=False) for chunk in others]) + _summed(*last)
