"""Attention under one kind of mask: each key is seen by an interval of queries.

`key_bounds`, `prepare_mask` and `Attention` call the library directly, for layers with their own autograd. Given
fake or meta tensors they only allocate. `attention` is the operator built on them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith._core.checks import (
    require_at_least,
    require_numbers,
    require_optional_tensors,
    require_rank,
    require_tensors,
)
from warpsmith._core.native import BackendError, native
from warpsmith._core.operator import operator
from warpsmith._core.tensors import autocast_operand, dense_like, is_fake, new_fp32, new_gradient, new_workspace

MAX_HEAD_SIZE = 256
_FORWARD_WORKSPACE_BYTES = 16
# A mask's size may be symbolic, so the library is asked only for that of a row's first tiles, and how it grows.
_MANY = 1 << 20
_ROW_BYTES: int = native.attention_mask_bytes(1, 1, 1)
_QUERY_BYTES: int = native.attention_mask_bytes(1, _MANY, 0) // _MANY + 1
_KEY_BYTES: int = native.attention_mask_bytes(1, 0, _MANY) // _MANY + 1


class Mask(NamedTuple):
    """Made once for a batch, and shared by all layers, head counts and head sizes."""

    plan: Tensor  #: Bytes that only the library reads.
    extent: Tensor  #: Empty, of shape `[B, queries, keys, 0]`.


def key_bounds(
    batches: int,
    keys: int,
    device: torch.device,
    *,
    queries: int | None = None,
    causal: bool = False,
    window: int | None = None,
    chunk: int | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The int32 `[B, keys, 2]` bounds of the common masks, which `attention` describes. The host does not wait."""
    bounds = torch.empty((batches, keys, 2), dtype=torch.int32, device=device)
    if not is_fake(bounds):
        native.attention_key_bounds(
            bounds, keys if queries is None else queries, causal, window, chunk, cu_seqlens, ""
        )
    return bounds


def prepare_mask(bounds: Tensor, queries: int) -> Mask:
    """Key `j` of row `b` is seen by the queries `bounds[b, j, 0] <= i < bounds[b, j, 1]`."""
    require_rank("attention", "bounds", bounds, 3)
    require_at_least("attention", "queries", queries, 0)
    batches, keys, _ = bounds.shape
    plan = new_workspace(bounds, batches * (_QUERY_BYTES * queries + _KEY_BYTES * keys + _ROW_BYTES) + _ROW_BYTES)
    mask = Mask(plan, bounds.new_empty((batches, queries, keys, 0)))
    if not is_fake(bounds):
        native.attention_mask(bounds, *mask, "")
    return mask


class Attention(NamedTuple):
    """Its heads are strided `[B, T, H, d]` views."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    backend: str = ""

    def forward(self, mask: Mask) -> tuple[Tensor, Tensor]:
        """The contiguous `[B, T, H, dv]` output, and its FP32 `[B, H, T]` log-sum-exp."""
        q, k, v, sinks, *options = self
        batches, queries, heads, _ = q.shape
        results = q.new_empty((batches, queries, heads, v.shape[-1])), new_fp32(q, batches, heads, queries)
        if not is_fake(q):
            workspace = new_workspace(q, _FORWARD_WORKSPACE_BYTES)
            native.attention_forward(q, k, v, *mask, sinks, *results, workspace, *options)
        return results

    def backward(self, mask: Mask, results: Sequence[Tensor], grad_out: Tensor, places: Sequence[Tensor]) -> Any:
        """Writes the gradients of q, k and v to their places, which may be strided. Returns that of the sinks."""
        q, k, v, sinks, *options = self
        gradients = grad_out, *places, new_gradient(sinks)
        if not is_fake(q):
            workspace = new_workspace(q, native.attention_backward_workspace_bytes(*q.shape[:3]))
            native.attention_backward(q, k, v, *mask, sinks, *results, *gradients, workspace, *options)
        return gradients[-1]


def is_tuned(device: torch.device, dtype: torch.dtype, qk_head_dim: int, v_head_dim: int) -> bool:
    """Whether a tensor-core kernel takes such heads. The portable kernels are many times slower."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    index = torch.cuda.current_device() if device.index is None else device.index
    try:
        return bool(native.attention_is_tuned(index, qk_head_dim, v_head_dim))
    except BackendError:  # No kernel of ours runs on that GPU.
        return False


def _for_tma(x: Tensor) -> Tensor:
    """`x`, or a copy where its layout would keep it from the tuned kernels."""
    suits = not x.is_cuda or is_fake(x) or native.attention_suits_tma(x)
    return x if suits else x.clone(memory_format=torch.contiguous_format)


def _laid_out(call: Attention) -> Attention:
    return Attention(_for_tma(call.q), _for_tma(call.k), _for_tma(call.v), *call[3:])


@operator("attention_backward")
def _backward(
    grad_out: Tensor, call: Attention, out: Tensor, lse: Tensor, plan: Tensor, extent: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    places = dense_like(call.q), dense_like(call.k), dense_like(call.v)
    yield *places, _laid_out(call).backward(Mask(plan, extent), (out, lse), _for_tma(grad_out), places)


@operator("attention", "out lse plan extent", _backward)
def _forward(
    call: Attention,
    bounds: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    window: int | None,
    chunk: int | None,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    batches, queries = call.q.shape[:2]
    if bounds is None:
        options: dict[str, Any] = {"causal": causal, "window": window, "chunk": chunk, "cu_seqlens": cu_seqlens}
        bounds = key_bounds(batches, call.k.shape[1], call.q.device, queries=queries, **options)
    mask = prepare_mask(bounds, queries)
    yield *_laid_out(call).forward(mask), *mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    cu_seqlens: Tensor | None = None,
    bounds: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT) @ v` for `q` `[B, H, T, d]`, `k` `[B, Hkv, S, d]` and `v` `[B, Hkv, S, dv]`.

    `H` is a multiple of `Hkv`, and head sizes go up to 256. The result is `[B, H, T, dv]` with the strides of
    `[B, T, H, dv]` memory. A query that sees no key gives zeros. The gradients have the same bits on every run.

    - `causal`: a query sees no later key. If `T != S`, the last query stands at the last key.
    - `window`: it sees only keys fewer than this many tokens away.
    - `cu_seqlens`: it sees only its own document. These are the documents' offsets in the `B * T` flattened tokens,
      from 0 to the last one's end. Later tokens are padding.
    - `chunk`: it sees only its own chunk of this many tokens, counted from its document's start.
    - `bounds`, in place of those four: int32 `[B, S, 2]`. Key `j` is seen by queries `bounds[b, j, 0] <= i <
      bounds[b, j, 1]`.
    - `scale` defaults to `d ** -0.5`. `softcap` turns a score `s` into `softcap * tanh(s / softcap)`.
    - `sinks` `[H]` adds to each softmax a logit that has no value.
    """
    require_tensors("attention", q=q, k=k, v=v)
    require_optional_tensors("attention", cu_seqlens=cu_seqlens, bounds=bounds, sinks=sinks)
    require_numbers("attention", scale=scale, softcap=softcap)
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_rank("attention", name, x, 4)
    if bounds is not None and (causal or window is not None or chunk is not None or cu_seqlens is not None):
        raise ValueError("attention: bounds came with causal, window, chunk or cu_seqlens, expected bounds alone")
    q, k, v = (autocast_operand(x).transpose(1, 2) for x in (q, k, v))
    call = Attention(q, k, v, sinks, scale, softcap, backend or "")
    return _forward(call, bounds, cu_seqlens, causal, window, chunk)[0].transpose(1, 2)
