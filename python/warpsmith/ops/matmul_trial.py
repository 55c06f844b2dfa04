"""A small product through one of PyTorch's kernels, beside the same product of the decoded operands."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops import matmul_torch
from warpsmith.ops.matmul_operands import Groups, Parts, Stack
from warpsmith.quant import casts

# The second group is empty, the others end inside a tile, and dead rows follow.
_SPANS, _ROWS = (slice(0, 132), slice(132, 132), slice(256, 333)), 512


class _Trial:
    def __init__(self, device: torch.device, widens: bool) -> None:
        self._device, self._widens, self._generator = device, widens, torch.Generator().manual_seed(0)
        self.groups = Groups(torch.tensor([span.stop for span in _SPANS], dtype=torch.int32, device=device), 128)

    def operand(self, scheme: str, rows: int, columns: int, by_columns: bool = False) -> tuple[Any, Tensor]:
        """With its values. Neighbouring blocks have different scales, so that one in the wrong place shows."""
        x = torch.randn((rows, columns), generator=self._generator, dtype=torch.float32)
        powers = torch.randint(-2, 3, (rows // 4, columns // 16), generator=self._generator)
        x = (x * powers.repeat_interleave(4, 0).repeat_interleave(16, 1).exp2()).to(self._device, torch.bfloat16)
        if scheme == "bf16":
            return x, x.cpu().double()
        format = matmul_torch.SCHEMES[scheme]
        q = casts.cast(x, format.columnwise(transposed_data=True) if by_columns else format)[0]
        return q, q.dequantize().cpu().double()

    def product(self, form: str, a_scheme: str, b_scheme: str) -> tuple[Tensor, Tensor]:
        outputs, depth = (256, 384) if a_scheme == "fp8" else (144, 288)
        groups, spans, rows = (Groups(), _SPANS[:1], 132) if form == "dense" else (self.groups, _SPANS, _ROWS)
        a, left = self.operand(a_scheme, rows, depth)
        b, right = self.operand(b_scheme, len(spans) * outputs, depth)
        weights = Parts((b.view(-1, outputs, depth),), True) if b_scheme == "bf16" else Stack(b, outputs, True)
        expected = left.new_zeros((rows, outputs))
        for span, matrix in zip(spans, right.split(outputs), strict=True):
            expected[span] = left[span] @ matrix.T
        return matmul_torch.product(a, weights, groups, None, None, None, self._widens), expected

    def weight_gradient(self, scheme: str) -> tuple[Tensor, Tensor]:
        (a, left), (b, right) = (self.operand(scheme, _ROWS, width, by_columns=True) for width in (144, 272))
        expected = torch.stack([left[span].T @ right[span] for span in _SPANS])
        out = torch.empty_like(expected, dtype=torch.bfloat16, device=self._device)
        matmul_torch.weight_gradient(out, a, b, self.groups, None, None, False)
        return out, expected


def _fault(form: str, a: str, b: str, widens: bool, device: torch.device) -> str | None:
    trial = _Trial(device, widens)
    try:
        actual, expected = trial.product(form, a, b) if form in ("dense", "grouped") else trial.weight_gradient(a)
    except torch.OutOfMemoryError:
        raise  # That says nothing of the route.
    except Exception as error:
        return f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    # The result's rounding, and the 14 bits that Hopper's FP8 tensor cores keep of a sum's largest part.
    allowed = 2.0**-8 * expected.abs() + 2.0**-10 * expected.abs().max()
    wrong = int((~((actual.cpu().double() - expected).abs() <= allowed)).sum())
    return f"{wrong} of {expected.numel()} results differ from those of the decoded operands" if wrong else None


def fault(form: str, a: str, b: str, widens: bool, device: torch.device) -> str | None:
    """What went wrong, if anything. On a thread of its own, none of the caller's modes or streams applies."""
    reports_waits = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    try:
        if reports_waits:
            torch.cuda.set_sync_debug_mode(0)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_fault, form, a, b, widens, device).result()
    finally:
        if reports_waits:
            torch.cuda.set_sync_debug_mode(reports_waits)
