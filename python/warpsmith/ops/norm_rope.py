"""An RMS norm of each head of q and k, and then their rotation, in one pass over a packed projection."""

from warpsmith._core.entries import bind
from warpsmith._core.native import native
from warpsmith._core.tensors import dense_like, new_workspace
from warpsmith.ops.rope import tokens_first

#: Of a head, and of its rotated part.
WIDTHS = (16, 32, 64, 128, 256)

_WORKSPACE_BYTES: int = native.rms_norm_rope_workspace_bytes()

forward_op = bind("rms_norm_rope_forward", y=lambda x: tokens_first("x", x), backend="")
backward_op = bind(
    "rms_norm_rope_backward",
    writes="grad_x",
    grad_weight=lambda weight: dense_like(weight),
    workspace=lambda x: new_workspace(x, _WORKSPACE_BYTES),
    backend="",
)
