"""Casting to a block-scaled format."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_optional_tensors, require_rank, require_shape, require_type
from warpsmith.quant import buffers
from warpsmith.quant.casts import NO_SWIGLU, SwigluStep
from warpsmith.quant.format import QuantFormat, parse, resolve
from warpsmith.quant.operators import AMAX, CODES, SCALES, Cast, quantize_into_op, quantize_op
from warpsmith.quant.stochastic import fresh_state
from warpsmith.quant.tensor import QuantizedTensor


class Swiglu(NamedTuple):
    """Casts `silu(gate) * up * weight` in place of `x = [gate | up]`."""

    limit: float | None = None  # The gate is clamped to at most this, and `up` to this magnitude.
    slots: Tensor | None = None  # int32 [M]: a flat index into `weights`, or negative for a weight of 0.
    weights: Tensor | None = None  # float32 [T, K].
    experts: Tensor | None = None  # int32 [M]. A row whose entry is negative is not read, and gives zeros.
    clamp_counts: Tensor | None = None  # int64 [3]: gains the numbers of gate > limit, up > limit and up < -limit.
    round_to_bfloat16: bool | None = None  # By default, if the first format's blocks run down the columns.


def checked_limit(op: str, limit: float | None) -> float:
    if limit is None:
        return math.inf
    require_type(op, "limit", limit, (int, float), "a number or None")
    return limit


def _step(op: str, swiglu: Swiglu, format: QuantFormat) -> SwigluStep:
    require_type(op, "swiglu", swiglu, Swiglu, "a ws.quant.Swiglu or None")
    limit, slots, weights, experts, clamp_counts, rounds = swiglu
    require_optional_tensors(op, slots=slots, weights=weights, experts=experts, clamp_counts=clamp_counts)
    rounds = format.block[1] == 1 if rounds is None else bool(rounds)
    return SwigluStep(True, checked_limit(op, limit), rounds, slots, weights, experts)


def _given_amax(op: str, amax: Tensor | None, format: QuantFormat) -> Tensor | None:
    if amax is None:
        return None
    require_type(op, "amax", amax, Tensor, "a tensor or None")
    if format.rule != "nvfp4":
        raise ValueError(f"{op}: amax is given, expected None for the rule '{format.rule}'")
    return amax.flatten().contiguous()


def _prepare(
    op: str,
    x: Tensor | QuantizedTensor,
    formats: Sequence[QuantFormat],
    gather: Tensor | None,
    swiglu: Swiglu | None,
    backend: str | None,
    scales: Tensor | None = None,
    amax: Sequence[Tensor | None] = (None, None),
    random_state: Tensor | None = None,
) -> tuple[tuple[int, ...], Cast]:
    """The shape of the result, and the call."""
    require_optional_tensors(op, gather=gather, scales=scales, random_state=random_state)
    require_type(op, "x", x, (Tensor, QuantizedTensor), "a tensor or a QuantizedTensor")
    if isinstance(x, QuantizedTensor) and x.format.hadamard:
        x = x.dequantize(backend=backend)
    shape, step = tuple(x.shape), NO_SWIGLU
    if not shape:
        raise ValueError(f"{op}: x has shape [], expected rank 1 or more")
    if gather is not None:
        require_rank(op, "gather", gather, 1)
        shape = (gather.shape[0], shape[-1])
    if swiglu is not None:
        step = _step(op, swiglu, formats[0])
        if shape[-1] % 2:
            raise ValueError(f"{op}: x has {shape[-1]} columns, expected an even number for [gate | up]")
        shape = (*shape[:-1], shape[-1] // 2)
    rows, columns = buffers.as_matrix(shape)
    if scales is not None:
        if amax[0] is None and formats[0].rule == "nvfp4":
            raise ValueError(f"{op}: amax is None, expected the one that the given scales were made with")
        scales = buffers.flatten_scales(op, scales, formats[0], rows, columns)
    if random_state is None and (formats[0].stochastic or formats[-1].stochastic):
        random_state = fresh_state(x.device)
    given = scales, _given_amax(op, amax[0], formats[0]), _given_amax(op, amax[1], formats[-1])
    texts = [format.text for format in formats]
    return shape, Cast(x, gather, step, rows, columns, texts, *given, random_state, backend or "")


def _cast(
    op: str,
    formats: Sequence[QuantFormat],
    shape: tuple[int, ...],
    call: Cast,
    swiglu: Swiglu | None,
    out: Sequence[QuantizedTensor] | None,
    skip: Tensor | None,
) -> Sequence[QuantizedTensor]:
    clamp_counts = None if swiglu is None else swiglu.clamp_counts
    if out is None:
        if skip is not None:
            raise ValueError(f"{op}: skip is given without out, expected an out to leave as it is")
        if clamp_counts is None:
            made = quantize_op(call, CODES)
            split = 3 if formats[0].rule == "nvfp4" else 2
            parts = made[:split], made[split:]
            return [QuantizedTensor(format, shape, *parts[index]) for index, format in enumerate(formats)]
        out = [QuantizedTensor.empty(shape, format, device=call.x.device) for format in formats]
    require_optional_tensors(op, skip=skip)
    for target, format in zip(out, formats, strict=True):
        require_type(op, "out", target, QuantizedTensor, "a QuantizedTensor")
        require_shape(op, "out", target.shape, shape)
        if target.format.text != format.text:
            raise ValueError(f"{op}: out has format {target.format}, expected {format}")
    quantize_into_op(call, [buffer for target in out for buffer in target.buffers()], clamp_counts, skip)
    return out


def quantize(
    x: Tensor | QuantizedTensor,
    format: str | QuantFormat,
    *,
    gather: Tensor | None = None,
    swiglu: Swiglu | None = None,
    scales: Tensor | None = None,
    amax: Tensor | None = None,
    random_state: Tensor | None = None,
    out: QuantizedTensor | None = None,
    skip: Tensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    """Casts `x` `[..., K]`, which may be quantized already, to a preset or a `QuantFormat`. There is no gradient.

    - `gather`, int32 `[P]`: the row of `x` that each row of the result is, or negative for zeros.
    - `swiglu`: casts the activation of `x = [gate | up]`.
    - `scales`, `amax`: used in place of those that `x` would give.
    - `random_state`, int64 `[2]`: the key and offset of stochastic rounding. PyTorch's generator draws the default.
    - `skip`, one float32: if it holds 1 when the kernel runs, `out` is left as it is.
    """
    op = "quantize"
    formats = (resolve(op, "format", format),)
    shape, call = _prepare(op, x, formats, gather, swiglu, backend, scales, (amax, None), random_state)
    return _cast(op, formats, shape, call, swiglu, None if out is None else (out,), skip)[0]


@functools.lru_cache(maxsize=1024)
def _columnwise(text: str) -> QuantFormat:
    return parse(text).columnwise()


def _both(op: str, format: str | QuantFormat, second: str | QuantFormat | None) -> tuple[QuantFormat, QuantFormat]:
    format = resolve(op, "format", format)
    if second is not None:
        return format, resolve(op, "second", second)
    return format, format.columnwise() if torch.compiler.is_dynamo_compiling() else _columnwise(format.text)


def _require_pair(op: str, name: str, pair: Any) -> None:
    require_type(op, name, pair, (tuple, list), "a pair")
    if len(pair) != 2 or (pair[0] is None) != (pair[1] is None):
        raise ValueError(f"{op}: {name} has {sum(item is not None for item in pair)} items, expected 2")


def quantize_both(
    x: Tensor | QuantizedTensor,
    format: str | QuantFormat,
    second: str | QuantFormat | None = None,
    *,
    gather: Tensor | None = None,
    swiglu: Swiglu | None = None,
    amax: Tensor | tuple[Tensor, Tensor] | None = None,
    random_state: Tensor | None = None,
    out: tuple[QuantizedTensor, QuantizedTensor] | None = None,
    skip: Tensor | None = None,
    backend: str | None = None,
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Two casts from one read of `x`. `second` defaults to `format.columnwise()`. See `quantize`."""
    op = "quantize_both"
    formats = _both(op, format, second)
    amaxes = (amax, amax) if amax is None or isinstance(amax, Tensor) else amax
    _require_pair(op, "amax", amaxes)
    if out is not None:
        _require_pair(op, "out", out)
    shape, call = _prepare(op, x, formats, gather, swiglu, backend, None, amaxes, random_state)
    results = _cast(op, formats, shape, call, swiglu, out, skip)
    return results[0], results[1]


def _statistics(op: str, first: int, call: Cast, swiglu: Swiglu | None) -> list[Tensor]:
    if swiglu is not None and swiglu.clamp_counts is not None:
        raise ValueError(f"{op}: clamp_counts is given, expected None, since the cast itself counts")
    return quantize_op(call, first)


def _nearest(format: QuantFormat) -> QuantFormat:
    """The same scales, with no draw from PyTorch's generator."""
    return format.replace(stochastic=False) if format.stochastic else format


def compute_scales(
    x: Tensor | QuantizedTensor,
    format: str | QuantFormat,
    *,
    gather: Tensor | None = None,
    swiglu: Swiglu | None = None,
    amax: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`quantize(...).scales`, with no codes written."""
    op = "compute_scales"
    format = _nearest(resolve(op, "format", format))
    _, call = _prepare(op, x, (format,), gather, swiglu, backend, None, (amax, None))
    return buffers.view_scales(_statistics(op, SCALES, call, swiglu)[0], format, call.rows, call.columns)


def _compute_amax(op: str, x: Any, formats: Sequence[QuantFormat], **options: Any) -> list[Tensor]:
    for format in formats:
        if format.rule != "nvfp4":
            raise ValueError(f"{op}: the rule is '{format.rule}', expected 'nvfp4', which alone has an amax")
    _, call = _prepare(op, x, [_nearest(format) for format in formats], **options)
    return _statistics(op, AMAX, call, options["swiglu"])


def compute_amax(
    x: Tensor | QuantizedTensor,
    format: str | QuantFormat = "nvfp4",
    *,
    gather: Tensor | None = None,
    swiglu: Swiglu | None = None,
    backend: str | None = None,
) -> Tensor:
    """`quantize(...).amax` alone, to take the largest over ranks and then give to `quantize`."""
    op = "compute_amax"
    return _compute_amax(op, x, (resolve(op, "format", format),), gather=gather, swiglu=swiglu, backend=backend)[0]


def compute_amax_both(
    x: Tensor | QuantizedTensor,
    format: str | QuantFormat = "nvfp4",
    second: str | QuantFormat | None = None,
    *,
    gather: Tensor | None = None,
    swiglu: Swiglu | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The `amax` of each result of `quantize_both`, from one read of `x`."""
    op = "compute_amax_both"
    results = _compute_amax(op, x, _both(op, format, second), gather=gather, swiglu=swiglu, backend=backend)
    return results[0], results[1]
