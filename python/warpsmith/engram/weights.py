"""The product of the gate's two norm weights, and its gradient."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.entries import bind
from warpsmith._core.native import native
from warpsmith._core.operator import Gradients, operator
from warpsmith._core.tensors import dense_like
from warpsmith.ops.main_grad import added_to_main_grad, main_grad_of

_reduce_op = bind("engram_grad_w_reduce", writes="grad_hidden grad_embed", accumulate=True)
_backward_op = bind(
    "engram_grad_w_reduce",
    name="engram_fused_weight_backward",
    grad_hidden=lambda weight_hidden: dense_like(weight_hidden),
    grad_embed=lambda weight_embed: dense_like(weight_embed),
    accumulate=False,
)


def grad_w_reduce(
    partials: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_hidden: Tensor | None,
    grad_embed: Tensor | None,
    *,
    backend: str | None = None,
) -> None:
    """Adds `dw * weight_embed` to `grad_hidden` and `dw * weight_hidden` to `grad_embed`, in place.

    `dw` is the fused weight's gradient: FP32 `partials` `[M, H]`, or the sum of any number of them, `[B, M, H]`.
    """
    with torch.no_grad():
        stacked = partials[None] if partials.dim() == 2 else partials
        _reduce_op(grad_hidden, grad_embed, stacked, weight_hidden, weight_embed, backend or "")


def _save(ctx: Any, _product: Tensor, weight_hidden: Tensor, weight_embed: Tensor, *options: Any) -> None:
    ctx.save_for_backward(weight_hidden, weight_embed)
    ctx.parameters = weight_hidden, weight_embed  # Checkpointing hands back saved tensors without their attributes.
    *ctx.main_grads, ctx.backend = options


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    weights = ctx.saved_tensors
    if any(main_grad is not None for main_grad in ctx.main_grads):
        _reduce_op(*ctx.main_grads, grad[None], *weights, ctx.backend)
    if all(main_grad is not None for main_grad in ctx.main_grads):
        return tuple(map(added_to_main_grad, ctx.parameters))
    fresh = zip(_backward_op(grad[None], *weights, ctx.backend), ctx.parameters, ctx.main_grads, strict=True)
    return tuple(own if main_grad is None else added_to_main_grad(weight) for own, weight, main_grad in fresh)


@operator("engram_fused_weight", backward=_backward, save=_save)
def _fuse_op(
    hidden: Tensor, embed: Tensor, main_grad_hidden: Tensor | None, main_grad_embed: Tensor | None, backend: str
) -> Iterator[Tensor]:
    yield (product := dense_like(hidden, torch.float32))
    native.engram_fused_weight(product, hidden, embed, backend)


def fused_weight(weight_hidden: Tensor, weight_embed: Tensor, *, backend: str | None = None) -> Tensor:
    """The FP32 product of the `[M, H]` weights of the hidden state's norm and the key's.

    A weight with a `main_grad` has its gradient added there, by Megatron's convention.
    """
    main_grads = (
        main_grad_of("engram_weights", "weight_hidden", weight_hidden),
        main_grad_of("engram_weights", "weight_embed", weight_embed),
    )
    return _fuse_op(weight_hidden, weight_embed, *main_grads, backend or "")
