"""The two entries of SwiGLU in Triton. triton_swiglu.py registers them, and the first call imports this file."""

import math

import triton
import triton.language as tl
from torch import Tensor

Matrix = tuple[Tensor, int, int]


@triton.jit
def _place(width: int, block: tl.constexpr) -> tuple:
    """This program's row, its columns, and which of those exist. Offsets may pass 2^31."""
    program, pieces = tl.program_id(0).to(tl.int64), tl.cdiv(width, block)
    columns = program % pieces * block + tl.arange(0, block)
    return program // pieces, columns, columns < width


@triton.jit
def _load(matrix: tuple, place: tuple) -> tl.tensor:
    return tl.load(matrix[0] + place[0] * matrix[1] + place[1] * matrix[2], place[2]).to(tl.float32)


@triton.jit
def _store(matrix: tuple, place: tuple, values: tl.tensor) -> None:
    tl.store(matrix[0] + place[0] * matrix[1] + place[1], values, place[2])


@triton.jit
def _forward(
    gate: tuple, up: tuple, y: tuple, gate_by: float, down_by: float, width: int, block: tl.constexpr
) -> None:
    place = _place(width, block)
    scaled = _load(gate, place) * gate_by
    _store(y, place, scaled * tl.sigmoid(scaled) * _load(up, place) * down_by)


@triton.jit
def _backward(
    grad_y: tuple,
    gate: tuple,
    up: tuple,
    grad_gate: tuple,
    grad_up: tuple,
    y: tuple | None,
    gate_by: float,
    down_by: float,
    width: int,
    block: tl.constexpr,
) -> None:
    place = _place(width, block)
    scaled, ups, upstream = _load(gate, place) * gate_by, _load(up, place), _load(grad_y, place) * down_by
    sigmoid = tl.sigmoid(scaled)
    _store(grad_gate, place, upstream * ups * sigmoid * (1 + scaled * (1 - sigmoid)) * gate_by)
    _store(grad_up, place, upstream * scaled * sigmoid)
    if y is not None:
        _store(y, place, scaled * sigmoid * ups * down_by)


def _launch(kernel: triton.JITFunction, tensors: list[Tensor | None], *multipliers: float) -> None:
    *leading, width = tensors[0].shape or (1,)
    rows = math.prod(leading)
    if rows * width == 0:
        return

    def matrix(x: Tensor) -> Matrix:
        x = x.reshape(rows, width)  # Never a copy of an output, whose rows are evenly spaced.
        return x, *x.stride()

    block = 1024
    matrices = [None if x is None else matrix(x) for x in tensors]
    kernel[(rows * triton.cdiv(width, block),)](*matrices, *multipliers, width, block)


def forward(*, gate: Tensor, up: Tensor, y: Tensor, gate_multiplier: float, down_multiplier: float) -> None:
    _launch(_forward, [gate, up, y], gate_multiplier, down_multiplier)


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
    _launch(_backward, [grad_y, gate, up, grad_gate, grad_up, y], gate_multiplier, down_multiplier)
