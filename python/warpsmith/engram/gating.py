"""The gate: each stream takes as much of a value as its hidden state agrees with a key."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_axes, require_operand, require_shape
from warpsmith._core.entries import bind
from warpsmith._core.native import native
from warpsmith._core.tensors import by_token, dense_like, new_workspace
from warpsmith.engram.weights import fused_weight

_OP = "engram_gate"
_NO_NORM: dict[str, Any] = {"inverse_rms": None, "norm_eps": 0.0}


class GateStatistics(NamedTuple):
    """Names the last axis of the statistics: `GateStatistics(*statistics.unbind(-1))`."""

    dot: Tensor
    gate: Tensor
    rstd_x: Tensor
    rstd_k: Tensor


class GateGradients(NamedTuple):
    x: Tensor
    k: Tensor
    v: Tensor
    weight: Tensor


def empty_statistics(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:2], len(GateStatistics._fields)), dtype=torch.float32)


def gate_workspace(x: Tensor, backend: str) -> Tensor:
    return new_workspace(x, native.engram_gate_workspace_bytes(x, backend))


_backward_op = bind(
    "engram_gate_backward",
    {"statistics": Tensor.contiguous},
    gradients="x k v weight",
    workspace=gate_workspace,
    grad_normed=None,
    **_NO_NORM,
)
_forward_op = bind(
    "engram_gate_forward", y=dense_like, statistics=empty_statistics, backward=_backward_op, **_NO_NORM
)


def _by_token(x: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require_axes(_OP, "x", x, "streams", "width")
    require_shape(_OP, "k", k.shape, x.shape)
    require_shape(_OP, "v", v.shape, (*x.shape[:-2], x.shape[-1]))
    return by_token(x, 2), by_token(k, 2), by_token(v, 1)


def gate_forward(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-20,
    clamp: float = 1e-6,
    add_x: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`gate` on a `fused_weight`. Also returns the FP32 statistics `[..., M, 4]`: see `GateStatistics`."""
    y, statistics = _forward_op(*_by_token(x, k, v), weight, eps, clamp, add_x, backend or "")
    return y.view(x.shape), statistics.view(*x.shape[:-1], statistics.shape[-1])


def gate_backward(
    grad_y: Tensor,
    x: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    statistics: Tensor,
    *,
    clamp: float = 1e-6,
    add_x: bool = True,
    backend: str | None = None,
) -> GateGradients:
    """The gradients of `gate_forward`, for use outside autograd. `grad_w_reduce` takes the weight's further."""
    inputs = _by_token(x, k, v)
    require_shape(_OP, "grad_y", grad_y.shape, x.shape)
    require_shape(_OP, "statistics", statistics.shape, (*x.shape[:-1], len(GateStatistics._fields)))
    with torch.no_grad():
        grad_x, grad_k, grad_v, grad_weight = _backward_op(
            by_token(grad_y, 2), *inputs, weight, by_token(statistics, 2), clamp, add_x, backend or ""
        )
    return GateGradients(grad_x.view(x.shape), grad_k.view(k.shape), grad_v.view(v.shape), grad_weight)


def gate(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    *,
    eps: float = 1e-20,
    clamp: float = 1e-6,
    add_x: bool = True,
    backend: str | None = None,
) -> Tensor:
    """`x + g * v`, or `g * v` without `add_x`, in x's dtype. `x` and `k` are `[..., M, H]` and `v` is `[..., H]`.

    With `z = sum(rms_norm(x, weight_hidden) * rms_norm(k, weight_embed)) / sqrt(H)` for each stream,
    `g = sigmoid(sign(z) * sqrt(max(|z|, clamp)))`. A weight with a `main_grad` has its gradient added there.
    """
    require_axes(_OP, "x", x, "streams", "width")
    require_operand(_OP, "weight_hidden", weight_hidden, x.shape[-2:], (weight_hidden.dtype,), x)
    weight = fused_weight(weight_hidden, weight_embed, backend=backend)
    return gate_forward(x, k, v, weight, eps=eps, clamp=clamp, add_x=add_x, backend=backend)[0]
