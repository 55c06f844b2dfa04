"""The grouped weight gradient, into buffers that the caller keeps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import require_type
from warpsmith._core.operator import operator
from warpsmith._core.records import Written
from warpsmith.ops.matmul import Groups, weight_gradient
from warpsmith.scaled.operands import Operand, OuterCall, describe_groups, outer_call


def _geometry(buffer: Tensor) -> str:
    return f"{buffer.dtype} {list(buffer.shape)} with strides {list(buffer.stride())} on {buffer.device}"


class ExpertBuffers:
    """One `[M, N]` buffer for each group, with a table of their addresses on their device.

    Make it once, outside any CUDA graph. The buffers share a dtype and strides, and start on 16-byte boundaries.
    """

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self.buffers = list(buffers)
        if not self.buffers:
            raise ValueError("ExpertBuffers: no buffers came, expected one for each group")
        self.addresses = [buffer.data_ptr() for buffer in self.buffers]
        expected = _geometry(self.buffers[0])
        for index, buffer in enumerate(self.buffers):
            if _geometry(buffer) != expected:
                raise ValueError(f"ExpertBuffers: buffer {index} is {_geometry(buffer)}, expected {expected}")
            if buffer.data_ptr() % 16 != 0:
                raise ValueError(
                    f"ExpertBuffers: buffer {index} starts at {buffer.data_ptr():#x}, expected a multiple of 16"
                )
        if self.buffers[0].numel() > 0 and len(set(self.addresses)) < len(self.addresses):
            raise ValueError("ExpertBuffers: a buffer came twice, expected one for each group")
        self.pointers = torch.tensor(self.addresses, dtype=torch.int64, device=self.buffers[0].device)


class _Target(NamedTuple):
    outs: list[Written]
    pointers: Tensor | None
    addresses: list[int]
    accumulate: bool

    def current_pointers(self) -> Tensor | None:
        """A compiler may have swapped the buffers for copies, and their owner may have given them new memory."""
        is_stale = self.pointers is not None and [out.data_ptr() for out in self.outs] != self.addresses
        return ExpertBuffers(self.outs).pointers if is_stale else self.pointers


@operator("grouped_weight_gradient")
def _of_floats(target: _Target, a: Tensor, b: Tensor, groups: Groups, backend: str) -> Iterator[None]:
    yield
    pointers = target.current_pointers()
    weight_gradient(target.outs[0], a, b, groups, backend, pointers=pointers, accumulate=target.accumulate)


@operator("scaled_weight_gradient")
def _of_casts(target: _Target, call: OuterCall) -> Iterator[None]:
    yield
    call.into(target.outs[0], pointers=target.current_pointers(), accumulate=target.accumulate)


def grouped_weight_gradient(
    a: Operand,
    b: Operand,
    ends: Tensor | None = None,
    *,
    out: Tensor | ExpertBuffers,
    accumulate: bool = False,
    alignment: int = 1,
    counts: Tensor | None = None,
    global_scales: tuple[Tensor, Tensor] | None = None,
    scales_by_group: bool = False,
    backend: str | None = None,
) -> None:
    """Writes `grouped_mm(a.T, b, ends)`, for `a` `[R, M]` and `b` `[R, N]`, to `out`. Autograd does not see it.

    `out` is `[E, M, N]` or a buffer for each group, in the operands' dtype or float32. `accumulate` rounds
    to that dtype and adds to `out`, and leaves an empty group's alone.

    If both operands are quantized, `out` has any floating dtype, or float32 to accumulate. `global_scales`, two
    float32 `[E]`, then multiply each group's result, and `scales_by_group` says that swizzled scales were laid out
    for each group alone.
    """
    op = "grouped_weight_gradient"
    groups = describe_groups(op, ends, counts, alignment)
    require_type(op, "out", out, (Tensor, ExpertBuffers), "a tensor or ExpertBuffers")
    outs, pointers, addresses = (
        ([out], None, []) if isinstance(out, Tensor) else (out.buffers, out.pointers, out.addresses)
    )
    target = _Target(outs, pointers, addresses, accumulate)
    with torch.no_grad():
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            scales = _checked_pair(op, global_scales)
            _of_casts(target, outer_call(op, a, b, groups, *scales, scales_by_group, backend or ""))
        elif global_scales is not None or scales_by_group:
            name = "scales_by_group" if global_scales is None else "global_scales"
            raise ValueError(f"{op}: {name} came with floats, expected it only with quantized operands")
        else:
            _of_floats(target, a, b, groups, backend or "")


def _checked_pair(op: str, scales: tuple[Tensor, Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    if scales is None:
        return None, None
    if not isinstance(scales, (tuple, list)) or [isinstance(scale, Tensor) for scale in scales] != [True, True]:
        raise TypeError(f"{op}: global_scales is not a pair of tensors, expected two float32 [E] or None")
    return scales[0], scales[1]
