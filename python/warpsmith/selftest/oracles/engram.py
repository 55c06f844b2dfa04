"""Inputs and oracles for Engram's ops."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith import engram
from warpsmith.engram import reference
from warpsmith.selftest.compare import Device, Function, Tensors, assert_matches
from warpsmith.selftest.oracles.cases import Case
from warpsmith.selftest.oracles.inputs import away_from_zero, randn


def gate_inputs(tokens: int, width: int, dtype: torch.dtype, device: Device, streams: int = 4) -> Tensors:
    """Keys lean towards or away from the states. The gate's slope has no bound where they do neither."""
    options: dict[str, Any] = {"dtype": dtype, "device": device}
    x = away_from_zero(tokens, streams, width, **options)
    k = away_from_zero(tokens, streams, width, **options)
    leaning = randn(tokens, streams, 1, **options).sign() * x
    k = k.abs() * leaning.sign() if width < 64 else (k + leaning * 8 / width**0.5).to(dtype)
    weights = {name: 1 + randn(streams, width, scale=0.1, **options) for name in ("weight_hidden", "weight_embed")}
    return {"x": x, "k": k, "v": randn(tokens, width, **options)} | weights


def gate_case(add_x: bool) -> Case:
    return Case(
        "engram_gate" if add_x else "engram_gate_without_x",
        lambda **inputs: engram.gate(**inputs, add_x=add_x),
        lambda **inputs: reference.gate(**inputs, add_x=add_x),
        gate_inputs,
        "engram_gate",
        floor=0.25,
    )


def conv_inputs(
    tokens: int, width: int, dtype: torch.dtype, device: Device, streams: int = 3, taps: int = 4
) -> Tensors:
    """Documents of 1 to about 30 tokens."""
    inputs = gate_inputs(tokens, width, dtype, device, streams)
    place = torch.arange(tokens, device=device)
    starts = torch.where(torch.rand(tokens, device=device) < 0.1, place, 0)
    return {
        "x": inputs["x"],
        "kv": torch.cat([inputs["k"], away_from_zero(tokens, 1, width, dtype=dtype, device=device)], 1),
        "weight": inputs["weight_hidden"].float(),
        "norm_weight": inputs["weight_embed"],
        "conv_weight": randn(streams, width, taps, dtype=dtype, device=device, scale=0.5),
        "depth": (place - starts.cummax(0).values).int(),
    }


def convolved(n: Tensor, conv_weight: Tensor, dilation: int) -> Tensor:
    """The causal convolution of one document [T, M, H]."""
    padded = F.pad(n.flatten(1).T, ((conv_weight.shape[-1] - 1) * dilation, 0))
    filters = conv_weight.flatten(0, 1)[:, None]
    windows = padded.unfold(1, (filters.shape[-1] - 1) * dilation + 1, 1)[..., ::dilation]
    return (windows * filters).sum(-1).T.reshape(n.shape)


def documents(starts: Tensor) -> list[slice]:
    """The slices of a sequence, from a mask of its documents' first tokens."""
    bounds = [*sorted({0, *starts.nonzero().flatten().tolist()}), len(starts)]
    return [slice(*pair) for pair in itertools.pairwise(bounds) if pair[0] < pair[1]]


def conv_oracle(
    x: Tensor,
    kv: Tensor,
    weight: Tensor,
    norm_weight: Tensor,
    conv_weight: Tensor,
    depth: Tensor,
    dilation: int = 3,
    norm_eps: float = 1e-05,
) -> Tensor:
    u = reference.gate(x, kv[:, :-1], kv[:, -1], weight, torch.ones_like(weight), add_x=False)
    n = F.rms_norm(u, u.shape[-1:], eps=norm_eps) * norm_weight
    parts = [convolved(n[document], conv_weight, dilation) for document in documents(depth == 0)]
    return x + u + F.silu(torch.cat(parts) if parts else n * conv_weight.sum(-1))


def exact_rows(ids: Sequence[int], multipliers: Sequence[int], sizes: Sequence[Sequence[int]]) -> list[int]:
    """The rows of one window, newest id first, in Python's own integers."""
    rows, offset, mixed = [], 0, 0
    for back, (token, multiplier) in enumerate(zip(ids, multipliers, strict=True)):
        mixed ^= (token * multiplier + 2**63) % 2**64 - 2**63
        for size in sizes[back - 1] if back else ():
            rows.append(offset + mixed % size)
            offset += size
    return rows


def check_conv(inputs: Tensors, ours: Function = engram.gated_conv, dilation: int = 3, **options: Any) -> Tensors:
    """The gradient of the normed values is rounded on its way from one kernel to the next."""
    ours, oracle = (partial(function, dilation=dilation, **options) for function in (ours, conv_oracle))
    return assert_matches(ours, oracle, inputs, ulps=3, floor=0.25)
