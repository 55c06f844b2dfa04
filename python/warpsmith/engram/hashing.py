"""From n-grams of token ids to rows of a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_rank
from warpsmith._core.entries import bind
from warpsmith._core.operator import Operator

_hash_op: Operator[Tensor] = bind(
    "engram_hash",
    rows=lambda ids, multipliers, sizes: ids.new_empty(
        (multipliers.shape[0], ids.shape[0], sizes.shape[1] * sizes.shape[2]), dtype=torch.int32
    ),
)
_rows_op = bind(
    "engram_rows",
    rows=lambda input_ids, sizes: input_ids.new_empty((input_ids.numel(), sizes.numel()), dtype=torch.int32),
    depth=lambda rows: rows.new_empty(rows.shape[0]),
)


def table_offsets(sizes: Tensor) -> Tensor:
    """Where each table starts, `[L, (N-1)*J]`, when each layer's `[L, N-1, J]` tables are laid end to end."""
    require_rank("engram_hash", "sizes", sizes, 3)
    flat = sizes.flatten(1)
    return (flat.cumsum(1) - flat).clamp(max=torch.iinfo(torch.int32).max).int()


def ngram_hash(
    ids: Tensor, multipliers: Tensor, sizes: Tensor, offsets: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """The int32 rows `[L, T, (N-1)*J]` of each token's n-grams of 2 to N tokens, in J tables each, for L layers.

    Column i of `ids` `[T, N]` is the token i places back. An n-gram's hash is the XOR of its ids times their int64
    `multipliers` `[L, N]`, and its row is that modulo one of the int32 `sizes` `[L, N-1, J]`, plus an offset.
    """
    for name, tensor, rank in (("ids", ids, 2), ("multipliers", multipliers, 2), ("sizes", sizes, 3)):
        require_rank("engram_hash", name, tensor, rank)
    return _hash_op(ids, multipliers, sizes, table_offsets(sizes) if offsets is None else offsets, backend or "")


class NgramRows(NamedTuple):
    #: int32 `[B, T, (N-1)*J]`.
    rows: Tensor
    #: int32 `[B, T]`: how many tokens of its document come before each token, counted up to N.
    depth: Tensor


def ngram_rows(
    input_ids: Tensor,
    classes: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    *,
    pad_id: int,
    position_ids: Tensor | None = None,
    backend: str | None = None,
) -> NgramRows:
    """One layer's `ngram_hash` of `input_ids` `[B, T]`, with `multipliers` `[N]` and `sizes` `[N-1, J]`.

    Ids are replaced by their int32 `classes`, unless they are negative. Places before the start of a document hold
    `pad_id`. A document starts with each sequence, and wherever `position_ids`, `[B, T]` or `[1, T]`, is 0.
    """
    require_rank("engram_hash", "input_ids", input_ids, 2)
    if position_ids is not None and position_ids.shape == (1, input_ids.shape[1]):
        position_ids = position_ids.expand_as(input_ids)
    rows, depth = _rows_op(input_ids, position_ids, classes, multipliers, sizes, pad_id, backend or "")
    return NgramRows(rows.view(*input_ids.shape, sizes.numel()), depth.view(input_ids.shape))
