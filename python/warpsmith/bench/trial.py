"""One race from start to end: each contender's result is checked, its memory taken, and then all are timed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import warpsmith
from warpsmith.bench.report import Record, is_ours
from warpsmith.bench.timing import Contender, Setting, as_tuple, device_clock, extra_bytes, race
from warpsmith.usage import UsageError

# Of the dtype's epsilon, at an element's size plus its row's mean size. FP32 gets more, for its long sums.
_TOLERANCE = {torch.bfloat16: 16, torch.float16: 16, torch.float32: 1024}
_IN_A_ROW = 4
# For `Contender.rounding`: about one and a half times what each recipe's casts do to an MoE layer's gradients.
ROUNDING = {"fp8": 0.12, "fp8_blockwise": 0.12, "mxfp8": 0.12, "mxfp4": 0.45, "nvfp4": 0.45}


def _agrees(result: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    if result.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return bool((result == expected).all())
    limits, size = torch.finfo(dtype), expected.abs()
    allowed = (size + size.mean(-1, keepdim=True)).mul_(_TOLERANCE[dtype]).add_(limits.tiny).mul_(limits.eps)
    return bool(((result - expected).abs_() <= allowed).all())


def _rows_are_near(result: Tensor, expected: Tensor, limit: float) -> bool:
    if result.shape != expected.shape:
        return False
    return bool(((result - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all())


def _copy_contender(traffic_bytes: int, device: torch.device) -> Contender:
    source = torch.randint(256, (traffic_bytes // 2,), dtype=torch.uint8, device=device)
    return Contender("copy", functools.partial(torch.empty_like(source).copy_, source))


def _in_a_row(run: Callable[[], Any]) -> None:
    for _ in range(_IN_A_ROW):
        run()


@dataclass(frozen=True)
class Trial:
    op: str
    shape: Sequence[int]
    setting: Setting
    #: The op whose backend is reported.
    dispatched_as: str
    #: The least traffic, where memory sets the speed. A plain copy of as much joins the race.
    traffic_bytes: int | None = None
    #: The useful arithmetic, where matmuls set the speed.
    flop: int | None = None
    #: Whether to race again on several calls in a row. Matmuls run into the card's power limit, so a single call's
    #: time depends on what ran just before it.
    sustained: bool = False
    #: For results that are rounded on purpose: how far each row may be off, as a share of its norm.
    error_limit: float | None = None
    #: If it is not the setting's.
    result_dtype: torch.dtype | None = None
    #: For runs so short that writing a flushed cache back would be much of their time.
    clean_l2: bool = False

    def run(self, contenders: list[Contender], oracle: Callable[[], Any]) -> Iterator[list[Record]]:
        """Yields the records of each race. `contenders` has ours first, and `oracle` gives the right results."""
        self._check(contenders, as_tuple(oracle()))
        clock, repeats = device_clock(self.setting.device, self.clean_l2), self.setting.repeats
        if self.traffic_bytes:
            contenders = [*contenders, _copy_contender(self.traffic_bytes, self.setting.device)]
        yield self._completed(self.op, race(contenders, clock, repeats))
        if self.sustained:
            records = race(contenders, lambda run: clock(functools.partial(_in_a_row, run)) / _IN_A_ROW, repeats)
            yield self._completed(f"{self.op} x{_IN_A_ROW}", records)

    def _comparison(self, contender: Contender) -> Callable[[Tensor, Tensor], bool]:
        if contender.rounding is not None:
            limit = contender.rounding
            return lambda result, expected: _rows_are_near(result.flatten(), expected.flatten(), limit)
        if self.error_limit is not None:
            return functools.partial(_rows_are_near, limit=self.error_limit)
        return functools.partial(_agrees, dtype=self.result_dtype or self.setting.dtype)

    def _check(self, contenders: list[Contender], exact: Sequence[Tensor]) -> None:
        device = self.setting.device
        for contender in contenders:
            contender.prepare()
            facts, agrees = contender.facts, self._comparison(contender)
            facts["correct"] = all(agrees(*pair) for pair in zip(contender.results(), exact, strict=True))
            if is_ours(contender.name):
                if not facts["correct"]:
                    raise UsageError(
                        f"{self.op} gave a wrong result on {self.shape} in {contender.name}, so it was not timed"
                    )
                facts["backend"] = warpsmith.last_backend(contender.dispatched_as or self.dispatched_as)
            contender.prepare()
            if device.type == "cuda":
                facts["extra_gib"] = extra_bytes(device, contender.run) / 2**30

    def _completed(self, op: str, records: list[Record]) -> list[Record]:
        for record in records:
            if self.traffic_bytes:
                record["copy_share"] = records[-1]["median_ms"] / record["median_ms"]
                record["gb_per_s"] = self.traffic_bytes / record["median_ms"] / 1e6
            if self.flop:
                record["tflop_per_s"] = self.flop / record["median_ms"] / 1e9
        return [{"op": op, "shape": list(self.shape)} | record for record in records]
