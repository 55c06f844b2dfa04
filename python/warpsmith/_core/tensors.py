"""Small tensor helpers that the ops share."""

from typing import TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

#: What a function returns is None only if what it was given is.
MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
#: An attribute of DTensors. The small ops ask only their first operand for it, to spare host time.
DTENSOR_MARK = "device_mesh"
# What stands in for any dtype of each size, in ops that only move bits.
CARRIERS = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def any_dtensor(*tensors: object) -> bool:
    """Without importing that class."""
    for x in tensors:  # noqa: SIM110  # A generator would take three times as long.
        if hasattr(x, DTENSOR_MARK):
            return True
    return False


def is_fake(x: Tensor) -> bool:
    """Whether `x` has only a shape, so that no kernel may be given it."""
    return x.is_meta or isinstance(x, FakeTensor)


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def new_gradient(x: Tensor | None, is_needed: bool = True) -> Tensor | None:
    return dense_like(x) if is_needed and x is not None else None


def new_fp32(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


def new_workspace(beside: Tensor, size: int) -> Tensor:
    return beside.new_empty(size, dtype=torch.uint8)


def gpu_workspace(beside: Tensor, size: int) -> Tensor | None:
    return new_workspace(beside, size) if beside.is_cuda and size > 0 else None


def as_bits(x: Tensor) -> Tensor:
    """A view of `x` in a dtype of the same size that the library knows."""
    return x if x.dtype in KERNEL_DTYPES else x.view(CARRIERS[x.element_size()])


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def as_rows(x: Tensor | None) -> Tensor | None:
    """`x` with at most two unrelated row strides, as the kernels need. Copies only where no view will do."""
    if x is None or x.dim() <= 3 or x.is_contiguous():
        return x
    return x.flatten(0, -3).view(x.shape)


def by_token(x: MaybeTensor, axes: int) -> MaybeTensor:
    """`x` with one axis before its last `axes`. Copies only where no view will do."""
    if x is None or x.dim() == axes + 1:
        return x
    return x.unsqueeze(0) if x.dim() == axes else x.flatten(0, -axes - 1)


def autocast_operand(x: MaybeTensor) -> MaybeTensor:
    """`x` as autocast would hand it to a matmul."""
    if x is None or not is_autocasting(x) or x.dtype == torch.float64 or not x.is_floating_point():
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def weight_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """Those that a weight may have if it is quantized for a product with `x`. Autocast need not narrow it first."""
    return KERNEL_DTYPES if is_autocasting(x) else (x.dtype,)


def is_autocasting(x: Tensor) -> bool:
    return (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def product_dtype(x: Tensor) -> torch.dtype:
    """That of a matmul's operands, if `x` is one."""
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype


def is_capturing() -> bool:
    """Whether the current stream is capturing a CUDA graph. It starts no GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
