"""What low-rank adapters need beside products, as plain functions. Given fake tensors they only allocate."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import dense_like, is_fake, round_up


class Factors(NamedTuple):
    #: `[rank, inputs]`, perhaps after an axis of experts.
    a: Tensor
    #: `[outputs, rank]`, likewise.
    b: Tensor
    #: The projection's output at which those of `b` begin.
    start: int
    scale: float


class Dropout(NamedTuple):
    """One adapter's. Its mask depends on a random state, the `stream` and an element's row and column alone."""

    rank: int
    share: float
    stream: int


def packed_rank(rank: int) -> int:
    """With the zeros that follow an adapter's ranks, up to 16 bytes."""
    return round_up(rank, 8)


def pack_adapters(adapters: Sequence[Factors], outputs: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`[2, ..., ranks, inputs]` with each `a` under the one before, and `[2, ..., outputs, ranks]` with each `b` at
    its outputs and ranks. The second of each pair is scaled.
    """
    first = adapters[0].a
    *experts, _, inputs = first.shape
    ranks = sum([packed_rank(adapter.a.shape[-2]) for adapter in adapters])
    a = first.new_empty((2, *experts, ranks, inputs), dtype=dtype)
    b = first.new_empty((2, *experts, outputs, ranks), dtype=dtype)
    if not is_fake(a):
        native.pack_adapters(adapters, a, b, "")
    return a, b


def dropout(x: Tensor, adapter: Dropout, random_state: Tensor, total: Tensor | None = None) -> Tensor:
    """Zeroes the adapter's share of the matrix and scales the rest up, into a new tensor or added to `total`."""
    out = dense_like(x) if total is None else total
    if not is_fake(out):
        native.adapter_dropout(x, random_state, out, *adapter, total is not None, "")
    return out


def dropped_product(
    result: Literal["wide", "thin", "factor"],
    wide: Tensor,
    thin: Tensor,
    factor: Tensor,
    adapters: Sequence[Dropout],
    random_state: Tensor,
) -> None:
    """Writes one of `wide` `[T, K]`, `thin` `[T, ranks]` and `factor` `[ranks, K]`, from the other two.

    For each adapter's ranks and mask, `thin = drop(wide) @ factor.T` or `factor = thin.T @ drop(wide)`.
    `wide` is the sum of their `drop(thin @ factor)`.
    """
    if not is_fake(wide):
        native.dropped_product(wide, thin, factor, random_state, adapters, result, "")
