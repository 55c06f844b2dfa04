"""SwiGLU and GeGLU. An absent `up` means that `gate` is packed: the gate in its first half and up in its second."""

from collections.abc import Iterator

from torch import Tensor

from warpsmith._core.hooks import dtensor_rules
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import DTENSOR_MARK, as_rows, dense_like, new_gradient


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if up is None:
        gate, up = gate.tensor_split(2, dim=-1)
    return as_rows(gate), as_rows(up)


def _new_activation(op: str, gate: Tensor, up: Tensor | None) -> Tensor:
    if up is not None:
        return dense_like(gate)
    if gate.dim() == 0 or gate.shape[-1] % 2 != 0:
        raise ValueError(f"{op}: a packed gate has shape {list(gate.shape)}, expected an even last axis")
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))


@operator("swiglu_backward")
def _swiglu_backward(
    grad_y: Tensor, gate: Tensor, up: Tensor | None, gate_scale: float, down_scale: float, backend: str
) -> Iterator[tuple[Tensor, Tensor | None]]:
    yield (grads := (dense_like(gate), new_gradient(up)))
    tensors = as_rows(grad_y), *_halves(gate, up), *_halves(*grads), None
    native.swiglu_backward(*tensors, gate_scale, down_scale, backend)


@operator("swiglu", backward=_swiglu_backward)
def _swiglu(
    gate: Tensor, up: Tensor | None, gate_scale: float, down_scale: float, backend: str
) -> Iterator[Tensor]:
    yield (y := _new_activation("swiglu", gate, up))
    native.swiglu_forward(*_halves(gate, up), y, gate_scale, down_scale, backend)


@operator("geglu_backward")
def _geglu_backward(
    grad_y: Tensor, gate: Tensor, up: Tensor | None, approximate: str, backend: str
) -> Iterator[tuple[Tensor, Tensor | None]]:
    yield (grads := (dense_like(gate), new_gradient(up)))
    native.geglu_backward(as_rows(grad_y), *_halves(gate, up), *_halves(*grads), None, approximate, backend)


@operator("geglu", backward=_geglu_backward)
def _geglu(gate: Tensor, up: Tensor | None, approximate: str, backend: str) -> Iterator[Tensor]:
    yield (y := _new_activation("geglu", gate, up))
    native.geglu_forward(*_halves(gate, up), y, approximate, backend)


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    backend: str | None = None,
) -> Tensor:
    """`silu(gate_multiplier * gate) * up * down_multiplier`.

    Without `up`, `gate` is a packed `[..., 2F]` tensor with the gate in its first half.
    """
    if hasattr(gate, DTENSOR_MARK):
        multipliers = {"gate_multiplier": gate_multiplier, "down_multiplier": down_multiplier}
        return dtensor_rules().gated(swiglu, gate, up, **multipliers, backend=backend)
    return _swiglu(gate, up, gate_multiplier, down_multiplier, backend or "")


def geglu(
    gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh", backend: str | None = None
) -> Tensor:
    """`F.gelu(gate, approximate=approximate) * up`, where "none" is the exact form, by erf.

    Without `up`, `gate` is a packed `[..., 2F]` tensor with the gate in its first half.
    """
    if hasattr(gate, DTENSOR_MARK):
        return dtensor_rules().gated(geglu, gate, up, approximate=approximate, backend=backend)
    return _geglu(gate, up, approximate, backend or "")
