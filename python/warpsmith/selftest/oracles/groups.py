"""Operands for grouped products whose sums are exact, so that results compare bit for bit."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith.selftest.compare import Device, Function, evaluate


def integers(*shape: int, dtype: torch.dtype, device: Device, largest: int = 2) -> Tensor:
    return torch.randint(-largest, largest + 1, shape, device=device).to(dtype)


def ends_of(sizes: Sequence[int], device: Device) -> Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def assert_exact(actual: Tensor, exact: Tensor, name: str = "result") -> None:
    """`actual` is the FP64 result rounded once."""
    assert actual.shape == exact.shape, name
    wrong = actual != exact.to(actual.dtype)
    assert not wrong.any(), f"{name}: {int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0]}"


def integer_upstream(output: Tensor, _index: int) -> Tensor:
    generator = torch.Generator(output.device).manual_seed(7)
    return torch.randint(-2, 3, output.shape, generator=generator, device=output.device).to(output.dtype)


def check_exact(ours: Function, oracle: Function, inputs: Mapping[str, Any]) -> None:
    actual, exact = (
        evaluate(ours, inputs, upstream=integer_upstream),
        evaluate(oracle, inputs, torch.float64, integer_upstream),
    )
    for name in exact:
        assert_exact(actual[name], exact[name], name)
