"""The public products of quantized operands. None has a gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_optional_tensors, require_result_dtype, require_tensors, require_type
from warpsmith._core.limits import require_extents
from warpsmith._core.operator import operator
from warpsmith._core.records import Written
from warpsmith._core.tensors import as_matrix
from warpsmith.ops.glu import PLAIN_SWIGLU, Glu
from warpsmith.quant import casts
from warpsmith.quant.format import QuantFormat, resolve
from warpsmith.quant.tensor import QuantizedTensor, QuantizedTranspose
from warpsmith.scaled import operands
from warpsmith.scaled.operands import Operand, OuterCall, ProductCall, Quantized, product_call, refuse_gradients


def _shaped(rows: Tensor, leading: tuple[int, ...]) -> Tensor:
    return rows if len(leading) == 1 else rows.view(*leading, rows.shape[1])


@operator("scaled_mm")
def _product(call: ProductCall, dtype: torch.dtype) -> Iterator[Tensor]:
    yield call.product().floats(dtype)


@operator("scaled_outer")
def _outer(call: OuterCall, dtype: torch.dtype) -> Iterator[Tensor]:
    shape = call.groups.number, call.a.shape[1], call.b.shape[1]
    require_extents("scaled_mm", *shape)
    yield call.into(call.b.codes.new_empty(shape, dtype=dtype))


def multiply(op: str, a: Any, b: Operand, ends: Tensor | None, dtype: torch.dtype, **options: Any) -> Tensor:
    """`matmul`, under the name `op`."""
    groups, alpha = operands.optional_groups(op, ends, options["counts"], options["alignment"]), options["alpha"]
    require_result_dtype(op, dtype)
    operands.require_quantized(op, "b", b)
    plain, dense = options.get("gather") is None and options["bias"] is None, groups.bounds is None
    # A dense product sums over rows where the operands were cast that way, so that a Hadamard transform cancels.
    if len(b.shape) != 2 or (dense and not (plain and isinstance(a, QuantizedTranspose))):
        leading, call = product_call(op, a, b, ends, dtype, **options)
        return _shaped(_product(call, dtype), leading)
    if not plain:
        name = "gather" if options["bias"] is None else "bias"
        raise ValueError(f"{op}: a {name} came with two matrices, expected one only with b of [E, K, N]")
    operands.require_quantized(op, "a", a)
    require_optional_tensors(op, alpha=alpha)
    refuse_gradients(op, alpha=alpha)
    if len(a.shape) != 2 or a.shape[1] != b.shape[0]:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise ValueError(f"{op}: a and b have shapes {shapes}, expected [M, R] and [R, N]")
    sums = _outer(operands.outer_call(op, a.mT, b, groups, alpha, None, False, options["backend"] or ""), dtype)
    return sums[0] if dense else sums


def matmul(
    a: Operand,
    b: Quantized,
    ends: Tensor | None = None,
    *,
    alignment: int = 1,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str | None = None,
) -> Tensor:
    """The product of the dequantized values: `[..., K] x [K, N]`, or with groups any form of `ws.grouped_mm`.

    Row `r` of group `e` is `alpha[e] * a[gather[r]] @ b[e] + bias[e]`. `a` may be floats, unless the sums run over
    groups. `gather` is int32, and gives zeros where `a` has no such row. `alpha` is float32, and `bias` has
    `out_dtype`.
    """
    rows = {"alignment": alignment, "counts": counts, "gather": gather}
    return multiply("scaled.matmul", a, b, ends, out_dtype, bias=bias, alpha=alpha, backend=backend, **rows)


@operator("scaled_mm_scatter")
def _scatter(call: ProductCall, out: Written, targets: Tensor, row_scale: Tensor | None) -> Iterator[None]:
    yield
    call.product().scatter(out, targets, row_scale)


def scatter(
    a: Operand,
    b: Quantized,
    ends: Tensor | None = None,
    *,
    out: Tensor,
    targets: Tensor,
    row_scale: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Adds `row_scale[r]` times row `r` of the product to `out[targets[r]]`, if there is one, and returns `out`.

    On a GPU the order of the additions varies. `options` are `matmul`'s keywords but for `out_dtype`.
    """
    op = "scaled.scatter"
    require_tensors(op, out=out, targets=targets)
    require_optional_tensors(op, row_scale=row_scale)
    refuse_gradients(op, out=out, row_scale=row_scale)
    dtype = torch.bfloat16 if out.dtype == torch.float32 else out.dtype
    _scatter(product_call(op, a, b, ends, dtype, **options)[1], out, targets, row_scale)
    return out


class GluOutput(NamedTuple):
    y: Any
    preactivation: Any  # The product, if it was asked for. Otherwise None.


def _checked(op: str, glu: Glu) -> Glu:
    require_type(op, "glu", glu, Glu, "a ws.Glu")
    return glu


@operator("scaled_mm_glu")
def _glu(call: ProductCall, glu: Glu, dtype: torch.dtype, keeps: bool) -> Iterator[list[Tensor]]:
    yield [result for result in call.product().glu(glu, dtype, keeps) if result is not None]


def glu(
    a: Operand,
    b: Quantized,
    ends: Tensor | None = None,
    *,
    glu: Glu = PLAIN_SWIGLU,
    keep_preactivation: bool = False,
    out_dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> GluOutput:
    """The gated activation of `matmul(a, b, ends, out_dtype=out_dtype, **options)`."""
    op = "scaled.glu"
    require_result_dtype(op, out_dtype)
    leading, call = product_call(op, a, b, ends, out_dtype, **options)
    y, *kept = _glu(call, _checked(op, glu), out_dtype, keep_preactivation)
    return GluOutput(_shaped(y, leading), _shaped(kept[0], leading) if kept else None)


@operator("scaled_mm_glu_quantize")
def _glu_quantize(
    call: ProductCall, glu: Glu, format: QuantFormat, keeps: QuantFormat | None
) -> Iterator[list[Tensor]]:
    product = call.product()
    y = casts.empty(product.beside, format, (product.rows, product.outputs // 2))
    kept = None if keeps is None else casts.empty(product.beside, keeps, (product.rows, product.outputs))
    yield y.buffers() + (kept.buffers() if kept else [])
    product.glu_quantize(glu, y, kept)


def glu_quantize(
    a: Operand,
    b: Quantized,
    ends: Tensor | None = None,
    *,
    format: str | QuantFormat,
    preactivation_format: str | QuantFormat | None = None,
    glu: Glu = PLAIN_SWIGLU,
    **options: Any,
) -> GluOutput:
    """`ws.quantize` of each result of `glu`, which has the bias's dtype or without a bias bfloat16."""
    op = "scaled.glu_quantize"
    format = resolve(op, "format", format)
    keeps = None if preactivation_format is None else resolve(op, "preactivation_format", preactivation_format)
    leading, call = product_call(op, a, b, ends, torch.bfloat16, **options)
    made = _glu_quantize(call, _checked(op, glu), format, keeps)
    split, width = 3 if format.rule == "nvfp4" else 2, b.shape[-1]
    kept = None if keeps is None else QuantizedTensor(keeps, (*leading, width), *made[split:])
    return GluOutput(QuantizedTensor(format, (*leading, width // 2), *made[:split]), kept)


class GluGradients(NamedTuple):
    grad_preactivation: Tensor
    scaled_y: Tensor  # The forward result again, which is an operand of the next weight gradient.
    grad_row_scale: Tensor


@operator("scaled_mm_glu_backward")
def _glu_backward(
    call: ProductCall, glu: Glu, preactivation: Tensor, row_scale: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    yield call.product().glu_backward(glu, preactivation, row_scale)  # type: ignore[misc]


def glu_backward(
    a: Operand,
    b: Quantized,
    ends: Tensor | None = None,
    *,
    preactivation: Tensor,
    row_scale: Tensor,
    glu: Glu = PLAIN_SWIGLU,
    **options: Any,
) -> GluGradients:
    """The backward pass of `row_scale[..., None] * glu(preactivation)`, whose upstream gradient is the product.

    `row_scale` is float32. `options` are `matmul`'s keywords but for `out_dtype`, which is the preactivation's.
    """
    op = "scaled.glu_backward"
    require_tensors(op, preactivation=preactivation, row_scale=row_scale)
    refuse_gradients(op, preactivation=preactivation, row_scale=row_scale)
    leading, call = product_call(op, a, b, ends, preactivation.dtype, **options)
    if len(leading) != 1 and preactivation.dim() == len(leading) + 1:
        preactivation, row_scale = as_matrix(preactivation), row_scale.flatten()
    grad, scaled_y, dots = _glu_backward(call, _checked(op, glu), preactivation, row_scale)
    return GluGradients(_shaped(grad, leading), _shaped(scaled_y, leading), dots.sum(1).view(leading))
