"""What follows the projection in an Engram layer: the gate, the norm, the short convolution and the residual."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from warpsmith._core.checks import require_axes, require_shape
from warpsmith._core.limits import MAX_TAPS, require_within
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import by_token, dense_like, new_fp32, new_workspace
from warpsmith.engram.gating import empty_statistics, gate_workspace

_OP = "engram_conv"


class _Call(NamedTuple):
    x: Tensor
    kv: Tensor
    weight: Tensor
    taps: Tensor
    depth: Tensor
    dilation: int
    eps: float
    clamp: float
    norm_eps: float
    backend: str


@operator("engram_gated_conv_backward")
def _backward(
    grad_y: Tensor, call: _Call, statistics: Tensor, inverse_rms: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    grad_x, grad_kv, grad_weight, grad_taps = map(dense_like, call[:4])
    yield grad_x, grad_kv, grad_weight, grad_taps
    x, k, v, grad_k, grad_v = call.x, call.kv[:, :-1], call.kv[:, -1], grad_kv[:, :-1], grad_kv[:, -1]
    convolution = v, statistics, inverse_rms, call.taps, call.depth.contiguous(), call.dilation, call.backend
    workspace = new_workspace(x, native.engram_conv_workspace_bytes(*convolution))
    # The gradient of the normed values waits in the place of k's.
    native.engram_conv_backward(grad_k, grad_taps, workspace, grad_y, *convolution)
    outputs = grad_x, grad_k, grad_v, grad_weight, gate_workspace(x, call.backend)
    inputs = grad_y, x, k, v, call.weight, statistics, inverse_rms, grad_k
    native.engram_gate_backward(*outputs, *inputs, call.clamp, True, call.norm_eps, call.backend)


@operator("engram_gated_conv", "y statistics inverse_rms", _backward)
def _forward(call: _Call) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    x, kv, weight, taps, depth, dilation, eps, clamp, norm_eps, backend = call
    y, kept = dense_like(x), (empty_statistics(x), new_fp32(x, *x.shape[:2]))
    yield y, *kept
    native.engram_gate_forward(
        None, *kept, x, kv[:, :-1], v := kv[:, -1], weight, eps, clamp, True, norm_eps, backend
    )
    native.engram_conv_forward(y, x, v, *kept, taps, depth.contiguous(), dilation, backend)


def gated_conv(
    x: Tensor,
    kv: Tensor,
    weight: Tensor,
    norm_weight: Tensor,
    conv_weight: Tensor,
    depth: Tensor,
    *,
    dilation: int,
    eps: float = 1e-20,
    clamp: float = 1e-6,
    norm_eps: float = 1e-5,
    backend: str | None = None,
) -> Tensor:
    """`x + u + silu(conv(rms_norm(u, norm_weight)))`, where `u` is the gated value, which is never stored.

    `x` is `[..., M, H]`, `kv` `[..., M + 1, H]` holds the M keys and then the value, and `weight` is a
    `fused_weight`. The convolution is causal along the tokens, and has up to 4 taps for each channel in
    `conv_weight` `[M, H, taps]`, the last for the token itself. It stays in documents: the int32 `depth` `[...]`
    says how many tokens of its document come before each, counted at least up to `dilation`.
    """
    require_axes(_OP, "x", x, "streams", "width")
    *tokens, streams, width = x.shape
    require_shape(_OP, "kv", kv.shape, (*tokens, streams + 1, width))
    require_shape(_OP, "norm_weight", norm_weight.shape, (streams, width))
    require_shape(_OP, "conv_weight", conv_weight.shape, (streams, width, *(conv_weight.shape[2:3] or (1,))))
    require_shape(_OP, "depth", depth.shape, tokens)
    require_within(_OP, "the filter's number of taps", conv_weight.shape[2], MAX_TAPS, 1)
    taps = (conv_weight.movedim(2, 0) * norm_weight.float()).contiguous()
    inputs = by_token(x, 2), by_token(kv, 2), weight, taps, by_token(depth, 0)
    return _forward(_Call(*inputs, dilation, eps, clamp, norm_eps, backend or ""))[0].view(x.shape)
