"""Casts as plain functions, for use inside an operator's kernel, where `quantize` would cost more than its work.

Given fake or meta tensors they only allocate.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import is_fake
from warpsmith.ops.glu import Glu, glu_options
from warpsmith.quant.buffers import buffer_specs
from warpsmith.quant.format import QuantFormat, parse
from warpsmith.quant.tensor import QuantizedTensor

ROW_DOT_COLUMNS: int = native.row_dot_columns()


class Target(NamedTuple):
    """What a cast writes. It is absent if it has no format's key."""

    format: str | None = None
    data: Tensor | None = None
    scales: Tensor | None = None
    amax: Tensor | None = None

    @staticmethod
    def of(out: QuantizedTensor | None) -> "Target":
        return _NO_TARGET if out is None else Target(out.format.key, out.codes, out.scale_buffer, out.amax)


class SwigluStep(NamedTuple):
    """As `quant.hpp` describes it."""

    applies: bool = False
    limit: float = math.inf
    round_to_bfloat16: bool = False
    slots: Tensor | None = None
    weights: Tensor | None = None
    experts: Tensor | None = None


_NO_TARGET, NO_SWIGLU = Target(), SwigluStep()


def launch_cast(
    x: Tensor | QuantizedTensor,
    shape: tuple[int, ...],
    first: Target,
    second: Target = _NO_TARGET,
    *,
    gather: Tensor | None = None,
    swiglu: SwigluStep = NO_SWIGLU,
    clamp_counts: Tensor | None = None,
    random_state: Tensor | None = None,
    skip: Tensor | None = None,
    given: tuple[bool, bool] = (False, False),
    backend: str = "",
) -> None:
    """Casts the matrix `x`. `given` says whether the targets' scales, and their amax, are to be read."""
    if isinstance(x, Tensor):
        source: Any = x, None, *x.shape, None, None
    else:
        source = x.codes, x.format.key, *x.shape, x.scale_buffer, x.amax
    native.quantize(
        *source, gather, *swiglu, clamp_counts, *shape, *first, *second, random_state, skip, *given, backend
    )


@functools.lru_cache(maxsize=4096)
def _specs(format: str, shape: tuple[int, int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return buffer_specs(parse(format), *shape)


def empty(
    beside: Tensor, format: QuantFormat, shape: tuple[int, ...], codes: Tensor | None = None
) -> QuantizedTensor:
    buffers = [] if codes is None else [codes]
    # Symbolic sizes have no hash.
    specs = buffer_specs(format, *shape) if is_fake(beside) else _specs(format.text, shape)
    for size, dtype in specs[len(buffers) :]:
        buffers.append(beside.new_empty(size, dtype=dtype))
    return QuantizedTensor(format, shape, *buffers)


def cast_into(
    x: Tensor | QuantizedTensor,
    out: Sequence[QuantizedTensor],
    gather: Tensor | None = None,
    random_state: Tensor | None = None,
) -> None:
    """Fills one or two casts."""
    first, second = out[0], out[1] if len(out) == 2 else None
    if is_fake(first.codes):
        return
    if second is not None and (first.amax is None) != (second.amax is None):  # No one kernel makes both.
        cast_into(x, [second], gather, random_state)
        second = None
    launch_cast(x, first.shape, Target.of(first), Target.of(second), gather=gather, random_state=random_state)


def cast(
    x: Tensor | QuantizedTensor,
    first: QuantFormat | None,
    second: QuantFormat | None = None,
    gather: Tensor | None = None,
    random_state: Tensor | None = None,
) -> list[Any]:
    """A matrix in two formats, from one read. A format that is None gives None."""
    beside = x if isinstance(x, Tensor) else x.codes
    shape = (x if gather is None else gather).shape[0], x.shape[1]
    results = [None if format is None else empty(beside, format, shape) for format in (first, second)]
    if made := [result for result in results if result is not None]:
        cast_into(x, made, gather, random_state)
    return results


def new_row_dots(beside: Tensor, rows: int, width: int) -> Tensor:
    """For a gated activation's backward pass: columns that sum to the gradient of each row's scale."""
    return beside.new_empty((rows, (width + ROW_DOT_COLUMNS - 1) // ROW_DOT_COLUMNS), dtype=torch.float32)


def launch_glu_backward(
    glu: Glu,
    grad_y: Tensor,
    preactivation: QuantizedTensor,
    formats: Sequence[QuantFormat],
    row_scale: Tensor | None,
    buffers: Sequence[Tensor | None],
    row_dots: Tensor | None,
    backend: str,
    floats: Sequence[Tensor | None] = (None, None),
) -> None:
    """`formats` and `buffers` are those of the three casts, and `floats` the gradient and the activation."""
    x = preactivation.format.key, *preactivation.shape, preactivation.codes, preactivation.scale_buffer
    tensors = *x, grad_y, row_scale, formats[0].key, formats[1].key, *buffers, row_dots
    is_plain = glu.is_silu and formats[2].text == formats[1].text
    if is_plain and all(each is not None for each in buffers) and all(each is None for each in floats):
        native.glu_backward_quantize(*tensors, glu.interleaved, glu.alpha, glu.limit, glu.up_offset, backend)
    else:
        native.any_glu_backward_quantize(*tensors, formats[2].key, *floats, *glu_options(glu), backend)


def glu_backward_cast(
    glu: Glu,
    grad_y: Tensor,
    preactivation: QuantizedTensor,
    formats: Sequence[QuantFormat],
    row_scale: Tensor | None,
    *,
    columnwise: tuple[bool, bool],
    floats: tuple[bool, bool],
    dots: bool,
    may_overwrite: bool,
) -> tuple[QuantizedTensor, list[Any], list[Any], Tensor | None]:
    """As `quant.glu_backward`, with a third format for the activation. Returns the rowwise gradient, and those
    asked for of: the gradient and the activation `columnwise`, both as `floats`, and the rows' `dots`.

    With `may_overwrite`, the rowwise gradient's codes replace the preactivation's.
    """
    shapes = preactivation.shape, tuple(grad_y.shape)
    rowwise = empty(grad_y, formats[0], shapes[0], preactivation.codes if may_overwrite else None)
    pair = [
        empty(grad_y, format, shape) if wants else None
        for format, shape, wants in zip(formats[1:], shapes, columnwise, strict=True)
    ]
    plain = [grad_y.new_empty(shape) if wants else None for shape, wants in zip(shapes, floats, strict=True)]
    row_dots = new_row_dots(grad_y, *grad_y.shape) if dots else None
    if not is_fake(grad_y):
        buffers = [buffer for result in (rowwise, *pair) for buffer in Target.of(result)[1:3]]
        launch_glu_backward(glu, grad_y, preactivation, formats, row_scale, buffers, row_dots, "", plain)
    return rowwise, pair, plain, row_dots


def decode_into(x: QuantizedTensor, out: Tensor) -> Tensor:
    """Writes the values to a matrix with the lines of the data."""
    if not is_fake(out):
        native.dequantize(x.format.key, *x.operands()[1:], out, "")
    return out


def padding_gather(beside: Tensor, count: int, rows: int, pitch: int) -> Tensor | None:
    """The gather that fills each of `count` runs of `rows` up to `pitch` with zeros, if any is needed."""
    if not isinstance(rows, torch.SymInt) and rows == pitch:  # Comparing symbols would make a guard.
        return None
    index = torch.arange(count * rows, dtype=torch.int32, device=beside.device).view(count, rows)
    return F.pad(index, (0, pitch - rows), value=-1).view(-1)
