"""The sizes of a residual, and the memory that a call needs beside it."""

from collections.abc import Callable

from torch import Tensor

from warpsmith._core.checks import require_axes
from warpsmith._core.limits import MAX_STREAMS
from warpsmith._core.native import native
from warpsmith._core.tensors import by_token, new_workspace

#: The library takes the tokens of these tensors and of their gradients as one axis, which 0, 1 or 2 others follow.
BY_TOKEN: dict[str, Callable[[Tensor | None], Tensor | None]] = {
    prefix + name: view
    for names, view in (
        ("rstd", lambda x: by_token(x, 0)),
        ("x layer_input layer_output mixes pre post", lambda x: by_token(x, 1)),
        ("residual residual_out out logits comb", lambda x: by_token(x, 2)),
    )
    for name in names.split()
    for prefix in ("", "grad_")
}


def residual_sizes(op: str, residual: Tensor) -> tuple[tuple[int, ...], int, int]:
    """The leading axes, the streams and the width."""
    require_axes(op, "residual", residual, "streams", "width")
    *tokens, streams, width = residual.shape
    if not 1 <= streams <= MAX_STREAMS:
        raise ValueError(f"{op}: residual has {streams} streams, expected 1 to {MAX_STREAMS}")
    return tuple(tokens), streams, width


def workspace(rows: Tensor, streams: int, width: int, mixes: int, repeat: int, backward: bool) -> Tensor:
    """For a call on the tokens of `rows`. A size that the call lacks is 0."""
    size = native.mhc_workspace_bytes(rows, rows.shape[0], streams, width, mixes, repeat, backward)
    return new_workspace(rows, size)
