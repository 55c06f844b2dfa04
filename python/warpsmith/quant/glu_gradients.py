"""The backward pass of a gated activation between FP8 matmuls: from a quantized input to quantized results."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from warpsmith._core.checks import require_optional_tensors, require_shape, require_tensors, require_type
from warpsmith._core.limits import MAX_EXTENT, require_within
from warpsmith._core.operator import operator
from warpsmith._core.tensors import as_matrix
from warpsmith.ops.glu import PLAIN_SWIGLU, Glu
from warpsmith.quant import casts
from warpsmith.quant.format import QuantFormat, resolve
from warpsmith.quant.tensor import QuantizedTensor

_BLOCK = 128


class GluGradients(NamedTuple):
    grad_rowwise: QuantizedTensor
    grad_columnwise: QuantizedTensor
    scaled_y_columnwise: QuantizedTensor
    row_dots: Tensor | None


@operator("glu_backward_quantize")
def _backward(
    glu: Glu,
    grad_y: Tensor,
    x: QuantizedTensor,
    rowwise: QuantFormat,
    columnwise: QuantFormat,
    row_scale: Tensor | None,
    backend: str,
) -> Iterator[list[Tensor]]:
    for size in x.shape:
        require_within("glu_backward_quantize", "the length of an axis", size, MAX_EXTENT - 1)
    results = (rowwise, x.shape), (columnwise, x.shape), (columnwise, tuple(grad_y.shape))
    buffers = [buffer for format, shape in results for buffer in casts.empty(grad_y, format, shape).buffers()]
    dots = None if row_scale is None else casts.new_row_dots(grad_y, *grad_y.shape)
    yield buffers if dots is None else [*buffers, dots]
    casts.launch_glu_backward(glu, grad_y, x, (rowwise, columnwise, columnwise), row_scale, buffers, dots, backend)


def _has_blocks(format: QuantFormat, down: bool) -> bool:
    wanted = ("e4m3", "float32", (_BLOCK, 1) if down else (1, _BLOCK), down)
    return (format.element, format.scale_type, format.block, format.transposed_data) == wanted


def _refusal(x_format: QuantFormat, rowwise: QuantFormat, columnwise: QuantFormat, width: int, glu: Glu) -> str:
    """Why the kernel does not take such a call, or nothing."""
    if not _has_blocks(x_format, down=False):
        return f"preactivation has the format {x_format}, expected E4M3 with float32 scales in blocks of 1 x 128"
    for name, format, down in (("rowwise", rowwise, False), ("columnwise", columnwise, True)):
        if not _has_blocks(format, down) or format.square or format.rule not in ("amax", "ceil"):
            blocks = "128 x 1 with transposed_data" if down else "1 x 128"
            return (
                f"{name} is {format}, expected E4M3 with float32 scales in blocks of {blocks}, the amax or ceil"
                " rule and no square"
            )
    if width % _BLOCK != 0:
        return f"the gate has {width} columns, expected a multiple of {_BLOCK}"
    return "glu is interleaved, expected all gate columns first" if glu.interleaved else ""


def fuses_glu_backward(
    preactivation_format: str | QuantFormat,
    rowwise: str | QuantFormat,
    columnwise: str | QuantFormat,
    width: int,
    glu: Glu = PLAIN_SWIGLU,
) -> bool:
    """Whether `glu_backward` takes these formats, for a gate of `width` columns."""
    op = "fuses_glu_backward"
    x_format = resolve(op, "preactivation_format", preactivation_format)
    rowwise, columnwise = resolve(op, "rowwise", rowwise), resolve(op, "columnwise", columnwise)
    return not _refusal(x_format, rowwise, columnwise, width, glu)


def glu_backward(
    preactivation: QuantizedTensor,
    grad_y: Tensor,
    rowwise: str | QuantFormat,
    columnwise: str | QuantFormat,
    *,
    row_scale: Tensor | None = None,
    glu: Glu = PLAIN_SWIGLU,
    backend: str | None = None,
) -> GluGradients:
    """The backward pass of `row_scale * glu(preactivation)`, from `[R, 2n]` and a bfloat16 `grad_y` `[R, n]`.

    The preactivation's gradient comes in both formats, and the forward result in `columnwise`. Each is rounded to
    bfloat16 before its cast. With `row_scale`, float32 `[R]`, `row_dots` is float32 `[R, n / 128]`, and its sum
    over a row is that scale's gradient. `fuses_glu_backward` says which formats are taken.
    """
    op = "glu_backward"
    require_type(op, "preactivation", preactivation, QuantizedTensor, "a QuantizedTensor")
    require_type(op, "glu", glu, Glu, "a Glu")
    require_tensors(op, grad_y=grad_y)
    require_optional_tensors(op, row_scale=row_scale)
    rowwise, columnwise = resolve(op, "rowwise", rowwise), resolve(op, "columnwise", columnwise)
    shape = preactivation.shape
    if refusal := _refusal(preactivation.format, rowwise, columnwise, shape[-1] // 2, glu):
        raise ValueError(f"{op}: {refusal}")
    y_shape = (*shape[:-1], shape[-1] // 2)
    require_shape(op, "grad_y", grad_y.shape, y_shape)
    outputs = _backward(glu, as_matrix(grad_y), preactivation, rowwise, columnwise, row_scale, backend or "")
    return GluGradients(
        QuantizedTensor(rowwise, shape, *outputs[0:2]),
        QuantizedTensor(columnwise, shape, *outputs[2:4]),
        QuantizedTensor(columnwise, y_shape, *outputs[4:6]),
        None if row_scale is None else outputs[6],
    )
