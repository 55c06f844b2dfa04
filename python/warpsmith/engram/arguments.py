"""The checks that must come before tensors are reshaped. C++ checks the rest."""

from collections.abc import Sequence

from torch import Tensor

from warpsmith.ops.tensors import KERNEL_DTYPES, require_operand


def require_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}, expected {list(shape)}")


def require_streams(op: str, x: Tensor) -> None:
    if x.dim() < 2:
        raise ValueError(f"{op}: x has shape {list(x.shape)}, expected [..., streams, width]")


def by_token(tensor: Tensor, inner_axes: int) -> Tensor:
    """With one axis of tokens before the last `inner_axes`."""
    return tensor.unsqueeze(0) if tensor.dim() == inner_axes else tensor.flatten(0, -inner_axes - 1)


def main_grad_of(op: str, name: str, weight: Tensor) -> Tensor | None:
    """The buffer, if any, that takes a weight's gradient in place of autograd."""
    main_grad: Tensor | None = getattr(weight, "main_grad", None) if weight.requires_grad else None
    require_operand(op, f"{name}.main_grad", main_grad, weight.shape, KERNEL_DTYPES, weight)
    return main_grad
