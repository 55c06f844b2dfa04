"""The checks that must come before an operator is called. C++ has the rest."""

from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.tensors import KERNEL_DTYPES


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


def require_dtype(op: str, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}, expected {expected}")


def require_shape(op: str, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"{op}: {name} has shape {list(shape)}, expected {list(expected)}")


def require_result_dtype(op: str, dtype: Any) -> None:
    if dtype not in KERNEL_DTYPES:
        raise TypeError(f"{op}: dtype is {dtype!r}, expected torch.float32, torch.bfloat16 or torch.float16")
