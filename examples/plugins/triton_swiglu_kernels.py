"""The two entries of SwiGLU in Triton. triton_swiglu.py registers them, and the first call imports this file."""

import math

import triton
import triton.language as tl
from torch import Tensor

from warpsmith.plugins import Decline

BLOCK = tl.constexpr(1024)


@triton.jit
def _place(width: tl.int64) -> tuple:
    """This program's row, its columns, and which of those exist. Offsets may pass 2^31."""
    program, pieces = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    columns = program % pieces * BLOCK + tl.arange(0, BLOCK)
    return program // pieces, columns, columns < width


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, offsets: tl.tensor, live: tl.tensor, gate_by: float) -> tuple:
    scaled = tl.load(gate + offsets, live).to(tl.float32) * gate_by
    sigmoid = tl.div_rn(tl.full(scaled.shape, 1, tl.float32), 1 + tl.exp(-scaled))
    return scaled, sigmoid, tl.load(up + offsets, live).to(tl.float32)


@triton.jit
def _store_y(y: tl.tensor, silu: tl.tensor, ups: tl.tensor, down_by: float, live: tl.tensor) -> None:
    """Rounds after each step, as PyTorch and the built-in backends do."""
    dtype = y.dtype.element_ty
    tl.store(y, (silu.to(dtype).to(tl.float32) * ups).to(dtype).to(tl.float32) * down_by, live)


@triton.jit
def _forward(
    gate: tl.tensor, up: tl.tensor, y: tl.tensor, pitch: tl.int64, width: tl.int64, gate_by: float, down_by: float
) -> None:
    row, columns, live = _place(width)
    scaled, sigmoid, ups = _gated(gate, up, row * pitch + columns, live, gate_by)
    _store_y(y + row * width + columns, scaled * sigmoid, ups, down_by, live)


@triton.jit
def _backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad_y: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    y: tl.tensor,
    pitch: tl.int64,
    grad_pitch: tl.int64,
    width: tl.int64,
    gate_by: float,
    down_by: float,
) -> None:
    row, columns, live = _place(width)
    scaled, sigmoid, ups = _gated(gate, up, row * pitch + columns, live, gate_by)
    upstream = tl.load(grad_y + row * width + columns, live).to(tl.float32) * down_by
    slope = sigmoid * (1 + scaled * (1 - sigmoid)) * gate_by
    tl.store(grad_gate + row * grad_pitch + columns, upstream * ups * slope, live)
    tl.store(grad_up + row * grad_pitch + columns, upstream * scaled * sigmoid, live)
    if y is not None:
        _store_y(y + row * width + columns, scaled * sigmoid, ups, down_by, live)


def _matrix(x: Tensor) -> Tensor:
    """Never a copy of an output, whose rows are evenly spaced."""
    *leading, width = x.shape or (1,)
    return x.reshape(math.prod(leading), width)


def _halves(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """With contiguous rows at one pitch, as the halves of a packed tensor have. Other layouts are copied."""
    gate, up = _matrix(gate), _matrix(up)
    return (
        (gate, up) if gate.stride() == up.stride() and gate.stride(1) == 1 else (gate.contiguous(), up.contiguous())
    )


def _require_dense(y: Tensor | None) -> None:
    if y is not None and not y.is_contiguous():
        raise Decline("y has gaps between its rows")


def _grid(matrix: Tensor) -> tuple[int]:
    return (matrix.shape[0] * triton.cdiv(matrix.shape[1], BLOCK.value),)


def forward(*, gate: Tensor, up: Tensor, y: Tensor, gate_multiplier: float, down_multiplier: float) -> None:
    _require_dense(y)
    gate, up = _halves(gate, up)
    if gate.numel():
        _forward[_grid(gate)](gate, up, y, gate.stride(0), gate.shape[1], gate_multiplier, down_multiplier)


def backward(
    *,
    grad_y: Tensor,
    gate: Tensor,
    up: Tensor,
    grad_gate: Tensor,
    grad_up: Tensor,
    y: Tensor | None,
    gate_multiplier: float,
    down_multiplier: float,
) -> None:
    _require_dense(y)
    if grad_gate.stride() != grad_up.stride():
        raise Decline("the gradients have different strides")
    gate, up = _halves(gate, up)
    if gate.numel():
        tensors = gate, up, grad_y.contiguous(), grad_gate, grad_up, y
        sizes = gate.stride(0), _matrix(grad_gate).stride(0), gate.shape[1]
        _backward[_grid(gate)](*tensors, *sizes, gate_multiplier, down_multiplier)
