"""The grouped weight gradient, into buffers that the caller keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith._native import native
from warpsmith.ops.grouped_mm import describe_groups
from warpsmith.ops.grouped_steps import by_rows, workspace
from warpsmith.ops.operator import define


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


def _launch(
    _outputs: None,
    outs: list[Tensor],
    pointers: Tensor | None,
    addresses: list[int],
    a: Tensor,
    b: Tensor,
    accumulate: bool,
    bounds: Tensor,
    alignment: int,
    masked: bool,
    backend: str,
) -> None:
    # A compiler may have swapped the buffers for copies, and their owner may have given them new memory.
    if pointers is not None and [out.data_ptr() for out in outs] != addresses:
        pointers = ExpertBuffers(outs).pointers
    scratch = workspace(a, native.grouped_workspace_bytes(0 if pointers is None else len(outs)))
    native.grouped_weight_gradient(
        by_rows(a), by_rows(b), bounds, alignment, masked, None, outs[0], pointers, accumulate, scratch, backend
    )
    torch.autograd.graph.increment_version(outs)


_weight_gradient_op = define(
    "grouped_weight_gradient(Tensor(a!)[] outs, Tensor? pointers, int[] addresses, Tensor a, Tensor b,"
    " bool accumulate, Tensor bounds, int alignment, bool masked, str backend) -> ()",
    lambda *_: None,
    _launch,
)


def grouped_weight_gradient(
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    *,
    out: Tensor | ExpertBuffers,
    accumulate: bool = False,
    alignment: int = 1,
    counts: Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Writes `grouped_mm(a.T, b, ends)`, for `a` `[R, M]` and `b` `[R, N]`, to `out`. Autograd does not see it.

    `out` is `[E, M, N]` or a buffer for each group, in the operands' dtype or float32. `accumulate` adds to a
    float32 `out`, and leaves an empty group's alone.
    """
    groups = describe_groups("grouped_weight_gradient", ends, counts, alignment)
    if not isinstance(out, (Tensor, ExpertBuffers)):
        raise TypeError(
            f"grouped_weight_gradient: out is a {type(out).__name__}, expected a tensor or ExpertBuffers"
        )
    target = ([out], None, []) if isinstance(out, Tensor) else (out.buffers, out.pointers, out.addresses)
    with torch.no_grad():
        _weight_gradient_op(*target, a, b, accumulate, *groups, backend or "")
