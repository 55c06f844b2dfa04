"""`rope` behind the signatures of transformers' rotations.

Each takes the stock function and then its arguments, and calls it for whatever `rope` would do differently.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.tensors import is_autocasting
from warpsmith.hf import guards
from warpsmith.ops.rope import rope

Stock = Callable[..., Any]


def fits(x: Tensor, cos: Tensor, sin: Tensor, keeps_dtype: bool = False) -> bool:
    """Whether `rope` may turn `x` `[..., T, d]`. Without `keeps_dtype`, the stock result has the wider dtype."""
    if cos.requires_grad or sin.requires_grad or guards.tensor_obstacle(x) or guards.tensor_obstacle(cos):
        return False
    is_aligned = cos.dim() <= 3 and cos.shape[-2] == x.shape[-2] and cos.device == x.device
    return is_aligned and (cos.dtype == x.dtype or keeps_dtype or is_autocasting(x))


def _spans_heads(q: Tensor, cos: Tensor, unsqueeze_dim: int) -> bool:
    return q.dim() == 4 and unsqueeze_dim == cos.dim() - 2


def halves(
    stock: Stock,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    *,
    keeps_dtype: bool = False,
    half_tables: bool = False,
) -> Any:
    """`[B, H, T, d]`, of which the tables' width turns, or twice that with `half_tables`."""
    if _spans_heads(q, cos, unsqueeze_dim) and fits(q, cos, sin, keeps_dtype) and fits(k, cos, sin, keeps_dtype):
        return rope(q, k, cos.tile(2), sin.tile(2)) if half_tables else rope(q, k, cos, sin)
    return stock(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def patches(stock: Stock, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """A vision tower's `[T, H, d]`."""
    heads = [x.transpose(0, 1)[None] for x in (q, k)]
    if q.dim() == 3 and cos.dim() == 2 and fits(heads[0], cos, sin, keeps_dtype=True):
        return tuple(x.squeeze(0).transpose(0, 1) for x in rope(heads[0], heads[1], cos, sin))
    return stock(q, k, cos, sin)


def one_tensor(stock: Stock, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    """`[B, T, H, d]`, with no k beside it."""
    if (x.dim(), cos.dim(), unsqueeze_dim) == (4, 3, 2) and fits(heads := x.transpose(1, 2), cos, sin):
        return rope(heads, heads.detach()[:, :0], cos, sin)[0].transpose(1, 2)
    return stock(x, cos, sin, unsqueeze_dim)


def _regrouped(x: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.unflatten(x, -1, shape).transpose(-1, -2).flatten(-2)


def _turn_pairs(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Turns neighbours, by tables as `rope` takes them. It pairs halves, so the elements move there and back."""
    width = cos.shape[-1]
    parts = [x.split((width, x.shape[-1] - width), -1) if width < x.shape[-1] else (x,) for x in (q, k)]
    turned = rope(_regrouped(parts[0][0], (-1, 2)), _regrouped(parts[1][0], (-1, 2)), cos, sin)
    joined = [(_regrouped(x, (2, -1)), *rest) for x, (_, *rest) in zip(turned, parts, strict=True)]
    return tuple(torch.cat(x, -1) if len(x) > 1 else x[0] for x in joined)


def pairs(
    stock: Stock, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, *, doubled: bool = False
) -> Any:
    """Neighbours turn, by the first half of the tables, or by `doubled` ones, which have each column twice."""
    if _spans_heads(q, cos, unsqueeze_dim) and fits(q, cos, sin):
        return _turn_pairs(q, k, *(_regrouped(table, (-1, 2)) if doubled else table for table in (cos, sin)))
    return stock(q, k, cos, sin, unsqueeze_dim)


def complex_pairs(stock: Stock, xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Any:
    """`[B, T, H, d]`, whose neighbours are complex numbers."""
    q, k, cos, sin = xq.transpose(1, 2), xk.transpose(1, 2), freqs_cis.real, freqs_cis.imag
    if fits(q, cos, sin, keeps_dtype=True):
        return tuple(x.transpose(1, 2) for x in _turn_pairs(q, k, cos.tile(2), sin.tile(2)))
    return stock(xq, xk, freqs_cis)
