"""Moving rows from token order to expert order, and summing them back."""

from typing import Any

import torch
from torch import Tensor

from warpsmith._core.checks import require_at_least, require_dtype, require_movable, require_rank, require_shape
from warpsmith._core.entries import bind
from warpsmith._core.limits import MAX_COUNT, require_within
from warpsmith._core.operator import Gradients, Operator
from warpsmith._core.tensors import as_bits


def _new_expanded(x: Tensor, pos_to_expert: Tensor, column_major: bool) -> Tensor:
    require_rank("expand", "x", x, 2)
    require_movable("expand", "x", x)
    shape = (pos_to_expert.numel(), x.shape[1])
    require_within("expand", "the length of pos_to_expert", shape[0], MAX_COUNT)
    return x.new_empty_strided(shape, (1, (shape[0] + 3) // 4 * 4)) if column_major else x.new_empty(shape)


def _expand_backward(grad_y: Tensor, token_topk_to_pos: Tensor, backend: str) -> Tensor:
    return reduce(grad_y, token_topk_to_pos, backend=backend)


expand_op: Operator[Tensor] = bind(
    "expand", {"x": as_bits, "y": as_bits}, y=_new_expanded, backward=_expand_backward
)


def expand(x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor, *, backend: str | None = None) -> Tensor:
    """Copies each row of `x` `[T, H]` to its positions in a `[P, H]` tensor, whose rows with no expert are zero."""
    return expand_op(x, token_topk_to_pos, pos_to_expert, False, backend or "")


def expand_with_scales(
    x: Tensor,
    scales: Tensor,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    *,
    block_size: int,
    column_major: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Expands quantized rows together with their scale factors, one for each `block_size` columns.

    `scales` is float32, or int32 with four UE8M0 exponents to a word. With `column_major` the expanded scales have
    strides `(1, P rounded up to 4)`.
    """
    op = "expand_with_scales"
    require_rank(op, "x", x, 2)
    require_at_least(op, "block_size", block_size, 1)
    require_dtype(op, "scales", scales, torch.float32, torch.int32)
    covered = block_size * (4 if scales.dtype == torch.int32 else 1)
    require_shape(op, "scales", scales.shape, (x.shape[0], (x.shape[1] + covered - 1) // covered))
    return (
        expand(x, token_topk_to_pos, pos_to_expert, backend=backend),
        expand_op(scales, token_topk_to_pos, pos_to_expert, column_major, backend or ""),
    )


def _new_reduced(x: Tensor, token_topk_to_pos: Tensor, dtype: torch.dtype) -> Tensor:
    require_rank("reduce", "x", x, 2)
    require_rank("reduce", "token_topk_to_pos", token_topk_to_pos, 2)
    if dtype not in (x.dtype, torch.float8_e4m3fn):
        raise TypeError(f"reduce: out_dtype is {dtype}, expected {x.dtype} or torch.float8_e4m3fn")
    require_within("reduce", "the number of rows of x", x.shape[0], MAX_COUNT)
    return x.new_empty((token_topk_to_pos.shape[0], x.shape[1]), dtype=dtype)


def _save_reduce(ctx: Any, y: Tensor, x: Tensor, *rest: Any) -> None:
    *others, dtype, ctx.backend = rest
    if dtype != x.dtype:
        ctx.mark_non_differentiable(y)
    ctx.x_shape = x.shape
    ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, *others)


def _reduce_backward(ctx: Any, grad_y: Tensor) -> Gradients:
    (x, *others), (needs_x, _, needs_weights, *_) = ctx.saved_tensors, ctx.needs_input_grad
    if x is None:  # Only its shape is needed.
        x = grad_y.new_empty(ctx.x_shape[1]).expand(ctx.x_shape)
    grad_x, grad_weights = _reduce_gradients(grad_y, x, *others, needs_x, needs_weights, ctx.backend)
    return grad_x, None, grad_weights


_reduce_gradients = bind(
    "reduce_backward", gradients="x weights", scratch="uses", uses=lambda x: x.new_empty(len(x), dtype=torch.int32)
)
_reduce: Operator[Tensor] = bind("reduce_forward", y=_new_reduced, backward=_reduce_backward, save=_save_reduce)
_reduce_into = bind("reduce_forward", name="reduce_into", writes="y")


def reduce(
    x: Tensor,
    token_topk_to_pos: Tensor,
    weights: Tensor | None = None,
    *,
    row_scales: Tensor | None = None,
    scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`y[t] = scale * sum(weights[t, k] * row_scales[p] * x[p])` over the live `p = token_topk_to_pos[t, k]`.

    The sum is taken in FP32, in the order of `k`. `row_scales` `[P]` and `scale` `[1]` are float32 constants.
    `out_dtype` may be `torch.float8_e4m3fn`; that result, like one written to `out`, has no gradient.
    """
    inputs = x, token_topk_to_pos, weights, row_scales, scale
    if out is None:
        return _reduce(*inputs, out_dtype or x.dtype, backend or "")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"reduce: out has dtype {out.dtype}, expected out_dtype, which is {out_dtype}")
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (out, *inputs)):
        raise ValueError("reduce: out is given and a tensor requires grad, expected one or the other")
    _reduce_into(out, *inputs, backend or "")
    return out
