"""The ops that the benchmark times: their inputs, their least traffic, and the peers' spellings of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import warpsmith
from warpsmith import reference

Shape = tuple[int, ...]
Random = Callable[..., Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    small_shape: Shape
    #: inputs(random, *shape) gives the positional arguments; `random(*sizes)` makes one tensor.
    inputs: Callable[..., tuple[Tensor, ...]]
    #: How many of those, from the first, get gradients.
    differentiated: int
    #: The least traffic of forward plus backward, in tensors of `shape`. None where matmuls set the speed.
    passes: int | None
    #: liger(liger_kernel.transformers.functional, *inputs).
    liger: Callable[..., Any]
    #: The op whose backend is reported, if it is not `name`.
    dispatched_as: str | None = None

    @property
    def ours(self) -> Callable[..., Any]:
        return getattr(warpsmith, self.name)  # type: ignore[no-any-return]

    @property
    def eager(self) -> Callable[..., Any]:
        return getattr(reference, self.name)  # type: ignore[no-any-return]

    def traffic_bytes(self, shape: Shape, dtype: torch.dtype) -> int | None:
        return self.passes and self.passes * math.prod(shape) * dtype.itemsize


def _targets(like: Tensor, classes: int) -> Tensor:
    return torch.randint(classes, like.shape[:1], device=like.device)


def _rope_inputs(random: Random, batch: int, tokens: int, heads: int, width: int) -> tuple[Tensor, ...]:
    k_heads = heads // 5  # Four query heads to each key head.
    q, k = (random(batch, tokens, count, width).transpose(1, 2) for count in (heads - k_heads, k_heads))
    angles = 3 * random(1, tokens, width // 2).repeat(1, 1, 2)
    return q, k, angles.cos(), angles.sin()


def _loss_inputs(random: Random, rows: int, classes: int) -> tuple[Tensor, ...]:
    logits = random(rows, classes)
    return logits, _targets(logits, classes)


def _linear_loss_inputs(random: Random, rows: int, width: int, classes: int) -> tuple[Tensor, ...]:
    hidden = random(rows, width)
    return hidden, random(classes, width) / math.sqrt(width), _targets(hidden, classes)


_ROWS, _SMALL_ROWS = (16384, 8192), (256, 512)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "rms_norm",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width), 1 + random(width) / 8),
            differentiated=2,
            passes=5,
            liger=lambda liger, x, weight: liger.liger_rms_norm(x, weight, 1e-6),
        ),
        Workload(
            "add_rms_norm",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width), random(rows, width), 1 + random(width) / 8),
            differentiated=3,
            passes=8,
            liger=lambda liger, x, residual, weight: liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6),
        ),
        Workload(
            "swiglu",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width), random(rows, width)),
            differentiated=2,
            passes=8,
            liger=lambda liger, gate, up: liger.liger_swiglu(gate, up),
        ),
        Workload(
            "rope",
            (4, 4096, 40, 128),
            (2, 64, 10, 64),
            _rope_inputs,
            differentiated=2,
            passes=4,
            liger=lambda liger, *inputs: liger.liger_rope(*inputs),
        ),
        Workload(
            "cross_entropy",
            (4096, 128256),
            (64, 4099),
            _loss_inputs,
            differentiated=1,
            passes=3,
            liger=lambda liger, logits, target: liger.liger_cross_entropy(logits, target),
        ),
        Workload(
            "linear_cross_entropy",
            (8192, 4096, 128256),
            (256, 64, 1031),
            _linear_loss_inputs,
            differentiated=2,
            passes=None,
            liger=lambda liger, *inputs: liger.liger_fused_linear_cross_entropy(*inputs),
            dispatched_as="cross_entropy",
        ),
    )
}
