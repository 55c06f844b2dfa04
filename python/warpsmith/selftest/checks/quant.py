"""The casts, their front steps and their backward passes, byte for byte."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpsmith import quant
from warpsmith.ops.glu import PLAIN_SWIGLU
from warpsmith.quant import QuantFormat
from warpsmith.reference import codecs
from warpsmith.reference import quant as oracle
from warpsmith.selftest.checks.drawn_case import Checks
from warpsmith.selftest.compare import Tensors
from warpsmith.selftest.oracles import quant as casts
from warpsmith.selftest.oracles import quant_glu, quant_swiglu
from warpsmith.selftest.stage import Stage

_SIDES = (1, 1, 16, 32, 64, 128)


def _any_format(stage: Stage) -> QuantFormat:
    """Any mix of choices that the library accepts, but for NVFP4's, which the named formats have."""
    while True:
        block = (stage.pick(*_SIDES), stage.pick(*_SIDES))
        choices: dict[str, Any] = {
            "element": stage.pick("e4m3", "e5m2", "e2m1", "e5m6"),
            "block": stage.pick(*[block] * 6, (1, "whole"), ("whole", 1)),
            "rule": stage.pick("amax", "ceil", "mx", "floor"),
            "scale_type": stage.pick("float32", "e8m0"),
            "layout": stage.pick("row", "column", "packed", "padded", "swizzled"),
            "amax_floor": stage.pick(None, None, 0.25),
        }
        choices |= {flag: stage.chance(0.3) for flag in ("transposed_data", "transposed_scales", "square")}
        for format in casts.valid_formats(**{name: [value] for name, value in choices.items()}):
            return format


def _format(stage: Stage) -> QuantFormat:
    return stage.pick(*casts.FORMATS.values()) if stage.tidy or stage.chance() else _any_format(stage)


def _shape(stage: Stage, *formats: QuantFormat) -> tuple[int, int]:
    rows, columns = stage.width(300), stage.width(400)
    if stage.chance(0.1):
        rows, columns = stage.pick((3, 7168), (2, 32776), (7168, 3), (1168, 128))
    stage.note(formats=" and ".join(map(str, formats)))
    return casts.fitting_rows(rows, *formats), columns


def _targets(stage: Stage) -> Sequence[QuantFormat]:
    """Those that may follow a front step."""
    return stage.pick(
        *casts.STEP_TARGETS.values(), (casts.FP8_ROWS, casts.FP8_COLUMNS), (casts.FP8_COLUMNS,), (casts.FP8_TILES,)
    )


def _quantize(stage: Stage) -> None:
    if stage.chance(0.35):
        formats: Sequence[QuantFormat] = stage.pick(*casts.PAIRS.values(), (casts.FP8_ROWS, casts.FP8_COLUMNS))
    else:
        formats = [_format(stage)]
    x = casts.sample(*_shape(stage, *formats), *formats, dtype=stage.dtype)
    if x.numel() and stage.chance(0.15):
        x.view(-1)[torch.randint(x.numel(), (3,))] = stage.pick(torch.nan, torch.inf, -torch.inf)
    casts.check_cast(stage.place("x", stage.broadcast(x)), *formats)


def _requantize(stage: Stage) -> None:
    """From gathered rows, from quantized values, or both."""
    formats = _targets(stage)
    rows, columns = _shape(stage, *formats)
    x: Any = casts.sample(rows, columns, *formats, dtype=stage.dtype)
    values, steps = casts.array(x), {}
    if decodes := stage.chance(0.6):
        # Only under scales that are powers of two are a Hadamard transform's sums exact.
        fp8 = casts.FORMATS["fp8-packed"] if any(format.hadamard for format in formats) else casts.FP8_ROWS
        x, values = casts.quantized(x, stage.pick(fp8, *map(casts.preset, ("mxfp8", "mxfp4"))))
    if not decodes or stage.chance():
        gather = torch.randint(-2, rows, (casts.fitting_rows(stage.width(2 * rows + 1), *formats),)).int()
        values, steps = oracle.gather(values, gather.numpy()), {"gather": stage.place("gather", gather)}
    casts.check_cast(stage.place("x", x), *formats, values=values, **steps)


def _lossless(stage: Stage) -> None:
    source, format = stage.pick(*casts.LOSSLESS_CASES.values())
    cast = casts.fp4_source(_shape(stage, format), source)
    result = stage.on_device(quant.quantize)(casts.from_oracle(cast, "cpu"), format)
    casts.assert_cast(result, oracle.cast_losslessly(cast, format))


def _routed(stage: Stage, rows: int) -> Tensors:
    tensors = quant_swiglu.routed(rows, "cpu") if stage.chance() else {}
    return {name: stage.place(name, tensor) for name, tensor in tensors.items()}


def _limit(stage: Stage) -> float | None:
    stage.note(limit=(limit := stage.pick(None, quant_swiglu.LIMIT)))
    return limit


def _swiglu_quantize(stage: Stage) -> None:
    formats = _targets(stage)
    rows, width = _shape(stage, *formats)
    x = stage.place("x", quant_swiglu.saturated(rows, width, "cpu", stage.dtype))
    quant_swiglu.check_forward(x, formats, _limit(stage), None, **_routed(stage, rows))


def _dequantize(stage: Stage) -> None:
    format = _format(stage)
    cast = oracle.cast(casts.array(casts.sample(*_shape(stage, format), format)), format, state=casts.STATE)
    casts.assert_decodes(stage.place("x", casts.from_oracle(cast, "cpu")), cast, stage.dtype)


def _swiglu_backward(stage: Stage) -> None:
    name = stage.pick(None, *quant_swiglu.BACKWARD_FORMATS)
    format = None if name is None else casts.FORMATS[name]
    rows, width = _shape(stage, *[format] if format else [])
    kept = casts.FORMATS[stage.pick("fp8", "fp8-packed", "fp8_128x128", "mxfp8-swizzled")]
    x, values = casts.quantized(quant_swiglu.saturated(rows, width, "cpu"), kept)
    grad_y = stage.place("grad_y", stage.broadcast(casts.sample(rows, width, dtype=stage.dtype)))
    quant_swiglu.check_backward(stage.place("x", x), values, grad_y, format, _limit(stage), _routed(stage, rows))


def _glu_backward(stage: Stage) -> None:
    choices = {"rule": stage.pick("amax", "ceil"), "layout": stage.pick("row", "column")}
    rowwise, columnwise = (format.replace(**choices) for format in (casts.FP8_ROWS, casts.FP8_COLUMNS))
    x, values, grad_y, row_scale = quant_glu.inputs_of(stage.width(300), 128 * stage.size(3), "cpu", rowwise)
    scale: Tensor | None = stage.place("row_scale", stage.pick(row_scale, row_scale, None))
    glu = stage.place("glu", stage.pick(PLAIN_SWIGLU, quant_glu.CLAMPED, *quant_glu.GELUS))
    quant_glu.check(stage.place("x", x), values, stage.place("grad_y", grad_y), scale, rowwise, columnwise, glu)


def _random(stage: Stage) -> None:
    state, draws = torch.randint(-(2**63), 2**63 - 1, (stage.size(3000), 3)), stage.size(5, 1)
    key, subsequence, offset = state.numpy().view(np.uint64).T[..., None]
    words = codecs.philox(key, subsequence, offset + np.arange(draws, dtype=np.uint64))
    actual = stage.on_device(quant.philox)(state, draws)
    casts.assert_same(actual, words.view(np.int32).reshape(len(state), 4 * draws), "philox")
    x = 3 * torch.randn(stage.size(70_000))
    random = torch.randint(256, x.shape, dtype=torch.uint8)
    codes = stage.on_device(quant.round_stochastically)(x, random)
    casts.assert_same(codes, codecs.encode_stochastically(x.numpy(), random.numpy()), "round_stochastically")


CHECKS: Checks = {
    "quantize": {
        "quantize": _quantize,
        "requantize": _requantize,
        "quantize_losslessly": _lossless,
        "swiglu_quantize": _swiglu_quantize,
    },
    "dequantize": {"dequantize": _dequantize},
    "swiglu_backward_quantize": {"swiglu_backward_quantize": _swiglu_backward},
    "glu_backward_quantize": {"glu_backward_quantize": _glu_backward},
    "quant_random": {"quant_random": _random},
}
