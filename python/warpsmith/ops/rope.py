"""Rotary position embedding."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from warpsmith._core.entries import bind
from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.native import native
from warpsmith._core.operator import Gradients, Operator, operator
from warpsmith._core.records import Written
from warpsmith._core.tensors import DTENSOR_MARK


def tokens_first(name: str, x: Tensor) -> Tensor:
    if x.dim() != 4:
        raise ValueError(f"rope: {name} has shape {list(x.shape)}, expected [batch, heads, tokens, width]")
    heads, tokens, width = x.shape[1:]
    return x.new_empty_strided(x.shape, (tokens * heads * width, width, heads * width, 1))


def _backward(grad_q_out: Any, grad_k_out: Any, cos: Tensor, sin: Tensor, inverse: bool, backend: str) -> Gradients:
    # A missing gradient stands in as a tensor of no heads.
    q = grad_k_out[:, :0] if grad_q_out is None else grad_q_out
    k = grad_q_out[:, :0] if grad_k_out is None else grad_k_out
    q, k = rope_op(q, k, cos, sin, not inverse, backend)
    return None if grad_q_out is None else q, None if grad_k_out is None else k


rope_op: Operator[tuple[Tensor, Tensor]] = bind(
    "rope", q_out=lambda q: tokens_first("q", q), k_out=lambda k: tokens_first("k", k), backward=_backward
)


@operator("rope_into")
def rope_into_op(
    q_out: Written, k_out: Written, q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor, inverse: bool
) -> Iterator[None]:
    """Rotates q and k into the first two, or those two themselves where q and k are absent."""
    yield
    native.rope(q_out if q is None else q, k_out if k is None else k, cos, sin, q_out, k_out, inverse, "")


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Rotates `q` `[B, Hq, T, d]` and `k` `[B, Hk, T, d]` as transformers' `apply_rotary_pos_emb` does.

    The tables are `[T, r]`, `[1, T, r]` or `[B, T, r]`. Element `i < r // 2` turns with element `i + r // 2`, by
    column `i` of the tables; with `r < d` the rest of each head passes through. The tables get no gradient. The
    results are `[B, H, T, d]` with the strides of `[B, T, H, d]` memory.
    """
    if hasattr(q, DTENSOR_MARK):
        return dtensor_rules().rope(rope, q, k, cos, sin, backend=backend)
    return rope_op(q, k, cos, sin, False, backend or "")
