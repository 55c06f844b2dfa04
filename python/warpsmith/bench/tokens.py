"""How the time and memory of the fused loss and the MoE layer grow, up to ten times the usual tokens."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import warpsmith
from warpsmith import reference
from warpsmith.bench import experts
from warpsmith.bench.layer import ids_last, layer_operands
from warpsmith.bench.ops import time_op
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Setting
from warpsmith.bench.trial import Trial
from warpsmith.bench.workloads import WORKLOADS

_LARGEST = 10


def _loss_in_chunks(hidden: Tensor, head: Tensor, target: Tensor, chunk: int) -> Tensor:
    """The oracles work on a chunk at a time, since no card holds all that they would keep."""
    loss = partial(checkpoint, partial(reference.linear_cross_entropy, reduction="sum"), use_reentrant=False)
    sums = [
        loss(rows, head, classes) for rows, classes in zip(hidden.split(chunk), target.split(chunk), strict=True)
    ]
    return torch.stack(sums).sum() / (target >= 0).sum()


def _moe_in_chunks(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, chunk: int) -> Tensor:
    moe = partial(checkpoint, reference.moe, use_reentrant=False)
    chunks = zip(x.split(chunk), ids.split(chunk), weights.split(chunk), strict=True)
    return torch.cat([moe(rows, gate_up, down, *routes) for rows, *routes in chunks])


def _time_layer(layer: experts.Layer, chunk: int, setting: Setting) -> Iterator[list[Record]]:
    operands = layer_operands(layer, setting)
    oracle = partial(operands.run, ids_last(_moe_in_chunks, chunk=chunk), setting.wider)
    trial = Trial("moe", layer, setting, "grouped_mm", sustained=True)
    return trial.run(operands.contenders({"warpsmith": ids_last(warpsmith.moe)}), oracle)


def _races(small: bool, setting: Setting) -> Iterator[tuple[float, list[Record]]]:
    """Each with its multiple of the usual tokens."""
    workload = WORKLOADS["linear_cross_entropy"]
    usual, *rest = workload.small_shape if small else workload.shape
    for multiple in (0.5, 1, 2, 3, _LARGEST):
        for race in time_op(
            workload, (int(usual * multiple), *rest), setting, partial(_loss_in_chunks, chunk=usual)
        ):
            yield multiple, race
    layer = (experts.SMALL_LAYERS if small else experts.LAYERS)[0]
    for multiple in (1, _LARGEST):
        for race in _time_layer(layer._replace(tokens=layer.tokens * multiple), layer.tokens, setting):
            yield multiple, race


def time_tokens(small: bool, setting: Setting) -> Iterator[list[Record]]:
    usual: dict[tuple[str, str], float] = {}
    for multiple, race in _races(small, setting):
        for record in race:
            key = record["op"], record["contender"]
            if multiple == 1:
                usual[key] = record["median_ms"]
            elif key in usual:
                record["growth_per_token"] = record["median_ms"] / usual[key] / multiple
        yield race
