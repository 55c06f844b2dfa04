"""Grouped matrix products. The gradients of each of the two kinds are products of these two kinds."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.limits import require_extents
from warpsmith._core.operator import Gradients, operator
from warpsmith._core.tensors import autocast_operand
from warpsmith.ops.matmul import Groups, Parts, Product, by_rows, weight_gradient
from warpsmith.scaled.operands import Operand, describe_groups
from warpsmith.scaled.products import multiply


def _save(ctx: Any, _out: Tensor, a: Tensor, b: Tensor, _third: Any, groups: Groups, backend: str) -> None:
    """For either kind: each operand is kept only for the other's gradient."""
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, groups.bounds)
    ctx.layout, ctx.backend, ctx.b_is_column_major = groups[1:], backend, b.stride(-2) == 1 and b.stride(-1) != 1


def _product_backward(ctx: Any, grad: Tensor) -> Gradients:
    (a, b, bounds), grad = ctx.saved_tensors, by_rows(grad)
    rest = Groups(bounds, *ctx.layout), ctx.backend
    return (
        None if b is None else _product(grad, b.mT, None, *rest),
        None if a is None else _outer(a, grad, ctx.b_is_column_major, *rest),
        # Eight columns of ones make the 16 bytes that TMA needs.
        _outer(grad, grad.new_ones((grad.shape[0], 8)), False, *rest)[..., 0] if ctx.needs_input_grad[2] else None,
    )


@operator("grouped_mm", backward=_product_backward, save=_save)
def _product(a: Tensor, b: Tensor, bias: Tensor | None, groups: Groups, backend: str) -> Iterator[Tensor]:
    require_extents("grouped_mm", a.shape[0], b.shape[-1])
    yield Product(a, Parts((b,), False), groups, bias=bias, backend=backend).floats(a.dtype)


def _outer_backward(ctx: Any, grad: Tensor) -> Gradients:
    (a, b, bounds), grad = ctx.saved_tensors, grad if grad.mT.is_contiguous() else grad.contiguous()
    rest = None, Groups(bounds, *ctx.layout), ctx.backend
    return None if b is None else _product(b, grad.mT, *rest), None if a is None else _product(a, grad, *rest)


@operator("grouped_outer", backward=_outer_backward, save=_save)
def _outer(a: Tensor, b: Tensor, column_major: bool, groups: Groups, backend: str) -> Iterator[Tensor]:
    assert groups.bounds is not None
    _, rows, columns = shape = groups.bounds.numel(), a.shape[-1], b.shape[-1]
    require_extents("grouped_mm", *shape)
    out = a.new_empty_strided(shape, (rows * columns, *((1, rows) if column_major else (columns, 1))))
    yield weight_gradient(out, a, b, groups, backend)


def grouped_mm(
    a: Operand,
    b: Operand,
    ends: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    alignment: int = 1,
    counts: Tensor | None = None,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`[R, K] x [E, K, N] -> [R, N]`, plus `bias` `[E, N]`; or `[M, R] x [R, N] -> [E, M, N]`.

    Group `e` of the `R` rows ends at `ends[e]` (int32), and starts where the one before ends, rounded up to
    `alignment`. With `counts` instead, it is the first `counts[e]` of its `R / E` rows, and `a` may be
    `[E, R / E, K]`. Rows in no group come out as zeros and add nothing to a gradient.

    With a quantized `b` this is `ws.scaled.matmul`, which has no gradient. Only that takes `alpha` and `out_dtype`.
    """
    rest = describe_groups("grouped_mm", ends, counts, alignment), backend or ""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        options = {"alignment": alignment, "counts": counts, "bias": bias, "alpha": alpha, "backend": backend}
        return multiply("grouped_mm", a, b, ends, torch.bfloat16 if out_dtype is None else out_dtype, **options)
    if alpha is not None or out_dtype is not None:
        name = "out_dtype" if alpha is None else "alpha"
        raise ValueError(f"grouped_mm: {name} came with floats, expected it only with a quantized b")
    a, b, bias = autocast_operand(a), autocast_operand(b), autocast_operand(bias)
    if a.dim() == 2 and b.dim() == 3:
        return _product(a, b, bias, *rest)
    if a.dim() == 3 and b.dim() == 3 and counts is not None and a.shape[0] == b.shape[0]:
        return _product(a.flatten(0, 1), b, bias, *rest).view(*a.shape[:2], b.shape[2])
    if a.dim() != 2 or b.dim() != 2:
        raise ValueError(
            f"grouped_mm: a and b have shapes {list(a.shape)} and {list(b.shape)}, expected [R, K] and [E, K, N],"
            " or [M, R] and [R, N], or with counts [E, capacity, K] and [E, K, N]"
        )
    if bias is not None:
        raise ValueError("grouped_mm: a bias came with two matrices, expected one only with b of [E, K, N]")
    return _outer(a.T, b, False, *rest)
