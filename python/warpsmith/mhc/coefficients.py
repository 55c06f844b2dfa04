"""The separate ops that work out the coefficients."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from warpsmith._core.checks import require_axes, require_shape
from warpsmith._core.entries import bind
from warpsmith._core.limits import MAX_COUNT, MAX_STREAMS, require_extents, require_within
from warpsmith._core.operator import Operator
from warpsmith._core.tensors import new_fp32
from warpsmith.mhc.arguments import BY_TOKEN, residual_sizes, workspace
from warpsmith.ops.main_grad import with_main_grad


class Coefficients(NamedTuple):
    pre: Tensor
    post: Tensor
    #: As `[..., source, destination]`.
    comb: Tensor


def require_fn(op: str, residual: Tensor, fn: Tensor, head: bool) -> None:
    _, streams, width = residual_sizes(op, residual)
    require_shape(op, "fn", fn.shape, (streams if head else streams * (streams + 2), streams * width))


def _new_mixes(residual: Tensor, fn: Tensor) -> Tensor:
    *tokens, streams, width = residual.shape
    require_extents("mhc_project", math.prod(tokens), streams * width)
    return new_fp32(residual, *tokens, fn.shape[0])


def projection_workspace(rows: Tensor, fn: Tensor, repeat: int, backward: bool) -> Tensor:
    return workspace(rows, rows.shape[1], rows.shape[2], fn.shape[0], repeat, backward)


# What each step allocates in each pass, alone or within the pre step.
PROJECTION: dict[str, Any] = {
    "mixes": _new_mixes,
    "rstd": lambda mixes: new_fp32(mixes, *mixes.shape[:-1]),
    "workspace": lambda residual, fn: projection_workspace(residual, fn, 0, False),
}
PROJECTION_GRADIENTS: dict[str, Any] = {
    "gradients": "residual",
    "grad_fn": lambda fn, needs_fn: new_fp32(fn, *fn.shape) if needs_fn else None,
    "grad_norm_weight": lambda fn, needs_norm_weight: new_fp32(fn, fn.shape[1]) if needs_norm_weight else None,
}
SPLIT: dict[str, Any] = {
    "post": lambda mixes, pre: None if mixes.shape[-1] == pre.shape[-1] else pre.new_empty(pre.shape),
    "comb": lambda post: None if post is None else post.new_empty((*post.shape, post.shape[-1])),
}
SPLIT_GRADIENTS: dict[str, Any] = {
    "grad_scale": lambda scale: new_fp32(scale, *scale.shape),
    "grad_base": lambda base: new_fp32(base, *base.shape),
}

_project_backward_op = bind(
    "mhc_project_backward",
    BY_TOKEN,
    workspace=lambda residual, fn: projection_workspace(residual, fn, 0, True),
    **PROJECTION_GRADIENTS,
)
_project_op = bind("mhc_project_forward", BY_TOKEN, backward=_project_backward_op, **PROJECTION)


def project(
    residual: Tensor,
    fn: Tensor,
    *,
    norm_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    backend: str | None = None,
) -> Tensor:
    """FP32 mixes `[..., Q]`: one RMS norm over all of a token's streams, then a product with `fn[Q, M * H]`.

    Q is `M * (M + 2)`, or M for a head.
    """
    require_fn("mhc_project", residual, fn, fn.shape[:1] == residual.shape[-2:-1])
    weights = with_main_grad("mhc_project", "fn", fn), with_main_grad("mhc_project", "norm_weight", norm_weight)
    mixes: Tensor = _project_op(residual, *weights, rms_eps, backend or "")[0]
    return mixes


def _new_pre(mixes: Tensor, streams: int) -> Tensor:
    return new_fp32(mixes, *mixes.shape[:-1], streams)


def _split_workspace(mixes: Tensor, streams: int) -> Tensor:
    return workspace(mixes, streams, 0, mixes.shape[1], 0, True)


_split_backward_op = bind(
    "mhc_split_backward", BY_TOKEN, gradients="mixes", workspace=_split_workspace, **SPLIT_GRADIENTS
)
_split_op = bind("mhc_split_forward", BY_TOKEN, pre=_new_pre, backward=_split_backward_op, **SPLIT)


def _split(mixes: Tensor, scale: Tensor, base: Tensor, head: bool, *options: Any) -> Any:
    require_axes("mhc_split", "mixes", mixes, "mixes")
    require_shape("mhc_split", "scale", scale.shape, (1 if head else 3,))
    count = int(mixes.shape[-1])
    streams = count if head else math.isqrt(count + 1) - 1
    if count == 0 or not (head or streams * (streams + 2) == count):
        expected = "one for each stream" if head else "streams * (streams + 2)"
        raise ValueError(f"mhc_split: mixes has {count} columns, expected {expected}")
    require_within("mhc_split", "the number of streams", streams, MAX_STREAMS, 1)
    scale, base = with_main_grad("mhc_split", "scale", scale), with_main_grad("mhc_split", "base", base)
    return _split_op(mixes, scale, base, streams, *options)


def split(
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    pre_eps: float = 1e-6,
    post_mult: float = 1.0,
    backend: str | None = None,
) -> Coefficients:
    """Cuts `z = mixes * scale + base` in three, with an element of `scale[3]` for each part.

    They become `sigmoid(z) + pre_eps`, `post_mult * sigmoid(z)` and the logits that `sinkhorn` takes, all in FP32.
    """
    return Coefficients(*_split(mixes, scale, base, False, pre_eps, post_mult, backend or ""))


def head_mix(
    mixes: Tensor, scale: Tensor, base: Tensor, *, pre_eps: float = 1e-6, backend: str | None = None
) -> Tensor:
    """The first part of `split` on its own, from `mixes[..., M]`, `scale[1]` and `base[M]`."""
    pre: Tensor = _split(mixes, scale, base, True, pre_eps, 1.0, backend or "")[0]
    return pre


_sinkhorn_backward_op = bind(
    "mhc_sinkhorn_backward",
    BY_TOKEN,
    grad_logits=lambda logits: new_fp32(logits, *logits.shape),
    workspace=lambda logits, repeat: workspace(logits, logits.shape[1], 0, 0, repeat, True),
)
_sinkhorn_op: Operator[Tensor] = bind(
    "mhc_sinkhorn_forward",
    BY_TOKEN,
    comb=lambda logits: new_fp32(logits, *logits.shape),
    backward=_sinkhorn_backward_op,
)


def sinkhorn(logits: Tensor, *, repeat: int = 10, eps: float = 1e-6, backend: str | None = None) -> Tensor:
    """A nearly doubly stochastic FP32 matrix from each of `logits[..., M, M]`.

    It takes a softmax of each row, adds `eps`, and divides by the sums plus `eps` of the columns, then `repeat - 1`
    times by those of the rows and of the columns. The gradient is that of these very steps.
    """
    require_axes("mhc_sinkhorn", "logits", logits, "streams", "streams")
    require_shape("mhc_sinkhorn", "logits", logits.shape, (*logits.shape[:-1], logits.shape[-2]))
    require_within("mhc_sinkhorn", "the number of streams", logits.shape[-1], MAX_STREAMS, 1)
    require_within("mhc_sinkhorn", "repeat", repeat, MAX_COUNT, 1)
    return _sinkhorn_op(logits, eps, repeat, backend or "")
