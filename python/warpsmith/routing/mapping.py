"""Sorting and counting slots by expert. An id that is negative or past the last expert makes its slot dead."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_at_least, require_rank
from warpsmith._core.limits import MAX_COUNT, require_within
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import gpu_workspace


class ExpertMapping(NamedTuple):
    """All int32. The first three are `[P]`, with -1 on padding, and the last three `[E]`, with padding counted."""

    pos_to_expert: Tensor
    pos_to_token: Tensor
    pos_to_token_topk: Tensor
    token_topk_to_pos: Tensor
    expert_start: Tensor
    expert_end: Tensor
    num_tokens_per_expert: Tensor


def _workspace(ids: Tensor, num_experts: int) -> Tensor | None:
    return gpu_workspace(ids, native.counting_workspace_bytes(num_experts))


@operator("expert_mapping")
def _mapping(
    ids: Tensor, num_experts: int, alignment: int, rows: int | None, backend: str
) -> Iterator[ExpertMapping]:
    require_rank("expert_mapping", "ids", ids, 2)
    require_within("expert_mapping", "num_experts", num_experts, MAX_COUNT, 1)
    require_at_least("expert_mapping", "alignment", alignment, 1)
    if rows is None:
        rows = (ids.numel() + (alignment - 1) * num_experts) // alignment * alignment
    require_at_least("expert_mapping", "rows", rows, 0)
    require_within("expert_mapping", "the number of slots in ids", ids.numel(), MAX_COUNT)
    if rows > MAX_COUNT:
        raise ValueError(f"expert_mapping: the mapping has {rows} rows, expected at most {MAX_COUNT}")
    shapes = (rows, rows, rows, ids.shape, num_experts, num_experts, num_experts)
    yield (mapping := ExpertMapping(*[ids.new_empty(shape, dtype=torch.int32) for shape in shapes]))
    native.expert_mapping(ids, *mapping, _workspace(ids, num_experts), alignment, backend)


def expert_mapping(
    ids: Tensor, num_experts: int, *, alignment: int = 1, rows: int | None = None, backend: str | None = None
) -> ExpertMapping:
    """Sorts the slots of `ids` `[T, K]` by expert, in stable order, with each range padded to `alignment` rows.

    `rows` is P. Its default suffices for any ids, and is `T * K` at an alignment of 1. If it is too small the CPU
    raises; on a GPU `expert_end[-1]` exceeds it, and `reduce` gives NaN for the tokens that did not fit.
    """
    return _mapping(ids, num_experts, alignment, rows, backend or "")


@operator("group_count")
def _count(ids: Tensor, num_experts: int, aux_topk: int | None, backend: str) -> Iterator[Tensor]:
    op = "group_count" if aux_topk is None else "aux_fi"
    require_within(op, "num_experts", num_experts, MAX_COUNT, 1)
    yield (totals := ids.new_empty(num_experts, dtype=torch.int32 if aux_topk is None else torch.float32))
    if aux_topk is None:
        native.group_count(ids, totals, _workspace(ids, num_experts), backend)
    else:
        native.aux_fi(ids, totals, _workspace(ids, num_experts), aux_topk, backend)


def group_count(ids: Tensor, num_experts: int, *, backend: str | None = None) -> Tensor:
    """The number of slots of `ids` `[T, K]` that hold each expert, as int32 `[E]`."""
    return _count(ids, num_experts, None, backend or "")


def aux_fi(ids: Tensor, num_experts: int, aux_topk: int, *, backend: str | None = None) -> Tensor:
    """`group_count * E / (T * aux_topk)` as float32 `[E]`: each expert's load, for a balance loss."""
    return _count(ids, num_experts, aux_topk, backend or "")
