"""Times grouped GEMMs: many rows to an expert against the peers, and few against a copy of the weights."""

import functools
import importlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import warpsmith
from warpsmith import reference
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import Trial

# Experts, mean rows of an expert, N and K: both projections of a model with wide experts, then of one with narrow.
SHAPES = ((8, 4096, 4096, 7168), (8, 4096, 7168, 2048), (128, 1024, 1536, 2048), (128, 1024, 2048, 768))
TALL_SHAPES = SHAPES[:2]
SMALL_SHAPES = ((4, 40, 64, 128), (8, 20, 128, 64))
_FEW_ROWS = (1, 4, 16, 32, 64)
_ACTIVE = {"all active": 1, "a quarter active": 4}  # One expert in so many has rows.

Factors = tuple[Tensor, Tensor]


def _products(grouped_mm: Callable[..., Tensor], pairs: Sequence[Factors], ends: Tensor) -> list[Tensor]:
    return [grouped_mm(a, b, ends) for a, b in pairs]


class ContiguousLayout:
    """DeepGEMM's, where each expert starts on a tile. The padding is not timed."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.module = importlib.import_module("deep_gemm")
        tile = self.module.get_mk_alignment_for_contiguous_layout()
        owners = [
            owner for expert, count in enumerate(counts) for owner in [expert] * count + [-1] * (-count % tile)
        ]
        self.owners = torch.tensor(owners, dtype=torch.int32, device=device)

    def padded(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(len(self.owners), rows.shape[1])
        padded[self.owners >= 0] = rows
        return padded

    def contender(self, function: str, a: Any, weight: Any, width: int) -> Contender:
        multiply = getattr(self.module, function)

        def run() -> Tensor:
            out = self.owners.new_empty((len(self.owners), width), dtype=torch.bfloat16)
            multiply(a, weight, out, self.owners)
            return out

        return Contender("deepgemm", run, converted=lambda out: out[self.owners >= 0])


def _deepgemm(rows: Tensor, weight: Tensor, counts: Sequence[int]) -> Contender:
    layout = ContiguousLayout(counts, rows.device)
    return layout.contender("m_grouped_bf16_gemm_nt_contiguous", layout.padded(rows), weight, weight.shape[1])


def ends_of(counts: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)


def _race(
    trial: Trial, pairs: Sequence[Factors], counts: Sequence[int], others: Sequence[Contender] = ()
) -> Iterator[list[Record]]:
    ends = ends_of(counts, trial.setting.device)
    functions: dict[str, Callable[..., Tensor]] = {"warpsmith": warpsmith.grouped_mm}
    if "eager" in trial.setting.peers:
        functions["eager"] = torch._grouped_mm
    contenders = [Contender(name, functools.partial(_products, mm, pairs, ends)) for name, mm in functions.items()]
    wider = trial.setting.wider
    return trial.run(
        [*contenders, *others], lambda: [reference.grouped_mm(a.to(wider), b.to(wider), ends) for a, b in pairs]
    )


def grouped_operands(shape: Sequence[int], setting: Setting) -> tuple[list[int], Tensor, Tensor, Tensor]:
    """The experts' unequal numbers of rows, those rows, their upstream gradient, and the weights."""
    experts, mean_rows, n, k = shape
    sizes = random.Random(0)
    counts = [int(mean_rows * sizes.uniform(0.7, 1.3)) for _ in range(experts)]
    rows, upstream = setting.random(sum(counts), k), setting.random(sum(counts), n)
    return counts, rows, upstream, setting.random(experts, n, k) / math.sqrt(k)


def time_grouped(shape: Sequence[int], setting: Setting) -> Iterator[list[Record]]:
    counts, rows, upstream, weight = grouped_operands(shape, setting)
    forward, input_gradient, weight_gradient = (rows, weight.mT), (upstream, weight), (upstream.T, rows)
    passes = {
        "forward": [forward],
        "input gradient": [input_gradient],
        "weight gradient": [weight_gradient],
        "all three": [forward, input_gradient, weight_gradient],
    }
    for name, pairs in passes.items():
        flop = 2 * rows.numel() * upstream.shape[1] * len(pairs)
        trial = Trial(name, shape, setting, "grouped_mm", flop=flop, sustained=name in ("forward", "all three"))
        with_deepgemm = name == "forward" and "deepgemm" in setting.peers
        yield from _race(trial, pairs, counts, [_deepgemm(rows, weight, counts)] if with_deepgemm else [])


def time_few_rows(shape: Sequence[int], setting: Setting) -> Iterator[list[Record]]:
    experts, _, n, k = shape
    weight = setting.random(experts, n, k) / math.sqrt(k)
    for name, one_in in _ACTIVE.items():
        active = set(random.Random(0).sample(range(experts), experts // one_in))
        for count in _FEW_ROWS:
            counts = [count if expert in active else 0 for expert in range(experts)]
            trial = Trial(name, (experts, count, n, k), setting, "grouped_mm", len(active) * weight[0].nbytes)
            yield from _race(trial, [(setting.random(sum(counts), k), weight.mT)], counts)
