"""The checks that must come before outputs are allocated or tensors reshaped. C++ has the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.tensors import CARRIERS, KERNEL_DTYPES


def require_type(op: str, name: str, value: Any, kind: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{op}: {name} is of type {type(value).__name__}, expected {expected}")


def require_tensors(op: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        require_type(op, name, tensor, Tensor, "a tensor")


def require_optional_tensors(op: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_type(op, name, tensor, Tensor, "a tensor or None")


def require_numbers(op: str, **values: Any) -> None:
    """An operator would read a tensor's value, and give it no gradient."""
    for name, value in values.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} is a tensor, expected a number")


def require_dtype(op: str, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, expected {expected}")


def require_result_dtype(op: str, dtype: Any) -> None:
    if dtype not in KERNEL_DTYPES:
        raise TypeError(f"{op}: dtype is {dtype!r}, expected torch.float32, torch.bfloat16 or torch.float16")


def require_movable(op: str, name: str, x: Tensor) -> None:
    if x.element_size() not in CARRIERS:
        raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected one of at most 8 bytes")


def require_rank(op: str, name: str, tensor: Tensor, rank: int) -> None:
    if tensor.dim() != rank:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected rank {rank}")


def require_at_least(op: str, name: str, value: int, lowest: int) -> None:
    if value < lowest:
        raise ValueError(f"{op}: {name} is {value}, expected {lowest} or more")


def require_axes(op: str, name: str, x: Tensor, *axes: str) -> None:
    if x.dim() < len(axes):
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}, expected [..., {', '.join(axes)}]")


def require_shape(op: str, name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(f"{op}: {name} has shape {list(shape)}, expected {list(expected)}")


def require_operand(
    op: str, name: str, tensor: Tensor | None, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], x: Tensor
) -> None:
    if tensor is None:
        return
    require_dtype(op, name, tensor, *dtypes)
    require_shape(op, name, tensor.shape, shape)
    if tensor.device != x.device:
        raise ValueError(f"{op}: {name} is on {tensor.device}, expected {x.device}")
