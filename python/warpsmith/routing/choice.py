"""Choosing each token's experts. Of equal scores the lower index wins, and NaN ranks above everything."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_dtype, require_rank, require_shape
from warpsmith._core.entries import bind
from warpsmith._core.limits import MAX_GATED, require_within
from warpsmith._core.native import native
from warpsmith._core.operator import Operator
from warpsmith._core.tensors import KERNEL_DTYPES, dense_like, gpu_workspace


class Routes(NamedTuple):
    ids: Tensor
    weights: Tensor


class Placement(NamedTuple):
    """Where the experts are: on `ep_size` ranks, of which this tensor-parallel rank serves every `tp_size`th.

    Row `e` of `to_physical_map` `[E + S, X + 1]` lists the `logical_count[e]` replicas of expert `e`, which are
    numbered below `E + X`.
    """

    ep_rank: int = 0
    ep_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1
    to_physical_map: Tensor | None = None
    logical_count: Tensor | None = None


def _workspace(scores: Tensor, k: int) -> Tensor | None:
    return gpu_workspace(scores, native.gate_workspace_bytes(scores.shape[1], k))


def _new_ids(op: str, name: str, scores: Tensor, k: int, shared: int = 0, groups: int | None = None) -> Tensor:
    require_rank(op, name, scores, 2)
    tokens, experts = scores.shape
    require_within(op, "the number of experts", experts, MAX_GATED, 1)
    require_within(op, "k", k, experts if groups is None else groups, 1)
    return scores.new_empty((tokens, k + shared), dtype=torch.int64)


def _new_best(scores: Tensor, k: int, groups: int | None) -> Tensor:
    return _new_ids("topk_gate" if groups is None else "group_topk", "scores", scores, k, 0, groups)


topk_gate_op: Operator[Tensor] = bind("topk_gate", ids=_new_best, workspace=_workspace)


def topk_gate(scores: Tensor, k: int, *, backend: str | None = None) -> Tensor:
    """The places of the `k` largest of each row of `scores` `[T, E]`, best first, as int64 `[T, k]`."""
    return topk_gate_op(scores, k, None, 0, backend or "")


def group_topk(scores: Tensor, k: int, *, summed: int = 2, backend: str | None = None) -> Tensor:
    """The `k` best groups of `scores` `[T, G, E / G]`, where a group scores the sum of its `summed` largest."""
    require_rank("group_topk", "scores", scores, 3)
    return topk_gate_op(scores.flatten(1), k, scores.shape[1], summed, backend or "")


gate_backward_op: Operator[Tensor] = bind(
    "gate_backward",
    gradients="logits",
    workspace=lambda logits, logical_ids: _workspace(logits, logical_ids.shape[-1]),
)


def _new_slots(logits: Tensor, k: int, weight_dtype: torch.dtype, shared_experts: int) -> Tensor:
    require_within("gate", "shared_experts", shared_experts, MAX_GATED)
    if weight_dtype not in KERNEL_DTYPES:
        raise TypeError(f"gate: weight_dtype is {weight_dtype}, expected float32 or bfloat16 or float16")
    return _new_ids("gate", "logits", logits, k, shared_experts)


def _new_logical_ids(logits: Tensor, k: int, is_placed: bool, shared_experts: int) -> Tensor | None:
    """None where they are the ids."""
    return _new_ids("gate", "logits", logits, k) if is_placed or shared_experts else None


def _save(ctx: Any, outputs: tuple[Tensor, Tensor, Tensor | None], logits: Tensor, *rest: Any) -> None:
    _, ids, logical_ids = outputs
    ctx.save_for_backward(logits, ids if logical_ids is None else logical_ids)
    ctx.weighting = rest[-4:]


def _backward(ctx: Any, grad_weights: Tensor, *_: None) -> Tensor:
    logits, ids = ctx.saved_tensors
    if grad_weights.shape != ids.shape:
        grad_weights = grad_weights[:, : ids.shape[1]]
    return gate_backward_op(grad_weights, logits, ids, *ctx.weighting)


gate_op = bind(
    "gate_forward",
    ids=_new_slots,
    weights=lambda ids, weight_dtype: dense_like(ids, weight_dtype),
    logical_ids=_new_logical_ids,
    workspace=lambda logits, k: _workspace(logits, k),
    backward=_backward,
    save=_save,
)
_ONE_RANK = Placement()


def gate(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 0,
    top_groups: int = 0,
    normalize: bool = True,
    scale: float = 1.0,
    weight_dtype: torch.dtype = torch.float32,
    mask: Tensor | None = None,
    fixed_ids: Tensor | None = None,
    fixed_mask: Tensor | None = None,
    shared_experts: int = 0,
    placement: Placement | None = None,
    logical_ids_out: Tensor | None = None,
    backend: str | None = None,
) -> Routes:
    """Each token's `k` best experts, best first, and their weights. Differentiable in `logits` `[T, E]`.

    - `scoring` is "softmax", "sigmoid" or "sqrtsoftplus". A weight is `scale` times the expert's score, divided
      under `normalize` by the sum of the `k` scores.
    - `bias` `[E]` is added to the score, or under softmax to the logit, for the ranking alone.
    - Of `groups` equal runs of experts, only the `top_groups` with the best sums of two are candidates.
    - Where the bool `mask` `[T]` is false, ids are -1 and weights 0.
    - `fixed_ids` `[T, k]` replace the choice, in the rows of `fixed_mask` if that is given.
    - `shared_experts` slots are appended, with ids from `E` and weight 1.
    - `placement` turns the ids into those of replicas on this rank, or -1. `logical_ids_out` receives them as they
      were before.
    """
    sizes = k, weight_dtype, placement is not None, shared_experts
    choice = bias, mask, fixed_ids, fixed_mask, groups, top_groups, *(placement or _ONE_RANK)
    weights, ids, logical_ids = gate_op(logits, *sizes, *choice, scoring, normalize, scale, backend or "")
    if logical_ids_out is not None:
        chosen = ids if logical_ids is None else logical_ids
        require_dtype("gate", "logical_ids_out", logical_ids_out, torch.int64, torch.int32)
        require_shape("gate", "logical_ids_out", logical_ids_out.shape, chosen.shape)
        logical_ids_out.copy_(chosen)
    return Routes(ids, weights)
