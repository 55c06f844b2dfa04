"""Times causal attention, forward plus backward, on full rows and on packed chats."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

import warpsmith
from warpsmith import reference
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import Trial


class Shape(NamedTuple):
    rows: int
    #: In each row, or the median length of its documents.
    tokens: int
    heads: int
    kv_heads: int
    size: int
    #: If above 1, the one row is packed with documents of log-normal lengths.
    documents: int = 1


SHAPES = (
    Shape(4, 4096, 32, 8, 64),
    Shape(4, 4096, 32, 4, 128),
    Shape(16, 1024, 16, 8, 128),
    Shape(1, 32768, 16, 8, 128),
    Shape(4, 4096, 8, 4, 256),
    Shape(1, 512, 16, 8, 128, documents=24),
)
SMALL_SHAPES = (Shape(2, 40, 4, 2, 64), Shape(1, 16, 4, 2, 64, documents=3))
_ORACLE_QUERIES = 1024


def _lengths(shape: Shape) -> list[int]:
    if shape.documents == 1:
        return [shape.tokens] * shape.rows
    spread = torch.randn(shape.documents, generator=torch.Generator().manual_seed(0)).mul(0.8).exp()
    return (shape.tokens * spread.clamp(1 / 16, 4)).int().tolist()


def _with_gradients(function: Callable[..., Tensor], inputs: list[Tensor], grad_out: Tensor) -> tuple[Tensor, ...]:
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad_out)


def _heads_first(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs), **options).transpose(1, 2)


def _exact(inputs: list[Tensor], grad_out: Tensor, starts: list[int], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """A few queries at a time, since all of a long row's scores do not fit in memory."""
    q, k, v, grad = (x.detach().flatten(0, 1)[None].to(dtype) for x in (*inputs, grad_out))
    results = [torch.zeros_like(x) for x in (grad, q, k, v)]
    attend = _heads_first(reference.attention, causal=True)
    for begin, end in itertools.pairwise(starts):
        for first in range(begin, end, _ORACLE_QUERIES):
            last = min(first + _ORACLE_QUERIES, end)
            queries, keys = slice(first, last), slice(begin, last)
            leaves = [x.requires_grad_() for x in (q[:, queries], k[:, keys], v[:, keys])]
            parts = _with_gradients(attend, leaves, grad[:, queries])
            for result, part, tokens in zip(results, parts, (queries, queries, keys, keys), strict=True):
                result[:, tokens] += part
    return tuple(result.view_as(x) for result, x in zip(results, (grad_out, *inputs), strict=True))


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, longest: int | None, **options: Any
) -> Any:
    """FlashAttention 4, causal, on `[B, T, H, d]`. With `starts`, on the documents of one row."""
    module = importlib.import_module("flash_attn.cute")
    if starts is None:
        out = module.flash_attn_func(q, k, v, causal=True, **options)
    else:
        lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
        flat = (x.squeeze(0) for x in (q, k, v))
        out = module.flash_attn_varlen_func(*flat, causal=True, **lengths, **options)
    return (out[0] if isinstance(out, tuple) else out).view_as(q)


def pytorch_flash_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int) -> Any:
    """The same by PyTorch's FlashAttention 2, which has no grouped heads."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    queries, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out: Any = varlen_attn(queries, k, v, starts, starts, longest, longest, window_size=(-1, 0))
    return out.view_as(q)


def _peers(shape: Shape, starts: Tensor, longest: int, setting: Setting) -> dict[str, Callable[..., Tensor]]:
    peers: dict[str, Callable[..., Tensor]] = {}
    if "eager" in setting.peers and shape.documents == 1:
        peers["sdpa"] = _heads_first(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    if "eager" in setting.peers and setting.device.type == "cuda" and setting.dtype != torch.float32:
        peers["varlen_attn"] = functools.partial(pytorch_flash_attention, starts=starts, longest=longest)
    if "fa4" in setting.peers:
        peers["fa4"] = functools.partial(
            flash_attention, starts=starts if shape.documents > 1 else None, longest=longest
        )
    return peers


def time_attention(shape: Shape, setting: Setting) -> Iterator[list[Record]]:
    lengths = _lengths(shape)
    starts = [0, *itertools.accumulate(lengths)]
    cu_seqlens = torch.tensor(starts, dtype=torch.int32, device=setting.device)
    *inputs, grad_out = (
        setting.random(shape.rows, starts[-1] // shape.rows, heads, shape.size).requires_grad_()
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    ours = _heads_first(warpsmith.attention, causal=True, cu_seqlens=cu_seqlens if shape.documents > 1 else None)
    contenders = [
        Contender(name, functools.partial(_with_gradients, function, inputs, grad_out), rounding=0.01)
        for name, function in ({"warpsmith": ours} | _peers(shape, cu_seqlens, max(lengths), setting)).items()
    ]
    # Two products forward and five backward, on half of each document's scores.
    flop = 7 * shape.heads * shape.size * sum(length**2 for length in lengths)
    trial = Trial("attention", shape, setting, "attention", flop=flop)
    return trial.run(contenders, lambda: _exact(inputs, grad_out, starts, setting.wider))
