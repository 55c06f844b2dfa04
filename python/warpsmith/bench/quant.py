"""Times the casts, cast-back and transpose against a copy of their least traffic."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from warpsmith import quant, transpose
from warpsmith.bench import casts, tilekernels
from warpsmith.bench.peers import torch_peers
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import Trial
from warpsmith.quant import PRESETS, QuantFormat, QuantizedTensor

SHAPE, SMALL_SHAPE = (16384, 7168), (256, 512)
_BATCHES, _TOP = 8, 8
# The most that a decoded row may be off, by norm: half a step of the element, or what E2M1 leaves of normal values.
_ERROR_LIMITS = {"e4m3": 2**-4, "e5m6": 2**-7, "e2m1": 0.2}

_FP8, _MXFP8, _NVFP4 = PRESETS["fp8"], PRESETS["mxfp8"], PRESETS["nvfp4"]
_COLUMNS, _TRANSPOSED = _FP8.columnwise(), _FP8.columnwise(transposed_data=True)
_STOCHASTIC = _NVFP4.replace(stochastic=True)

# What comes before a cast.
_Step = Literal["swiglu", "gather", "decode"] | None


class _Race(NamedTuple):
    dispatched_as: str
    traffic_bytes: int
    contenders: list[Contender]
    oracle: Callable[[], Any]
    error_limit: float | None


def _torch_contenders(
    setting: Setting, expression: Callable[..., Any], inputs: Sequence[Tensor], converted: Callable[[Any], Any]
) -> list[Contender]:
    peers = torch_peers(expression, setting.peers)
    return [Contender(name, functools.partial(peer, *inputs), converted=converted) for name, peer in peers.items()]


def _decoded_expression(parts: Sequence[Tensor], format: QuantFormat, shape: tuple[int, ...]) -> Tensor:
    """The values in what `casts.cast` returned."""
    codes, scales, *amax = parts
    scales = scales if format.scale_type == "float32" else scales.view(torch.uint8)
    return QuantizedTensor(format, shape, codes.view(torch.uint8), scales, *amax).dequantize()


def _decoded_pair(pair: tuple[Tensor, Tensor], format: QuantFormat) -> Tensor:
    return QuantizedTensor.from_parts(*pair, format).dequantize()


def _cast(x: Tensor, setting: Setting, formats: Sequence[QuantFormat], step: _Step) -> _Race:
    source: Tensor | QuantizedTensor = quant.quantize(x, _FP8) if step == "decode" else x
    gather = torch.randperm(len(x), dtype=torch.int32, device=x.device) if step == "gather" else None
    inputs = source.buffers() if isinstance(source, QuantizedTensor) else [x] if gather is None else [x, gather]
    steps: dict[_Step, Callable[..., Tensor]] = {
        None: lambda x: x,
        "swiglu": casts.swiglu,
        "gather": lambda x, rows: x[rows],
        "decode": functools.partial(casts.cast_back, _FP8),
    }
    before = steps[step]
    options: dict[str, Any] = {"gather": gather, "swiglu": quant.Swiglu() if step == "swiglu" else None}
    if formats[0].stochastic:
        options["random_state"] = torch.randint(2**62, (2,), device=x.device)

    def ours() -> Sequence[QuantizedTensor]:
        if len(formats) == 1:
            return [quant.quantize(source, formats[0], **options)]
        return quant.quantize_both(source, *formats, **options)

    def expression(*inputs: Tensor) -> list[tuple[Tensor, ...]]:
        values = before(*inputs)
        return [casts.cast(values, format) for format in formats]

    results = ours()
    shape, reads = results[0].shape, 2 if formats[0].rule == "nvfp4" else 1
    traffic = reads * sum(tensor.nbytes for tensor in inputs) + sum(result.nbytes for result in results)
    contenders = [
        Contender("warpsmith", ours, converted=lambda results: [result.dequantize() for result in results]),
        *_torch_contenders(
            setting,
            expression,
            inputs,
            lambda made: [_decoded_expression(*pair, shape) for pair in zip(made, formats, strict=True)],
        ),
    ]
    if "tilekernels" in setting.peers and len(formats) == 1 and (theirs := tilekernels.nearest_format(formats[0])):
        run = tilekernels.cast(source, theirs, gather, step == "swiglu")
        contenders.append(Contender("tilekernels", run, converted=lambda pair: _decoded_pair(pair, theirs)))
    limit = _ERROR_LIMITS[formats[0].element]
    return _Race("quantize", traffic, contenders, lambda: [before(*inputs).float()] * len(formats), limit)


def _cast_back(x: Tensor, setting: Setting, format: QuantFormat) -> _Race:
    source = quant.quantize(x, format)

    def expression(*buffers: Tensor) -> Tensor:
        return casts.cast_back(format, *buffers).to(setting.dtype)

    contenders = [
        Contender("warpsmith", functools.partial(source.dequantize, setting.dtype)),
        *_torch_contenders(setting, expression, source.buffers(), Tensor.float),
    ]
    if "tilekernels" in setting.peers and (run := tilekernels.cast_back(source)):
        contenders.append(Contender("tilekernels", run))
    return _Race("dequantize", source.nbytes + x.nbytes, contenders, x.float, _ERROR_LIMITS[format.element])


def _swiglu_backward(x: Tensor, setting: Setting) -> _Race:
    source, grad_y = quant.quantize(x, _FP8), setting.random(len(x), x.shape[1] // 2)
    slots = torch.randperm(len(x), dtype=torch.int32, device=x.device)
    weights = torch.rand(len(x) // _TOP, _TOP, device=x.device) + 0.5
    inputs = [*source.buffers(), grad_y, slots, weights]

    def exact(codes: Tensor, scales: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        y, grad_x, grad_weights = casts.swiglu_backward(casts.cast_back(_FP8, codes, scales), *rest)
        return y, grad_x, grad_x, grad_weights

    def expression(*inputs: Tensor) -> tuple[Any, ...]:
        y, grad_x, _, grad_weights = exact(*inputs)
        return y.to(setting.dtype), grad_x.to(setting.dtype), casts.cast(grad_x, _FP8), grad_weights

    def third(decode: Callable[[Any], Tensor]) -> Callable[[Any], Any]:
        return lambda made: (*made[:2], decode(made[2]), made[3])

    ours = functools.partial(quant.swiglu_backward, source, grad_y, _FP8, slots=slots, weights=weights)
    traffic = sum(tensor.nbytes for tensor in (*inputs, *ours()) if tensor is not None)
    contenders = [
        Contender("warpsmith", ours, converted=third(QuantizedTensor.dequantize)),
        *_torch_contenders(
            setting, expression, inputs, third(lambda made: _decoded_expression(made, _FP8, x.shape))
        ),
    ]
    if "tilekernels" in setting.peers:
        operands = (source.data, source.scales), grad_y, weights, slots, slots.argsort().int().view(weights.shape)
        run = tilekernels.kernel("swiglu_backward_and_per_token_cast", *operands, _FP8.block[1])
        contenders.append(
            Contender("tilekernels", run, converted=lambda m: (m[0], m[2], _decoded_pair(m[1], _FP8), m[3]))
        )
    return _Race("swiglu_backward_quantize", traffic, contenders, lambda: exact(*inputs), _ERROR_LIMITS["e4m3"])


def _transpose(x: Tensor, setting: Setting, dtype: torch.dtype | None = None, batches: int = 1) -> _Race:
    x = x.to(dtype or x.dtype).view(batches, -1, x.shape[1])

    def expression(x: Tensor) -> Tensor:
        return x.mT.contiguous()

    def as_bytes(y: Tensor) -> Tensor:
        return y.view(torch.uint8)

    contenders = [
        Contender("warpsmith", functools.partial(transpose, x), converted=as_bytes),
        *_torch_contenders(setting, expression, [x], as_bytes),
    ]
    if "tilekernels" in setting.peers:
        contenders.append(Contender("tilekernels", tilekernels.kernel("batched_transpose", x), converted=as_bytes))
    return _Race("transpose", 2 * x.nbytes, contenders, lambda: as_bytes(expression(x)), None)


_Prepare = Callable[[Tensor, Setting], _Race]


def _to(*formats: QuantFormat, step: _Step = None) -> _Prepare:
    return functools.partial(_cast, formats=formats, step=step)


_PRESETS = ("fp8", "mxfp8", "mxfp4", "nvfp4", "e5m6")
CASTS: dict[str, _Prepare] = {
    **{name: _to(PRESETS[name]) for name in (*_PRESETS, "fp8_128x128")},
    "fp8_128x1": _to(_COLUMNS),
    "fp8_128x1_transposed": _to(_TRANSPOSED),
    "mxfp8_swizzled": _to(_MXFP8.replace(layout="swizzled")),
    "mxfp8_both": _to(_MXFP8, _MXFP8.columnwise()),
    "nvfp4_both": _to(_NVFP4, _NVFP4.columnwise()),
    "nvfp4_hadamard_stochastic": _to(_STOCHASTIC, _STOCHASTIC.columnwise(hadamard=True)),
    "requantize": _to(_COLUMNS, step="decode"),
    "gather": _to(_COLUMNS, step="gather"),
    "swiglu": _to(_FP8, step="swiglu"),
    "swiglu_transposed": _to(_TRANSPOSED, step="swiglu"),
    "swiglu_backward": _swiglu_backward,
    **{f"back_{name}": functools.partial(_cast_back, format=PRESETS[name]) for name in _PRESETS},
    "transpose": _transpose,
    "transpose_fp8": functools.partial(_transpose, dtype=torch.float8_e4m3fn),
    "transpose_fp32": functools.partial(_transpose, dtype=torch.float32),
    "transpose_batched": functools.partial(_transpose, batches=_BATCHES),
}


def time_cast(name: str, shape: tuple[int, int], setting: Setting) -> Iterator[list[Record]]:
    race = CASTS[name](setting.random(*shape), setting)
    trial = Trial(name, shape, setting, race.dispatched_as, race.traffic_bytes, error_limit=race.error_limit)
    return trial.run(race.contenders, race.oracle)
