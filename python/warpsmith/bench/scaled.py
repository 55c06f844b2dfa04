"""Times grouped GEMMs on quantized operands beside the same on floats. The casts are not timed."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import warpsmith
from warpsmith import reference
from warpsmith.bench import grouped
from warpsmith.bench.report import Record
from warpsmith.bench.timing import Contender, Setting
from warpsmith.bench.trial import ROUNDING, Trial
from warpsmith.quant import QuantizedTensor, QuantizedTranspose, quantize, quantize_groups

SMALL_SHAPES = ((2, 40, 128, 256),)
FP4_PRECISIONS = ("mxfp4", "nvfp4")
_FEW_ROWS = (1, 8, 16, 32, 64)

Weights = QuantizedTensor | QuantizedTranspose


def _ours(name: str, a: Tensor | Weights, b: Weights, ends: Tensor) -> Contender:
    return Contender(name, lambda: warpsmith.grouped_mm(a, b, ends))


def _unquantized(precision: str, a: Tensor, b: Tensor, ends: Tensor) -> Contender:
    """On the values from before the casts: decoded ones have few bits set, which saves the card power."""
    run = functools.partial(warpsmith.grouped_mm, a, b, ends)
    return Contender("warpsmith floats", run, dispatched_as="grouped_mm", rounding=ROUNDING[precision])


def _oracle(a: Tensor | Weights, b: Weights, ends: Tensor) -> Tensor:
    return reference.grouped_mm(a.float() if isinstance(a, Tensor) else a.dequantize(), b.dequantize(), ends)


def _deepgemm(a: QuantizedTensor, weight: QuantizedTensor, counts: Sequence[int]) -> Contender:
    """The same codes and scales, with the scales of `a` already in the columns that its kernel loads."""
    layout = grouped.ContiguousLayout(counts, a.device)
    codes, scales = layout.padded(a.codes).view(a.data.dtype), layout.padded(a.scale_grid()).T.contiguous().T
    weights = weight.data, weight.scale_grid().unflatten(0, (len(counts), -1)).contiguous()
    return layout.contender("m_grouped_fp8_gemm_nt_contiguous", (codes, scales), weights, weight.shape[1])


def time_scaled(shape: Sequence[int], precisions: Sequence[str], setting: Setting) -> Iterator[list[Record]]:
    counts, rows, upstream, weight = grouped.grouped_operands(shape, setting)
    ends = grouped.ends_of(counts, setting.device)
    flop = 2 * rows.numel() * upstream.shape[1]

    def race(
        name: str, a: Weights, b: Weights, bounds: Tensor, *others: Contender, sustained: bool = False
    ) -> Iterator[list[Record]]:
        trial = Trial(
            name, shape, setting, "scaled_mm", flop=flop, sustained=sustained, result_dtype=torch.bfloat16
        )
        return trial.run([_ours("warpsmith", a, b, bounds), *others], lambda: _oracle(a, b, bounds))

    for precision in precisions:
        recipe, floats = warpsmith.Recipe.preset(precision), functools.partial(_unquantized, precision)
        a, b = quantize(rows, recipe.activations[0]), quantize(weight, recipe.weights[0])
        others = [floats(rows, weight.mT, ends)]
        if precision == "fp8":
            others.append(_ours("warpsmith row scales", quantize(rows, "fp8"), b.mT, ends))
            others += [_deepgemm(a, b, counts)] if "deepgemm" in setting.peers else []
        yield from race(f"{precision} forward", a, b.mT, ends, *others, sustained=precision == "fp8")

        a, b = quantize(upstream, recipe.gradients[0]), quantize(weight, recipe.weights[1])
        yield from race(f"{precision} input gradient", a, b, ends, floats(upstream, weight, ends))

        a, padded_ends = quantize_groups(upstream, recipe.gradients[1], ends)
        b, _ = quantize_groups(rows, recipe.activations[1], ends)
        yield from race(f"{precision} weight gradient", a.T, b, padded_ends, floats(upstream.T, rows, ends))


def time_fp4_weights(shape: Sequence[int], precisions: Sequence[str], setting: Setting) -> Iterator[list[Record]]:
    experts, _, n, k = shape
    weight = setting.random(experts, n, k) / math.sqrt(k)
    for precision in precisions:
        b = quantize(weight, precision)
        for count in _FEW_ROWS:
            rows, ends = setting.random(experts * count, k), grouped.ends_of([count] * experts, setting.device)
            trial = Trial(
                f"{precision} weights",
                (experts, count, n, k),
                setting,
                "scaled_mm",
                b.nbytes,
                result_dtype=torch.bfloat16,
                clean_l2=True,
            )
            contenders = [_ours("warpsmith", rows, b.mT, ends), _unquantized(precision, rows, weight.mT, ends)]
            yield from trial.run(contenders, functools.partial(_oracle, rows, b.mT, ends))
