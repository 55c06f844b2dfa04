"""The kernels of cutile_cross_entropy.py. A block takes a row a tile at a time, and masks the last tile's tail."""

import math
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from warpsmith.plugins import CompileError, Decline

TILE = 2048
LOWEST = torch.finfo(torch.float32).min
# The arguments that ask for something which the kernels do not do.
EXTRAS = ("class_weight", "row_z_loss", "row_accuracy", "predicted")
OPTIONS = ("label_smoothing", "z_loss", "token_scaling")


def capped(logits: ct.Array, row: int, columns: ct.Tile, softcap: float) -> ct.Tile:
    """Columns past the vocabulary's end read as -inf. A `softcap` of 0 is none."""
    z = ct.gather(logits, (row, columns)).astype(ct.float32)
    if softcap > 0:
        z = softcap * ct.tanh(z / softcap)
    return ct.where(columns < logits.shape[1], z, -math.inf)


@ct.kernel
def statistics_kernel(logits: ct.Array, target: ct.Array, results: ct.Array, softcap: float) -> None:
    """For each row: the largest logit, the target's, and the sum of exp(logit - largest) over the other classes."""
    row = ct.bid(0)
    label = ct.gather(target, row)
    largest, others = ct.full((), LOWEST, ct.float32), ct.full((), 0, ct.float32)
    for first in range(0, logits.shape[1], TILE):
        columns = first + ct.arange(TILE, dtype=ct.int32)
        z = capped(logits, row, columns, softcap)
        higher = ct.maximum(largest, ct.max(z))
        others = others * ct.exp(largest - higher) + ct.sum(ct.where(columns == label, 0.0, ct.exp(z - higher)))
        largest = higher
    ct.scatter(results, (0, row), largest)
    ct.scatter(results, (1, row), capped(logits, row, label, softcap))
    ct.scatter(results, (2, row), others)


@ct.kernel
def gradient_kernel(logits: ct.Array, target: ct.Array, factors: ct.Array, grad: ct.Array, softcap: float) -> None:
    row, columns = ct.bid(0), ct.bid(1) * TILE + ct.arange(TILE, dtype=ct.int32)
    label, z = ct.gather(target, row), capped(logits, row, columns, softcap)
    largest, scale, total = ct.gather(factors, (0, row)), ct.gather(factors, (1, row)), ct.gather(factors, (2, row))
    # With its sign bit set, `total` lacks the target's 1, so that a confident row's gradient is not rounded away.
    is_confident = ct.bitcast(total, ct.int32) < 0
    whole, powers = ct.where(is_confident, 1 - total, total), ct.exp(z - largest)
    result = ct.where(columns == label, ct.where(is_confident, total, powers - whole), powers) * (scale / whole)
    if softcap > 0:
        result *= 1 - (z / softcap) * (z / softcap)
    ct.scatter(grad, (row, columns), ct.where(label < 0, 0.0, result).astype(grad.dtype))


def _launch(grid: tuple[int, ...], kernel: ct.kernel, arguments: tuple[Any, ...]) -> None:
    try:
        ct.launch(torch.cuda.current_stream(), grid, kernel, arguments)
    except FileNotFoundError as error:  # cuTile's compiler is installed apart from it.
        raise CompileError(str(error)) from error


def _labels(
    logits: Tensor, target: Tensor, ignore_index: int, totals: Tensor, **others: Any
) -> tuple[Tensor, Tensor]:
    """Each row's class, or -1 if it is ignored, and its loss's factor: NaN for a target that is no class."""
    if any(others.get(name) is not None for name in EXTRAS) or any(others[name] for name in OPTIONS):
        raise Decline(f"it takes none of {', '.join(EXTRAS + OPTIONS)}")
    if not logits.numel() or logits.untyped_storage().size() >= 2**31 or logits.shape[1] > 65535 * TILE:
        raise Decline("it takes from one logit to 2 GiB of them")
    classes = target.clamp(0, logits.shape[1] - 1)
    labels = classes.int().masked_fill(target.long() == ignore_index, -1)
    return labels, torch.where(classes == target, totals[0], torch.nan)


def rows(
    *, logits: Tensor, row_loss: Tensor, statistics: Tensor | None, softcap: float | None, **others: Any
) -> None:
    labels, scale = _labels(logits, **others)
    results = row_loss.new_empty((3, len(logits)))
    _launch((len(logits),), statistics_kernel, (logits, labels, results, softcap or 0.0))
    largest, picked, rest = results
    is_confident, total = (picked == largest) & largest.isfinite(), rest + (picked - largest).exp()
    loss = (largest - picked) + torch.where(is_confident, rest.log1p(), total.log())
    row_loss.copy_(torch.where(labels < 0, 0, scale * loss))
    found = torch.stack([largest, torch.where(is_confident, -rest, total)], 1)
    if statistics is not None:
        statistics.copy_(found)
    if others["grad_logits"] is not None:
        backward(logits=logits, statistics=found, softcap=softcap, **others)


def backward(
    *,
    logits: Tensor,
    statistics: Tensor,
    upstream: Tensor | None,
    grad_logits: Tensor,
    softcap: float | None,
    **others: Any,
) -> None:
    labels, scale = _labels(logits, **others)
    scale = scale if upstream is None else scale * upstream.reshape(-1)
    factors, grid = (
        torch.stack([statistics[:, 0], scale, statistics[:, 1]]),
        (len(logits), ct.cdiv(logits.shape[1], TILE)),
    )
    _launch(grid, gradient_kernel, (logits, labels, factors, grad_logits, softcap or 0.0))
