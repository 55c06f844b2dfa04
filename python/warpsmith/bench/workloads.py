"""The ops that the benchmark times: their inputs, their least traffic, and the peers' spellings of them."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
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
    #: quack(the quack package, *inputs), if QuACK has the op in both directions.
    quack: Callable[..., Any] | None = None
    #: Keywords for ours and for the PyTorch expression.
    options: dict[str, Any] = field(default_factory=dict)
    #: Further keywords of ours that get a contender of their own, by its name.
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def ours(self) -> Callable[..., Any]:
        return functools.partial(getattr(warpsmith, self.name), **self.options)

    @property
    def eager(self) -> Callable[..., Any]:
        return functools.partial(getattr(reference, self.name), **self.options)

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


def _divergence_inputs(random: Random, rows: int, classes: int) -> tuple[Tensor, ...]:
    return random(rows, classes).log_softmax(-1), random(rows, classes).log_softmax(-1)


def _two_heads(random: Random, *shape: int) -> tuple[Tensor, ...]:
    return *_linear_loss_inputs(random, *shape)[:2], *_linear_loss_inputs(random, *shape)[:2]


class _QuackLayerNorm(torch.autograd.Function):
    """QuACK has the two passes alone, and wants FP32 weights."""

    @staticmethod
    def forward(ctx: Any, quack: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        ctx.norms, wide = importlib.import_module(f"{quack.__name__}.rmsnorm"), weight.float()
        y, *statistics = ctx.norms.layernorm_fwd(x, wide, bias.float(), 1e-5, return_rstd=True, return_mean=True)
        ctx.save_for_backward(x, weight, *statistics)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, *statistics = ctx.saved_tensors
        return None, *ctx.norms.layernorm_bwd(x, weight, grad, *statistics)


def _quack_linear_loss(quack: Any, *inputs: Tensor) -> Any:
    """Without its tuning, which takes minutes."""
    fused = importlib.import_module(f"{quack.__name__}.linear_cross_entropy")
    return fused.chunked_linear_cross_entropy(*inputs, tuned=False)


_ROWS, _SMALL_ROWS = (16384, 8192), (256, 512)
_DISTRIBUTIONS, _SMALL_DISTRIBUTIONS = (8192, 32000), (64, 1031)
_HEAD, _SMALL_HEAD = (8192, 4096, 128256), (256, 64, 1031)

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
            quack=lambda quack, x, weight: quack.rmsnorm(x, weight),
        ),
        Workload(
            "add_rms_norm",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width), random(rows, width), 1 + random(width) / 8),
            differentiated=3,
            passes=8,
            liger=lambda liger, x, residual, weight: liger.liger_fused_add_rms_norm(x, residual, weight, 1e-6),
            quack=lambda quack, x, residual, weight: quack.rmsnorm(x, weight, residual=residual, prenorm=True),
        ),
        Workload(
            "layer_norm",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width), 1 + random(width) / 8, random(width) / 8),
            differentiated=3,
            passes=5,
            liger=lambda liger, *inputs: liger.liger_layer_norm(*inputs, 1e-5),
            quack=_QuackLayerNorm.apply,
        ),
        Workload(
            "softmax",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width),),
            differentiated=1,
            passes=5,
            liger=lambda liger, x: liger.liger_softmax(x),
            quack=lambda quack, x: quack.softmax(x),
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
            "geglu",
            _ROWS,
            _SMALL_ROWS,
            lambda random, rows, width: (random(rows, width), random(rows, width)),
            differentiated=2,
            passes=8,
            liger=lambda liger, gate, up: liger.liger_geglu(gate, up),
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
            quack=lambda quack, logits, target: quack.cross_entropy(logits, target),
        ),
        Workload(
            "linear_cross_entropy",
            _HEAD,
            _SMALL_HEAD,
            _linear_loss_inputs,
            differentiated=2,
            passes=None,
            liger=lambda liger, *inputs: liger.liger_fused_linear_cross_entropy(*inputs),
            dispatched_as="cross_entropy",
            quack=_quack_linear_loss,
        ),
        Workload(
            "kl_div",
            _DISTRIBUTIONS,
            _SMALL_DISTRIBUTIONS,
            _divergence_inputs,
            differentiated=1,
            passes=4,
            liger=lambda liger, *inputs: liger.liger_kl_div(*inputs, reduction="batchmean", log_target=True),
            options={"reduction": "batchmean", "log_target": True},
        ),
        Workload(
            "jsd",
            _DISTRIBUTIONS,
            _SMALL_DISTRIBUTIONS,
            _divergence_inputs,
            differentiated=1,
            passes=5,
            liger=lambda liger, *inputs: liger.liger_jsd(*inputs),
        ),
        Workload(
            "linear_jsd",
            _HEAD,
            _SMALL_HEAD,
            _two_heads,
            differentiated=2,
            passes=None,
            liger=lambda liger, *inputs: liger.liger_fused_linear_jsd(*inputs),
            variants={"accumulator": {"low_memory": False}},
        ),
    )
}
