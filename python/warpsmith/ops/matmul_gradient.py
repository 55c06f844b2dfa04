"""The products that sum over each group's rows."""

import torch
from torch import Tensor

from warpsmith._core.native import native
from warpsmith._core.tensors import is_fake
from warpsmith.ops import matmul_routes as routes
from warpsmith.ops import matmul_torch
from warpsmith.ops.matmul_operands import (
    Groups,
    LayerGroups,
    Operand,
    by_rows,
    floats_workspace,
    run_quantized,
    torch_product,
    wire,
)
from warpsmith.quant.tensor import QuantizedTensor


def _route(
    op: str,
    backend: str,
    out: Tensor,
    a: Operand,
    b: Operand,
    groups: Groups,
    gather: Tensor | None,
    has_steps: bool,
) -> routes.Route | None:
    if not (card := routes.untuned_card(op, backend, out)) or out.shape[-2:] != (a.shape[-1], b.shape[-1]):
        return None
    is_layers = isinstance(groups, LayerGroups) and not has_steps and out.dtype != torch.float16
    needs_sums = not is_layers and (has_steps or out.dtype != torch.bfloat16)
    may_decode = is_layers and isinstance(b, QuantizedTensor) and routes.repays_decoding(card, b, groups, None)
    return routes.taken(op, routes.gradient_route(card, a, b, groups, gather, needs_sums), may_decode, out.device)


def weight_gradient(
    out: Tensor,
    a: Operand,
    b: Operand,
    groups: Groups,
    backend: str = "",
    *,
    gather: Tensor | None = None,
    accumulate: bool = False,
    pointers: Tensor | None = None,
    global_scales: tuple[Tensor | None, Tensor | None] = (None, None),
    scales_by_group: bool = False,
) -> Tensor:
    """Writes or adds `a[gather].T @ b` over each group's rows to `out`, `[M, N]` or `[E, M, N]`.

    With `pointers`, each group has a buffer like `out`. The caller raises `out`'s version if it must.
    """
    if is_fake(out):
        return out
    is_one = pointers is None and groups.number == 1
    whole = out[None] if is_one and out.dim() == 2 else out
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor) and gather is None:
        may_round = groups.bounds is None or isinstance(groups, LayerGroups)
        if accumulate and out.dtype != torch.float32 and may_round:  # The kernels add only to float32.
            return out.add_(weight_gradient(torch.empty_like(out), a, b, groups, backend))
        has_steps = scales_by_group or global_scales[0] is not None or (accumulate and out.dtype != torch.float32)
        route = _route("scaled_mm", backend, out, a, b, groups, None, has_steps)
        if route is None:
            target, scaling = (whole, pointers, accumulate), (*global_scales, scales_by_group)
            arguments = *target, *wire(a), *wire(b), *groups, *scaling, backend
            run_quantized(native.scaled_weight_gradient, arguments, b.codes, (a.format.text, a.shape, b.shape))
            return out
        if route is not routes.DECODED:
            matmul_torch.weight_gradient(whole, a, b, groups, None, pointers, accumulate, route.widens)
            return out
        cancels = routes.cancels(a, b)
        a, b = (x.dequantize(torch.bfloat16, keep_hadamard=cancels) for x in (a, b))
    if isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Tensor)), out.dtype)
        a, b = (x if isinstance(x, Tensor) else x.dequantize(dtype) for x in (a, b))
    if groups.bounds is None and gather is None and not backend:
        matrix = out[0] if whole is out else out
        torch_product(matrix, a.T, b, matrix if accumulate else None)
        return out
    if groups.bounds is None:
        groups = Groups(b.new_full((1,), len(b), dtype=torch.int32))
    if _route("grouped_mm", backend, out, a, b, groups, gather, False):
        matmul_torch.weight_gradient(whole, a, b, groups, gather, pointers, accumulate)
        return out
    workspace = floats_workspace(b, 0 if pointers is None else len(pointers))
    native.grouped_weight_gradient(
        by_rows(a), by_rows(b), *groups, gather, whole, pointers, accumulate, workspace, backend
    )
    return out


def group_sums(
    rows: Tensor, scale: Tensor | None, gather: Tensor | None, groups: Groups, backend: str = ""
) -> Tensor:
    """`[E, N]`: the sum of `scale[r] * rows[gather[r]]` over each group, which is a bias's gradient."""
    count = (rows if gather is None else gather).shape[0]
    # Eight columns make the 16 bytes that TMA needs.
    column = rows.new_ones((count, 8)) if scale is None else scale.to(rows.dtype)[:, None].repeat(1, 8)
    sums = rows.new_empty((groups.number, rows.shape[1], 8))
    return weight_gradient(sums, rows, column, groups, backend, gather=gather)[..., 0]
