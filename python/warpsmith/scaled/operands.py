"""Checks a caller's operands, and makes them the records that the operators take."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_optional_tensors, require_rank, require_type
from warpsmith._core.limits import require_extents
from warpsmith._core.tensors import as_matrix, autocast_operand, is_autocasting
from warpsmith.ops.matmul import Groups, Product, Stack, weight_gradient
from warpsmith.quant.format import QuantFormat, parse
from warpsmith.quant.tensor import QuantizedTensor, QuantizedTranspose

Quantized = QuantizedTensor | QuantizedTranspose
Operand = Tensor | Quantized


class ProductCall(NamedTuple):
    """The leading fields of a `Product`."""

    a: Tensor | QuantizedTensor
    b: Stack
    groups: Groups
    gather: Tensor | None
    bias: Tensor | None
    alpha: Tensor | None
    backend: str

    def product(self) -> Product:
        product = Product(*self)
        require_extents("scaled_mm", product.rows, self.b.outputs)
        return product


class OuterCall(NamedTuple):
    """For `a` `[R, M]` and `b` `[R, N]`."""

    a: QuantizedTensor
    b: QuantizedTensor
    groups: Groups
    a_scale: Tensor | None
    b_scale: Tensor | None
    scales_by_group: bool
    backend: str

    def into(self, out: Tensor, **target: Any) -> Tensor:
        scaling: Any = {"global_scales": (self.a_scale, self.b_scale), "scales_by_group": self.scales_by_group}
        return weight_gradient(out, self.a, self.b, self.groups, self.backend, **scaling, **target)


def refuse_gradients(op: str, **tensors: Any) -> None:
    if not torch.is_grad_enabled():
        return
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise RuntimeError(
                f"{op}: {name} requires grad, expected it detached or under torch.no_grad(), since a product with"
                " quantized operands has no gradient"
            )


def describe_groups(op: str, ends: Tensor | None, counts: Tensor | None, alignment: int) -> Groups:
    bounds = counts if ends is None else ends
    if bounds is None or (ends is not None and counts is not None):
        raise ValueError(f"{op}: {'neither' if bounds is None else 'both'} of ends and counts came, expected one")
    require_type(op, "counts" if ends is None else "ends", bounds, Tensor, "an int32 tensor")
    return Groups(bounds, alignment, ends is None)


def require_quantized(op: str, name: str, x: Any) -> None:
    require_type(op, name, x, (QuantizedTensor, QuantizedTranspose), "a QuantizedTensor or its mT")


def _turn(format: QuantFormat) -> QuantFormat:
    """The format in which the same buffers hold the transpose."""
    flags = {"transposed_data": not format.transposed_data, "transposed_scales": not format.transposed_scales}
    return format.replace(block=format.block[::-1], **flags)


@functools.lru_cache(maxsize=1024)
def _turned(text: str) -> QuantFormat:
    return _turn(parse(text))


def _matrix(op: str, name: str, x: Operand) -> Any:
    """The leading axes count as rows."""
    if not isinstance(x, QuantizedTranspose):
        return as_matrix(autocast_operand(x)) if isinstance(x, Tensor) else x
    if len(x.shape) != 2:
        raise ValueError(f"{op}: {name} is a transposed view of shape {list(x.shape)}, expected one of rank 2")
    if (format := x.mT.format).hadamard:
        raise ValueError(f"{op}: {name} has a Hadamard transform along its other axis, expected it along the rows")
    format = _turn(format) if torch.compiler.is_dynamo_compiling() else _turned(format.text)
    return QuantizedTensor(format, x.shape, *x.mT.buffers())


def optional_groups(op: str, ends: Tensor | None, counts: Tensor | None, alignment: int) -> Groups:
    return Groups() if ends is None and counts is None else describe_groups(op, ends, counts, alignment)


def product_call(
    op: str,
    a: Operand,
    b: Any,
    ends: Tensor | None,
    dtype: torch.dtype,
    *,
    alignment: int = 1,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    backend: str | None = None,
    **unknown: Any,
) -> tuple[tuple[int, ...], ProductCall]:
    """The leading axes of the results, and the call. Autocast gives the bias `dtype`."""
    if unknown:
        raise TypeError(f"{op}: {', '.join(unknown)} came, expected no such keyword")
    groups = optional_groups(op, ends, counts, alignment)
    require_type(op, "a", a, (Tensor, QuantizedTensor, QuantizedTranspose), "a tensor, quantized or not")
    require_quantized(op, "b", b)
    require_optional_tensors(op, gather=gather, bias=bias, alpha=alpha)
    refuse_gradients(op, a=a, bias=bias, alpha=alpha)
    if gather is not None:
        require_rank(op, "gather", gather, 1)
    _require_product_shapes(op, tuple(a.shape), b.shape, groups)
    if bias is not None:
        bias = bias.to(dtype) if is_autocasting(bias) else bias
        bias = bias[None] if groups.bounds is None and bias.dim() == 1 else bias
    stored = b.mT if isinstance(b, QuantizedTranspose) else b
    stack, leading = (
        Stack(stored, stored.shape[-2], stored is not b),
        a.shape[:-1] if gather is None else gather.shape,
    )
    return tuple(leading), ProductCall(_matrix(op, "a", a), stack, groups, gather, bias, alpha, backend or "")


def _require_product_shapes(op: str, a: tuple[int, ...], b: tuple[int, ...], groups: Groups) -> None:
    if groups.bounds is None:
        if a and len(b) == 2:
            return
        expected = "[..., K] and [K, N], since neither ends nor counts came"
    else:
        count = groups.bounds.numel()
        if len(b) == 3 and b[0] == count and (len(a) == 2 or (len(a) == 3 and groups.masked and a[0] == count)):
            return
        expected = f"[R, K] and [{count}, K, N], or with counts [{count}, capacity, K] and [{count}, K, N]"
    raise ValueError(f"{op}: a and b have shapes {list(a)} and {list(b)}, expected {expected}")


def outer_call(op: str, a: Operand, b: Operand, *rest: Any) -> OuterCall:
    for name, x in (("a", a), ("b", b)):
        require_quantized(op, name, x)
        if len(x.shape) != 2:
            raise ValueError(f"{op}: {name} has shape {list(x.shape)}, expected rank 2")
    return OuterCall(_matrix(op, "a", a), _matrix(op, "b", b), *rest)
