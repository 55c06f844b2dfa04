"""Inputs and formats for the casts, and comparing a result with the oracle's."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import warpsmith as ws
from warpsmith.quant import QuantFormat, QuantizedTensor
from warpsmith.reference import quant as oracle
from warpsmith.reference.codecs import E8M0_VALUES, Array
from warpsmith.selftest.compare import Device

preset = ws.QuantFormat.preset
STATE = (-0x123456789ABCDEF, 0x1FFFFFFF7)  # Both halves of the key and of the offset are in use.

# As FP8 matmuls take activations and gradients.
FP8_ROWS = preset("fp8", layout="column")
FP8_COLUMNS = preset("fp8", block=(128, 1), transposed_data=True)
FP8_TILES = preset("fp8_128x128").columnwise()

FORMATS = {
    **ws.quant.PRESETS,
    "fp8-column": preset("fp8", layout="column"),
    "fp8-packed": preset("fp8", rule="ceil", scale_type="e8m0", layout="packed"),
    "fp8-whole": preset("fp8", block=(1, "whole")),
    "fp8-channel": preset("fp8").columnwise(),
    "fp8-channel-transposed": preset("fp8", block=(32, 1), rule="ceil", transposed_data=True),
    "fp8-whole-channel": preset("fp8", block=("whole", 1), transposed_data=True),
    "fp8_128x128-transposed": FP8_TILES,
    "fp4-32x128": preset("fp8", element="e2m1", block=(32, 128)),
    "mxfp8-swizzled": preset("mxfp8", layout="swizzled"),
    "mxfp8-columns-padded": preset("mxfp8", layout="padded").columnwise(),
    "mxfp8-columns-swizzled": preset("mxfp8_e5m2", layout="swizzled").columnwise(),
    "mxfp8-square": preset("mxfp8", square=True),
    "mxfp4-columns": preset("mxfp4", layout="padded").columnwise(),
    "nvfp4-columns": preset("nvfp4", layout="swizzled").columnwise(),
    "nvfp4-square": preset("nvfp4", square=True, layout="padded"),
    "nvfp4-per-row": preset("nvfp4", amax_per_row=True),
    "nvfp4-per-column": preset("nvfp4", amax_per_row=True).columnwise(),
    "nvfp4-fast": preset("nvfp4", fast_math=True),
    "nvfp4-stochastic": preset("nvfp4", stochastic=True),
    "nvfp4-hadamard": preset("nvfp4", stochastic=True).columnwise(hadamard=True),
}


def _pair(format: QuantFormat, **changes: Any) -> tuple[QuantFormat, QuantFormat]:
    return format, format.columnwise(**changes)


PAIRS = {
    "fp8": _pair(preset("fp8"), transposed_data=True),
    "fp8_128x128": _pair(preset("fp8_128x128")),
    "mxfp8": _pair(preset("mxfp8", layout="swizzled")),
    "mxfp8-square": _pair(preset("mxfp8_e5m2", square=True, layout="padded")),
    "mxfp4": _pair(preset("mxfp4")),
    "e5m6": _pair(preset("e5m6")),
    "unlike": (preset("mxfp4_ceil"), preset("fp8", block=(64, 16), layout="column")),
    "nvfp4": _pair(preset("nvfp4", layout="swizzled")),
    "nvfp4-square": _pair(preset("nvfp4", square=True)),
    "nvfp4-per-row": _pair(preset("nvfp4", amax_per_row=True)),
    "nvfp4-fast": _pair(preset("nvfp4", fast_math=True)),
    "nvfp4-hadamard": _pair(preset("nvfp4", stochastic=True, layout="padded"), hadamard=True),
}

# A front step is tried before one format of each kind, and before pairs.
_KINDS = ("fp8", "fp8-whole", "fp8-channel", "fp8-channel-transposed", "fp8_128x128", "mxfp4", "e5m6", "nvfp4-fast")
STEP_TARGETS = {name: (FORMATS[name],) for name in _KINDS} | {
    f"both-{name}": PAIRS[name] for name in ("mxfp8", "nvfp4-per-row", "nvfp4-square", "nvfp4-hadamard")
}


def valid_formats(**choices: Any) -> Iterator[QuantFormat]:
    """Each combination of the choices that the library accepts."""
    for values in itertools.product(*choices.values()):
        try:
            yield ws.QuantFormat(**dict(zip(choices, values, strict=True)))
        except ValueError:
            continue


def fitting_rows(rows: int, *formats: QuantFormat) -> int:
    return -(-rows // 16) * 16 if any(format.hadamard for format in formats) else rows


def sample(
    rows: int, columns: int, *formats: QuantFormat, dtype: torch.dtype = torch.bfloat16, device: Device = "cpu"
) -> Tensor:
    """Rows and columns of unlike sizes, with zeros of both signs. For a Hadamard transform its sums are exact."""
    x = torch.randn(fitting_rows(rows, *formats), columns)
    x *= 2 ** (8 * torch.rand(len(x), 1) - 6) * 2 ** (8 * torch.rand(columns) - 6)
    x *= torch.rand_like(x) > 0.05
    x[3:4] = 0
    if any(format.hadamard for format in formats):
        x = (x * 1024).round() / 1024
    return x.to(dtype).to(device)


def array(tensor: Tensor) -> Array:
    """Floats as float32, and the small floats as their bytes."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor.float()
    return tensor.numpy()


def assert_same(actual: Any, expected: Any, name: str = "") -> None:
    """Bit for bit, except that all NaNs are alike."""
    actual, expected = (array(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in (actual, expected))
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, expected {expected.shape}"
    wrong = actual != expected
    if actual.dtype.kind == "f":
        wrong = (wrong | (np.signbit(actual) != np.signbit(expected))) & ~(np.isnan(actual) & np.isnan(expected))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} differ; {at} is {actual[at]}, not {expected[at]}"
        )


def assert_cast(actual: QuantizedTensor, expected: oracle.Cast) -> None:
    """Every byte of a QuantizedTensor, padding included, against the oracle's `Cast`."""
    assert actual.format == expected.format
    label = f"{actual.format} {list(actual.shape)}"
    assert (actual.amax is None) == (expected.amax is None)
    if expected.amax is not None:
        assert_same(actual.amax, expected.amax, f"{label} amax")
    assert_same(actual.scale_buffer, oracle.scale_buffer(expected), f"{label} scales")
    assert_same(actual.codes, oracle.data_bytes(expected), f"{label} codes")


def assert_same_cast(actual: QuantizedTensor, expected: QuantizedTensor) -> None:
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    for ours, theirs in zip(actual.buffers(), expected.buffers(), strict=True):
        assert_same(ours, theirs, str(actual))


def assert_decodes(actual: QuantizedTensor, expected: oracle.Cast, dtype: torch.dtype = torch.float32) -> None:
    wanted = torch.from_numpy(oracle.decode(expected, keep_hadamard=True)).to(dtype)
    y = actual.dequantize(dtype, keep_hadamard=True)
    assert y.dtype == dtype
    assert_same(y, wanted.reshape(actual.shape), f"{actual} decoded")


def from_oracle(cast: oracle.Cast, device: Device) -> QuantizedTensor:
    """A QuantizedTensor that no kernel of the library has made."""
    parts = oracle.data_bytes(cast), oracle.scale_buffer(cast), cast.amax
    tensors = (torch.from_numpy(part).to(device) for part in parts if part is not None)
    return ws.QuantizedTensor(cast.format, cast.codes.shape, *tensors)


def quantized(x: Tensor, format: QuantFormat) -> tuple[QuantizedTensor, Array]:
    """`x` as the oracle casts it, and the values that this holds."""
    source = oracle.cast(array(x), format, state=(1, 2))
    return from_oracle(source, x.device), oracle.decode(source)


def check_cast(
    x: Any, *formats: QuantFormat, values: Array = None, **steps: Any
) -> list[tuple[QuantizedTensor, oracle.Cast]]:
    """Casts to one format or two, checks each result, and returns them beside the oracle's.

    `values` is what the front steps should make of `x`.
    """
    state = torch.tensor(STATE, device=x.device) if any(format.stochastic for format in formats) else None
    if len(formats) == 1:
        results = [ws.quantize(x, *formats, random_state=state, **steps)]
    else:
        results = list(ws.quant.quantize_both(x, *formats, random_state=state, **steps))
    plain_bfloat16 = isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16 and "swiglu" not in steps
    if values is None:
        values = array(x).reshape(x.shape[:-1].numel(), x.shape[-1])
    expected = [oracle.cast(values, format, state=STATE, plain_bfloat16=plain_bfloat16) for format in formats]
    for result, wanted in zip(results, expected, strict=True):
        assert_cast(result, wanted)
    return list(zip(results, expected, strict=True))


LOSSLESS = ws.QuantFormat(rule="lossless", scale_type="e8m0")


LOSSLESS_CASES = {
    "1x128": (preset("mxfp4"), LOSSLESS),
    "1x32": (preset("mxfp4", layout="swizzled"), LOSSLESS.replace(block=(1, 32), layout="swizzled")),
    "32x32": (preset("mxfp4_ceil", layout="packed"), LOSSLESS.replace(block=(32, 32), scale_type="float32")),
    "128x128": (preset("mxfp4", scale_type="float32"), LOSSLESS.replace(block=(128, 128), layout="packed")),
    "from tiles": (preset("mxfp4", block=(32, 32)), LOSSLESS.replace(block=(128, 64), layout="column")),
    "to smaller blocks": (preset("mxfp4", block=(64, 64)), LOSSLESS.replace(block=(1, 16))),
    "columns": (preset("mxfp4").columnwise(), LOSSLESS.columnwise(transposed_data=True)),
}


def fp4_source(shape: tuple[int, int], format: QuantFormat, lowest: int = 120, spread: int = 11) -> oracle.Cast:
    grid = oracle.block_max(np.zeros(shape), format.block)
    exponents = torch.randint(lowest, lowest + spread + 1, grid.shape, dtype=torch.uint8).numpy()
    grid = exponents if format.scale_type == "e8m0" else E8M0_VALUES[exponents]
    return oracle.Cast(format, torch.randint(16, shape).numpy(), grid)
