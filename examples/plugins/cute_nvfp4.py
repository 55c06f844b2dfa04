"""Registers an NVFP4 quantize-transpose in the CuTe DSL as the backend "cute".

python examples/plugins/cute_nvfp4.py
pytest tests/quant --plugin examples/plugins/cute_nvfp4.py
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import warpsmith as ws
from warpsmith.plugins import Decline

FORMATS = [ws.QuantFormat.preset("nvfp4", layout=layout) for layout in ("row", "swizzled")]
# The arguments that ask for something which the kernel does not do.
EXTRAS = ("x_format", "gather", "swiglu", "skip", "given_scales")


def resolve(*, x: Tensor, format: ws.QuantFormat, second_format: ws.QuantFormat | None, **others: Any) -> Callable:
    """Compiles for a configuration: a device, dtypes, formats and flags. Its calls then go straight to `cast`."""
    if format not in FORMATS or second_format != format.columnwise() or others["data"] is None:
        raise Decline("it only casts to plain NVFP4 in both directions, with the row or swizzled layout")
    for name in EXTRAS:
        if others[name] is not None and others[name] is not False:
            raise Decline(f"it takes no {name}")
    if x.dtype not in (torch.bfloat16, torch.float16):
        raise Decline(f"it takes bfloat16 or float16, and x is {x.dtype}")

    from cute_nvfp4_kernels import compiled

    find_amax, cast_both = compiled(x.device, x.dtype, format.layout == "swizzled")

    def cast(*, x: Tensor, given_amax: bool, **others: Any) -> None:
        rows, columns = x.shape
        first = [others[name] for name in ("data", "scales", "amax")]
        second = [others[f"second_{name}"] for name in ("data", "scales", "amax")]
        if rows % 16 or columns % 16 or not 0 < x.numel() < 2**31:
            raise Decline("it takes whole blocks of 16 both ways, and from 1 to 2^31 elements")
        if any(not tensor.is_contiguous() or tensor.data_ptr() % 16 for tensor in (x, first[0], second[0])):
            raise Decline("it takes contiguous tensors that are aligned to 16 bytes")
        if not given_amax:
            find_amax(x, first[2].zero_())
            second[2].copy_(first[2])
        if format.layout == "swizzled" and (rows % 128 or columns % 128):  # Then the scales have padding.
            first[1].zero_(), second[1].zero_()
        cast_both(x, first, second)

    return cast


# The conversions to and from E4M3 are instructions from Ada on.
ws.plugins.register("cute", "quantize", {"quantize": resolve}, min_sm=89, requires=["cutlass"])

if __name__ == "__main__":
    values = torch.randn(1024, 4096, dtype=torch.bfloat16, device="cuda")
    built_in = ws.quant.quantize_both(values, "nvfp4")
    ours = ws.quant.quantize_both(values, "nvfp4", backend="cute")
    same = all(all(map(torch.equal, a.buffers(), b.buffers())) for a, b in zip(ours, built_in, strict=True))
    print(f"quantize ran on {ws.last_backend('quantize')}; the same bits as the built-in: {same}")
