"""Which products go to PyTorch's kernels where `sm90` does not run, and the check of each route at its first use.

A route is a pure function of the card's compute capability and the operands, so tests make up cards.
"""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import backends
from warpsmith._core.native import BackendError, FallbackWarning, native
from warpsmith._core.tensors import is_capturing, is_fake
from warpsmith.ops import matmul_trial
from warpsmith.ops.matmul_operands import Groups, Operand, Parts, Stack
from warpsmith.ops.matmul_torch import ATOM_LINES, SCHEMES, stored_block
from warpsmith.quant.tensor import QuantizedTensor


class Route(NamedTuple):
    form: str  # "dense", "grouped" or "grouped weight gradient". A dense weight gradient is "dense".
    a: str  # "bf16", or one of `SCHEMES`.
    b: str
    #: The operands are MXFP4, and are multiplied as MXFP8.
    widens: bool = False

    def __str__(self) -> str:
        return f"{self.form} {self.a}{'' if self.a == self.b else f' x {self.b}'}{' as mxfp8' * self.widens}"


#: A layer's quantized operands are decoded to bfloat16, and then take the route of floats.
DECODED = Route("decoded", "bf16", "bf16")

_HOPPER, _SM10X, _BLACKWELL = range(90, 100), range(100, 110), range(100, 130)
_GRADIENT = "grouped weight gradient"
_GROUPED = "grouped", _GRADIENT
#: The compute capabilities on which PyTorch has a kernel.
CARDS = {
    **{Route(form, "bf16", "bf16"): range(90, 110) for form in _GROUPED},
    Route("dense", "fp8", "fp8_128x128"): _HOPPER,
    Route("dense", "fp8", "fp8"): _HOPPER,
    Route("dense", "fp8_rowwise", "fp8_rowwise"): range(89, 130),
    Route("grouped", "fp8_rowwise", "fp8_rowwise"): _HOPPER,
    Route("dense", "mxfp8", "mxfp8"): _BLACKWELL,
    Route("dense", "mxfp8_e5m2", "mxfp8"): _BLACKWELL,
    Route("dense", "mxfp8", "mxfp8_e5m2"): _BLACKWELL,
    Route("dense", "mxfp4", "mxfp4"): _SM10X,
    Route("dense", "mxfp4", "mxfp4", widens=True): range(110, 130),
    Route("dense", "nvfp4", "nvfp4"): _BLACKWELL,
    **{Route(form, name, name): _SM10X for form in _GROUPED for name in ("mxfp8", "mxfp4", "nvfp4")},
}
_BY_STORAGE = {(format.element, format.block, format.scale_type): name for name, format in SCHEMES.items()}
_MOST_GROUPS = 1023
_MISFIT, _TRANSFORMED = "the arguments do not go together", "a Hadamard transform does not cancel"
#: With no more rows in a group, the kernel that decodes weights in registers is quicker than decoding them first.
_FEW_ROWS = 128

is_untuned = native.is_untuned  # The selftest answers for it.
#: What each route's trial found wrong on a device, or None.
_faults: dict[tuple[torch.device, Route], str | None] = {}
_warned: set[tuple[torch.device, Route]] = set()


@functools.cache
def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def untuned_card(op: str, backend: str, beside: Tensor) -> int:
    """The compute capability of the tensor's GPU if `op` would take the portable kernel unasked, or else 0."""
    backends.handed_over.pop(op, None)
    may_go = beside.is_cuda and not backend and not is_fake(beside) and is_untuned(op, beside.get_device())
    return capability(beside.device) if may_go else 0


def fault(route: Route, device: torch.device) -> str | None:
    """What is wrong with a route on this device. Only the first call tries it, and waits for the GPU."""
    if (device, route) not in _faults:
        _faults[device, route] = matmul_trial.fault(*route, device)
    return _faults[device, route]


def _is_sound(route: Route, device: torch.device) -> bool:
    if (device, route) not in _faults and is_capturing():
        return False
    if (found := fault(route, device)) is None:
        return True
    message = f"PyTorch's {route} product failed its check on {device}: {found}"
    if native.is_strict():
        raise BackendError(f"{message}, and WARPSMITH_STRICT forbids a fall-back")
    if (device, route) not in _warned:
        _warned.add((device, route))
        warnings.warn(f"{message}; using a slower route", FallbackWarning, stacklevel=2)
    return False


def _scheme(x: Operand, along_k: bool) -> str:
    """Its name if PyTorch has it, or else what keeps it out. `along_k` says that codes are stored that way."""
    if isinstance(x, Tensor):
        return "bf16" if x.dtype == torch.bfloat16 else str(x.dtype).removeprefix("torch.")
    if not along_k:
        return "codes across K"
    name = _BY_STORAGE.get((x.format.element, stored_block(x.format), x.format.scale_type))
    return "another format" if name is None or x.format.amax_per_row else name


def _route(card: int, wanted: Route, sizes: tuple[int, int, int], groups: Groups, needs_sums: bool) -> Route | str:
    """`sizes` are M, N and K, each of all the groups together."""
    found = [route for route in (wanted, wanted._replace(widens=True)) if card in CARDS.get(route, ())]
    if not found:
        return f"PyTorch has no {wanted} product on sm_{card}"
    if needs_sums:
        return "a step needs the sums before they are rounded to bfloat16"
    if groups.masked or not 0 < groups.number <= _MOST_GROUPS:
        return f"the groups are masked, or are not 1 to {_MOST_GROUPS}"
    steps = {"bf16": (1, 8, 8), "fp8": (4, 128, 128), "fp8_rowwise": (1, 16, 16)}.get(wanted.a, (1, 16, 32))
    if wanted.form == _GRADIENT:
        steps = (8, 8, 1) if wanted.a == "bf16" else (16, 16, ATOM_LINES)
    if any(size == 0 or size % step for size, step in zip(sizes, steps, strict=True)):
        return f"M, N and K are {sizes}, expected positive multiples of {steps}"
    if wanted.form != "dense" and wanted.a not in ("bf16", "fp8_rowwise") and groups.alignment % ATOM_LINES:
        return f"the groups do not start on multiples of {ATOM_LINES} rows"
    return found[0]


def _rows(a: Operand, b: Operand, groups: Groups, gather: Tensor | None) -> int | None:
    """Those of `a[gather]`. None for arguments that C++ will refuse by name, or that have nothing to gather."""
    indices = [x for x in (groups.bounds, gather) if x is not None]
    if len(a.shape) != 2 or not a.shape[0] or any(x.device != a.device for x in (b, *indices)):
        return None
    is_valid = all(x.dtype == torch.int32 and x.dim() == 1 for x in indices)
    return (a if gather is None else gather).shape[0] if is_valid else None


def _fits_tma(weights: Tensor) -> bool:
    (group, *strides), sizes = weights.stride(), weights.shape[1:]
    pitch, length = (strides[1], sizes[0]) if strides[0] == 1 else (strides[0], sizes[1])
    return 1 in strides and pitch >= length and (group | pitch) % 8 == 0 and weights.data_ptr() % 16 == 0


def _transform(x: Operand) -> int | None:
    return x.format.hadamard_signs if isinstance(x, QuantizedTensor) and x.format.hadamard else None


def cancels(a: Operand, b: Operand) -> bool:
    """Whether both operands of a weight gradient have the same Hadamard transform, or neither has one."""
    return _transform(a) == _transform(b)


def product_route(
    card: int, a: Operand, b: Stack | Parts, groups: Groups, gather: Tensor | None, needs_sums: bool
) -> Route | str:
    """PyTorch's kernel for a `Product`, or why there is none. `needs_sums` says that a step reads them in FP32."""
    weights: Operand
    if isinstance(b, Parts):
        weights, form, along_k = b.tensors[0], "grouped", True
        is_whole = weights.shape[:-2] == (groups.number,) and _fits_tma(weights)
    else:
        weights, form = b.values, "dense" if groups.number == 1 else "grouped"
        along_k, shares_scales = b.transposed != weights.format.transposed_data, weights.format.block[0] == "whole"
        is_whole = weights.shape[:-1] == (groups.number * b.matrix_rows,) and not (
            shares_scales and form != "dense"
        )
    if not is_whole:
        return "the weights are not a whole, aligned matrix for each group"
    shape = weights.shape[-2] if isinstance(b, Parts) else b.matrix_rows, weights.shape[-1]
    (outputs, depth), rows = shape if b.transposed else shape[::-1], _rows(a, weights, groups, gather)
    if rows is None or a.shape[1] != depth:
        return _MISFIT
    if _transform(a) is not None or _transform(weights) is not None:
        return _TRANSFORMED
    wanted = Route(
        form, _scheme(a, isinstance(a, Tensor) or not a.format.transposed_data), _scheme(weights, along_k)
    )
    return _route(card, wanted, (rows, outputs, depth), groups, needs_sums)


def gradient_route(
    card: int, a: Operand, b: Operand, groups: Groups, gather: Tensor | None, needs_sums: bool
) -> Route | str:
    """As `product_route`, for `a[gather].T @ b` over each group's rows."""
    if len(b.shape) != 2 or _rows(a, b, groups, gather) != b.shape[0]:
        return _MISFIT
    if not cancels(a, b):
        return _TRANSFORMED
    left, right = (_scheme(x, isinstance(x, Tensor) or x.format.transposed_data) for x in (a, b))
    wanted = Route("dense" if groups.bounds is None else _GRADIENT, left, right)
    return _route(card, wanted, (a.shape[1], b.shape[1], b.shape[0]), groups, needs_sums)


def repays_decoding(card: int, weights: QuantizedTensor, groups: Groups, rows: int | None) -> bool:
    """Whether bfloat16 operands have a quicker kernel than the portable one that would decode these."""
    if weights.format.scale_type == "float32":  # That would multiply in FP32, with no tensor cores.
        return True
    has_kernel = groups.bounds is None or card in CARDS[Route("grouped", "bf16", "bf16")]
    return has_kernel and (rows is None or rows > _FEW_ROWS * groups.number)


def taken(op: str, route: Route | str, may_decode: bool, device: torch.device) -> Route | None:
    """The route if it passes its check, or else perhaps `DECODED`. None stands for the portable kernel."""
    if isinstance(route, Route) and _is_sound(route, device):
        backends.handed_over[op] = "torch"
        return route
    if may_decode:
        backends.handed_over[op] = "cuda"
    return DECODED if may_decode else None
