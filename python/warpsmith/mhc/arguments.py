"""The library sees one axis of tokens. These merge the leading axes, and check what merging would hide."""

from typing import overload

import torch
from torch import Tensor

from warpsmith._native import native
from warpsmith.limits import MAX_STREAMS as MAX_STREAMS


@overload
def by_token(x: Tensor, axes: int) -> Tensor: ...
@overload
def by_token(x: Tensor | None, axes: int) -> Tensor | None: ...
def by_token(x: Tensor | None, axes: int) -> Tensor | None:
    """`x` with one axis before its last `axes`. Copies only where no view will do."""
    if x is None or x.dim() == axes + 1:
        return x
    return x.unsqueeze(0) if x.dim() == axes else x.flatten(0, -axes - 1)


def require_axes(op: str, name: str, x: Tensor, *axes: str) -> None:
    if x.dim() < len(axes):
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}, expected [..., {', '.join(axes)}]")


def require_shape(op: str, name: str, x: Tensor, *shape: int) -> None:
    if x.shape != shape:
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}, expected {list(shape)}")


def residual_sizes(op: str, residual: Tensor) -> tuple[tuple[int, ...], int, int]:
    """The leading axes, the streams and the width."""
    require_axes(op, "residual", residual, "streams", "width")
    *tokens, streams, width = residual.shape
    if not 1 <= streams <= MAX_STREAMS:
        raise ValueError(f"{op}: residual has {streams} streams, expected 1 to {MAX_STREAMS}")
    return tuple(tokens), streams, width


def fp32(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


def workspace(
    rows: Tensor, streams: int, *, width: int = 0, mixes: int = 0, repeat: int = 0, backward: bool
) -> Tensor:
    """For a call on the tokens of `rows`."""
    size = native.mhc_workspace_bytes(rows, rows.shape[0], streams, width, mixes, repeat, backward)
    return rows.new_empty(size, dtype=torch.uint8)
