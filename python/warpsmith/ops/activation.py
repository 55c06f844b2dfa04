"""SwiGLU. An absent `up` means that `gate` is packed: the gate in its first half and up in its second."""

from typing import Any

from torch import Tensor

from warpsmith._native import native
from warpsmith.ops.operator import define
from warpsmith.ops.tensors import as_rows, dense_like


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if up is None:
        gate, up = gate.tensor_split(2, dim=-1)
    return as_rows(gate), as_rows(up)


def _allocate(gate: Tensor, up: Tensor | None, *_: Any) -> Tensor:
    if up is not None:
        return dense_like(gate)
    if gate.dim() == 0 or gate.shape[-1] % 2 != 0:
        raise ValueError(f"swiglu: a packed gate has shape {list(gate.shape)}, expected an even last axis")
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))


def _launch(y: Tensor, gate: Tensor, up: Tensor | None, *options: Any) -> None:
    native.swiglu_forward(*_halves(gate, up), y, *options)


_Gradients = tuple[Tensor, Tensor | None, Tensor | None]


def _allocate_gradients(grad_y: Tensor, gate: Tensor, up: Tensor | None, wants_y: bool, *_: Any) -> _Gradients:
    return dense_like(gate), None if up is None else dense_like(up), dense_like(grad_y) if wants_y else None


def _launch_backward(
    outputs: _Gradients, grad_y: Tensor, gate: Tensor, up: Tensor | None, _wants_y: bool, *options: Any
) -> None:
    grad_gate, grad_up, y = outputs
    native.swiglu_backward(as_rows(grad_y), *_halves(gate, up), *_halves(grad_gate, grad_up), y, *options)


swiglu_backward_op = define(
    "swiglu_backward(Tensor grad_y, Tensor gate, Tensor? up, bool wants_y, float gate_multiplier,"
    " float down_multiplier, str backend) -> (Tensor, Tensor?, Tensor?)",
    _allocate_gradients,
    _launch_backward,
)


def _save(ctx: Any, _y: Tensor, gate: Tensor, up: Tensor | None, *options: Any) -> None:
    ctx.save_for_backward(gate, up)
    ctx.options = options


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    grad_gate, grad_up, _ = swiglu_backward_op(grad_y, *ctx.saved_tensors, False, *ctx.options)
    return grad_gate, grad_up


swiglu_op = define(
    "swiglu(Tensor gate, Tensor? up, float gate_multiplier, float down_multiplier, str backend) -> Tensor",
    _allocate,
    _launch,
    _save,
    _backward,
)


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
    y: Tensor = swiglu_op(gate, up, gate_multiplier, down_multiplier, backend or "")
    return y
