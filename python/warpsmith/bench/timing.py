"""Times contenders against each other."""

import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from warpsmith.layers import graphs

# GPU cycles of waiting before a timed run, about 2 ms, so that the host has queued it all before it starts.
_HEAD_START_CYCLES = 4_000_000


@dataclass(frozen=True)
class Setting:
    """What the command's flags fix for the races of a suite."""

    dtype: torch.dtype
    device: torch.device
    peers: list[str]
    repeats: int
    #: A folder with Unsloth and the releases that it needs.
    unsloth: Path | None = None

    @property
    def wider(self) -> torch.dtype:
        """The dtype of the results that the contenders are checked against."""
        return torch.float64 if self.dtype == torch.float32 else torch.float32

    def random(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=self.dtype, device=self.device)


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    #: Called before each run, outside the timing.
    prepare: Callable[[], Any] = lambda: None
    #: Further fields of its record.
    facts: dict[str, Any] = field(default_factory=dict)
    #: Brings what `run` returns into the layout in which it is checked.
    converted: Callable[[Any], Any] = lambda outputs: outputs
    #: The op whose backend is reported, if it is not the trial's.
    dispatched_as: str | None = None
    #: If it does not round its operands as the oracle does: how far a result may be off, as a share of its norm.
    rounding: float | None = None

    def results(self) -> tuple[Tensor, ...]:
        return as_tuple(self.converted(self.run()))


Clock = Callable[[Callable[[], Any]], float]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_clock(device: torch.device) -> Clock:
    """Milliseconds until the device has finished, the host's share included."""

    def clock(run: Callable[[], Any]) -> float:
        synchronize(device)
        start = time.perf_counter()
        run()
        synchronize(device)
        return (time.perf_counter() - start) * 1e3

    return clock


def device_clock(device: torch.device, clean_l2: bool = False) -> Clock:
    """Milliseconds on the GPU from a cold L2, gaps between kernels included. Wall time on the CPU.

    With `clean_l2` the cache is flushed by reading, so that the run does not pay for writing its lines back.
    """
    if device.type != "cuda":
        return wall_clock(device)
    larger_than_l2 = torch.empty(
        4 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device
    )
    flush = larger_than_l2.view(torch.int32).max if clean_l2 else larger_than_l2.zero_

    def clock(run: Callable[[], Any]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        flush()
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return clock


def spread(milliseconds: list[float]) -> dict[str, Any]:
    low, *_, high = statistics.quantiles(milliseconds, n=10, method="inclusive")
    return {
        "median_ms": statistics.median(milliseconds),
        "p10_ms": low,
        "p90_ms": high,
        "repeats": len(milliseconds),
    }


def race(contenders: list[Contender], clock: Clock, repeats: int, is_warm: bool = False) -> list[dict[str, Any]]:
    """Runs each contender once a round, in a new random order, so that a drifting clock favours none.

    Returns a record for each, with the median and the 10th and 90th percentiles. A first round is not counted,
    unless the race `is_warm` already.
    """
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    order = random.Random(0)
    for _ in range(repeats + (not is_warm)):
        for contender in order.sample(contenders, len(contenders)):
            contender.prepare()
            times[contender.name].append(clock(contender.run))
    return [{"contender": each.name, **spread(times[each.name][-repeats:]), **each.facts} for each in contenders]


def graphs_memory(device: torch.device) -> dict[str, float]:
    """What CUDA graphs reserve. PyTorch does not count it as allocated."""
    if device.type != "cuda":
        return {}
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    size = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return {"graphs_gib": size / 2**30} if size else {}


def peak_bytes(device: torch.device, run: Callable[[], Any]) -> int:
    """The most that PyTorch held on a GPU during `run`. A layer's capture takes what `graphs_memory` counts."""
    capture, peaks = graphs._DeviceGraphs._capture, []

    def uncounted(*args: Any) -> Any:
        peaks.append(torch.cuda.max_memory_allocated(device))
        graph = capture(*args)
        torch.cuda.reset_peak_memory_stats(device)
        return graph

    torch.cuda.reset_peak_memory_stats(device)
    with mock.patch.object(graphs._DeviceGraphs, "_capture", uncounted):
        run()
    return max([*peaks, torch.cuda.max_memory_allocated(device)])


def with_peak(
    device: torch.device, measure: Callable[[], dict[str, Any]], count: Callable[..., int] = peak_bytes
) -> dict[str, Any]:
    """The record that `measure` makes, and on a GPU the memory that `count` finds it to take."""
    if device.type != "cuda":
        return measure()
    record: dict[str, Any] = {}
    size = count(device, lambda: record.update(measure()))
    return record | {"peak_gib": size / 2**30}


def extra_bytes(device: torch.device, run: Callable[[], Any]) -> int:
    """The most that PyTorch held on a GPU during `run`, above what it held before.

    A reference cycle can keep a run's results alive, so earlier ones are collected and this one's still count.
    """
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    return peak_bytes(device, run) - before
