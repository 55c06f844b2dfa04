"""Small ops on each token's `K` slots."""

from typing import NamedTuple

from torch import Tensor

from warpsmith._core.entries import bind
from warpsmith._core.operator import Operator
from warpsmith._core.tensors import dense_like, new_fp32


class NormalizedWeights(NamedTuple):
    denominator: Tensor
    weights: Tensor


normalize_weight_op = bind(
    "normalize_weight_forward",
    denominator=lambda weights: new_fp32(weights, *weights.shape[:1]),
    normalized=lambda weights: dense_like(weights),
    backward=bind("normalize_weight_backward", gradients="weights"),
)
mask_by_tp_op: Operator[Tensor] = bind("mask_by_tp", out=lambda ids: dense_like(ids))
unique_groups_op: Operator[Tensor] = bind("unique_groups", out=lambda ids: dense_like(ids))


def normalize_weight(weights: Tensor, *, backend: str | None = None) -> NormalizedWeights:
    """`1e-20` plus the sum of each row of `weights` `[T, K]`, in float32, and the weights divided by it."""
    return NormalizedWeights(*normalize_weight_op(weights, backend or ""))


def mask_by_tp(
    ids: Tensor, num_experts: int, *, ep_size: int, tp_rank: int, tp_size: int, backend: str | None = None
) -> Tensor:
    """Keeps the ids on every `tp_size`th of `ep_size` ranks, from `tp_rank`, renumbered densely. Others get -1."""
    return mask_by_tp_op(ids, num_experts, ep_size, tp_rank, tp_size, backend or "")


def unique_groups(ids: Tensor, *, inplace: bool = False, backend: str | None = None) -> Tensor:
    """`ids` `[T, K]` with -1 for every value that has come earlier in its row."""
    unique = unique_groups_op(ids, backend or "")
    return ids.copy_(unique) if inplace else unique
