"""TileKernels' call for a cast, where it has one. The calls return its own `(data, scales)` pairs."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from warpsmith.quant import QuantFormat, QuantizedTensor


def kernel(name: str, *args: Any, **options: Any) -> Callable[[], Any]:
    family = "transpose" if name == "batched_transpose" else "quant"
    return functools.partial(getattr(importlib.import_module(f"tile_kernels.{family}"), name), *args, **options)


def nearest_format(format: QuantFormat) -> QuantFormat | None:
    """With the same codes and bytes of scales. Its powers of two round up and are packed four to a word."""
    if format.rule == "nvfp4" or format.layout == "swizzled":
        return None
    return format.replace(rule="ceil", layout="packed") if format.scale_type == "e8m0" else format


def cast(
    x: Tensor | QuantizedTensor, format: QuantFormat, gather: Tensor | None, swiglu: bool
) -> Callable[[], Any]:
    element, (height, width) = format.element, format.block
    if swiglu:
        name, length = ("per_token_cast", width) if height == 1 else ("per_channel_cast_and_transpose", height)
        return kernel(f"swiglu_forward_and_{name}", x, element, length)
    if isinstance(x, QuantizedTensor):
        return kernel(
            "per_channel_cast_fused", (x.data, x.scales), element, height, num_per_channels=x.format.block[1]
        )
    if format.transposed_data:
        return kernel("per_channel_cast_and_transpose", x, element, height)
    if width == 1:
        return kernel("per_channel_cast_fused", x, element, height, pos_to_token=gather)
    if height != 1:
        return kernel("per_block_cast", x, element, format.block)
    flags = dict.fromkeys(
        ("use_tma_aligned_col_major_sf", "round_sf", "use_packed_ue8m0"), format.layout == "packed"
    )
    return kernel("per_token_cast", x, element, x.shape[1] if width == "whole" else width, **flags)


def cast_back(x: QuantizedTensor) -> Callable[[], Any] | None:
    if x.format.block[1] not in (128, "whole"):  # Its 1 x 32 kernel does not compile at the benchmark's width.
        return None
    width, special = (x.shape[1], "e5m6") if x.format.element == "e5m6" else (128, None)
    return kernel("per_token_cast_back", (x.data, x.scales), "bf16", width, special)
