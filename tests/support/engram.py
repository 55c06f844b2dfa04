"""Inputs and oracles for the Engram tests."""

import itertools

import torch
import torch.nn.functional as F

from support.cases import Case, away_from_zero, randn
from warpsmith import engram
from warpsmith.engram import reference
from warpsmith.nn.engram import Engram

VOCABULARY = 23


def gate_inputs(tokens, width, dtype, device, streams=4):
    """Keys lean towards or away from the states. The gate's slope has no bound where they do neither."""
    options = {"dtype": dtype, "device": device}
    x = away_from_zero(tokens, streams, width, **options)
    k = away_from_zero(tokens, streams, width, **options)
    leaning = randn(tokens, streams, 1, **options).sign() * x
    k = k.abs() * leaning.sign() if width < 64 else (k + leaning * 8 / width**0.5).to(dtype)
    weights = {name: 1 + randn(streams, width, scale=0.1, **options) for name in ("weight_hidden", "weight_embed")}
    return {"x": x, "k": k, "v": randn(tokens, width, **options)} | weights


def gate_case(add_x):
    return Case(
        "engram_gate" if add_x else "engram_gate_without_x",
        lambda **inputs: engram.gate(**inputs, add_x=add_x),
        lambda **inputs: reference.gate(**inputs, add_x=add_x),
        gate_inputs,
        "engram_gate",
        floor=0.25,
    )


def conv_inputs(tokens, width, dtype, device, streams=3, taps=4):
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


def convolved(n, conv_weight, dilation):
    """The causal convolution of one document [T, M, H]."""
    padded = F.pad(n.flatten(1).T, ((conv_weight.shape[-1] - 1) * dilation, 0))
    filters = conv_weight.flatten(0, 1)[:, None]
    windows = padded.unfold(1, (filters.shape[-1] - 1) * dilation + 1, 1)[..., ::dilation]
    return (windows * filters).sum(-1).T.reshape(n.shape)


def documents(starts):
    """The slices of a sequence, from a mask of its documents' first tokens."""
    bounds = [*sorted({0, *starts.nonzero().flatten().tolist()}), len(starts)]
    return [slice(*pair) for pair in itertools.pairwise(bounds) if pair[0] < pair[1]]


def conv_oracle(x, kv, weight, norm_weight, conv_weight, depth, dilation=3, norm_eps=1e-5):
    u = reference.gate(x, kv[:, :-1], kv[:, -1], weight, torch.ones_like(weight), add_x=False)
    n = F.rms_norm(u, u.shape[-1:], eps=norm_eps) * norm_weight
    parts = [convolved(n[document], conv_weight, dilation) for document in documents(depth == 0)]
    return x + u + F.silu(torch.cat(parts) if parts else n * conv_weight.sum(-1))


def exact_rows(ids, multipliers, sizes):
    """The rows of one window, newest id first, in Python's own integers."""
    rows, offset, mixed = [], 0, 0
    for back, (token, multiplier) in enumerate(zip(ids, multipliers, strict=True)):
        mixed ^= (token * multiplier + 2**63) % 2**64 - 2**63
        for size in sizes[back - 1] if back else ():
            rows.append(offset + mixed % size)
            offset += size
    return rows


def small_layer(device, dtype=torch.float32, width=24, streams=3, **options):
    """With no weight at its default, and keys that share a direction: see `layer_inputs`."""
    options = {"tables": 2, "table_size": 11, "table_width": 8, "pad_id": 2} | options
    layer = Engram(width, streams, VOCABULARY, device=device, dtype=dtype, **options)
    with torch.no_grad():
        for weight in (layer.hidden_norm_weight, layer.key_norm_weight, layer.conv_norm_weight):
            weight.uniform_(0.5, 1.5)
        layer.table.normal_()
        layer.conv_weight.uniform_(-0.5, 0.5)
        layer.projection.bias[:-width] += 1
        layer.classes.copy_(torch.arange(VOCABULARY) * 7 % 19)
    return layer


def layer_inputs(layer, batch=2, tokens=37):
    """States that lean towards or away from the keys' common direction, in packed documents."""
    weight = layer.hidden_norm_weight
    options = {"dtype": weight.dtype, "device": weight.device}
    leaning = randn(batch, tokens, len(weight), 1, **options).sign()
    starts = torch.rand(batch, tokens, device=weight.device) < 0.12
    return {
        "hidden": randn(batch, tokens, *weight.shape, scale=0.5, **options) + leaning * 0.75,
        "input_ids": torch.randint(VOCABULARY, (batch, tokens), device=weight.device),
        "position_ids": torch.where(starts, 0, torch.arange(5, tokens + 5, device=weight.device)),
    }


def _document_oracle(layer, state, x, ids):
    classes, multipliers, sizes = (state[name].tolist() for name in ("classes", "multipliers", "table_sizes"))
    longest, (streams, width) = len(multipliers), x.shape[1:]
    padded = [classes[token] if token >= 0 else token for token in [layer.pad_id] * (longest - 1) + ids]
    rows = [exact_rows(padded[t : t + longest][::-1], multipliers, sizes) for t in range(len(ids))]
    e = state["table"][torch.tensor(rows, device=x.device)].flatten(1)
    *keys, v = (e @ state["projection.weight"].T + state["projection.bias"]).split(width, -1)
    gated = []
    for m in range(streams):
        query = F.rms_norm(x[:, m], (width,), state["hidden_norm_weight"][m], layer.eps)
        z = (query * F.rms_norm(keys[m], (width,), state["key_norm_weight"][m], layer.eps)).sum(-1) / width**0.5
        gated.append((z.abs().clamp_min(1e-6).sqrt() * z.sign()).sigmoid()[:, None] * v)
    u = torch.stack(gated, 1)
    n = F.rms_norm(u, (width,), eps=1e-5) * state["conv_norm_weight"]
    channels = F.pad(n.flatten(1).T, ((state["conv_weight"].shape[-1] - 1) * longest, 0))
    c = F.conv1d(channels, state["conv_weight"].flatten(0, 1)[:, None], dilation=longest, groups=streams * width)
    return x + u + F.silu(c.T.reshape(u.shape))


def layer_oracle(layer, state, hidden, input_ids, position_ids=None):
    """Each document on its own, a stream at a time, through PyTorch's norm and convolution."""
    starts = torch.zeros_like(input_ids, dtype=torch.bool) if position_ids is None else position_ids == 0
    return torch.stack(
        [
            torch.cat([_document_oracle(layer, state, x[part], ids[part].tolist()) for part in documents(first)])
            for x, ids, first in zip(hidden, input_ids, starts, strict=True)
        ]
    )
