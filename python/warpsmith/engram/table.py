"""Looking up rows of a large table, with a gradient that is summed in a fixed order."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpsmith._core.checks import require_rank
from warpsmith._core.native import native
from warpsmith._core.operator import operator
from warpsmith._core.records import Written
from warpsmith._core.tensors import dense_like, new_workspace
from warpsmith.ops.main_grad import added_to_main_grad, main_grad_of


def _sum_rows(target: Tensor, grad: Tensor, rows: Tensor, compact: bool, backend: str) -> Tensor:
    """Returns the sorted rows."""
    ascending, order = rows.sort(stable=True)
    workspace = new_workspace(grad, native.engram_lookup_workspace_bytes(*grad.shape))
    native.engram_lookup_backward(target, workspace, grad, ascending, order, compact, backend)
    return ascending


@operator("engram_lookup_backward_into")
def _add_gradient(main_grad: Written, grad: Tensor, rows: Tensor, backend: str) -> Iterator[None]:
    yield
    _sum_rows(main_grad, grad, rows, False, backend)


@operator("engram_lookup_backward")
def _dense_gradient(
    grad: Tensor, rows: Tensor, table_rows: int, dtype: torch.dtype, backend: str
) -> Iterator[Tensor]:
    yield (dense := grad.new_empty((table_rows, grad.shape[1]), dtype=dtype))
    _sum_rows(dense.zero_(), grad, rows, False, backend)


def _sparse_gradient(grad: Tensor, rows: Tensor, table_rows: int, dtype: torch.dtype, backend: str) -> Tensor:
    """Has an entry for each lookup, since the host does not know how many rows differ. Repeats hold zeros."""
    sums = dense_like(grad, dtype)
    rows = torch.where(rows < table_rows, rows, -1)
    indices = _sum_rows(sums, grad, rows, True, backend).clamp(min=0).long()
    with torch.sparse.check_sparse_tensor_invariants(False):  # Checking would wait for the GPU.
        return torch.sparse_coo_tensor(indices[None], sums, (table_rows, grad.shape[1]))


def _save(ctx: Any, _out: Tensor, table: Tensor, rows: Tensor, *options: Any) -> None:
    ctx.save_for_backward(rows)
    ctx.main_grad, _, ctx.sparse, ctx.backend = options
    ctx.table = table


def _backward(ctx: Any, grad: Tensor) -> Tensor | None:
    (rows,), table = ctx.saved_tensors, ctx.table
    if ctx.main_grad is not None:
        _add_gradient(ctx.main_grad, grad, rows, ctx.backend)
        return added_to_main_grad(table)
    return (_sparse_gradient if ctx.sparse else _dense_gradient)(
        grad, rows, table.shape[0], table.dtype, ctx.backend
    )


@operator("engram_lookup", backward=_backward, save=_save)
def _lookup_op(
    table: Tensor, rows: Tensor, main_grad: Tensor | None, dtype: torch.dtype, sparse: bool, backend: str
) -> Iterator[Tensor]:
    yield (out := table.new_empty((rows.shape[0], table.shape[1]), dtype=dtype))
    native.engram_lookup_forward(out, table, rows, backend)


def lookup(
    table: Tensor,
    rows: Tensor,
    *,
    sparse: bool = False,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`table[rows]` for int32 `rows` of any shape, in `dtype` or the table's.

    If the table has a `main_grad`, the gradient is added to the rows of it that were looked up, by Megatron's
    convention. Otherwise it is a sparse COO tensor with `sparse`, which breaks a compiled graph, or else dense.
    """
    require_rank("engram_lookup", "table", table, 2)
    main_grad = main_grad_of("engram_lookup", "table", table)
    sparse = sparse and main_grad is None and table.requires_grad and torch.is_grad_enabled()
    run = torch.compiler.disable(_lookup_op) if sparse and torch.compiler.is_compiling() else _lookup_op
    out: Tensor = run(table, rows.flatten(), main_grad, dtype or table.dtype, sparse, backend or "")
    return out.view(*rows.shape, table.shape[1])
